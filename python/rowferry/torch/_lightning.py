"""A strategy for Lightning's `Trainer`, and the job's ranks for it and for Fabric."""

# Lightning is optional, so its classes have no types here.
# mypy: disable-error-code="misc, name-defined"

import contextlib
import importlib
import sys
from typing import Any

import torch

from ._choice import Tables
from ._distribute import Reduce, distribute
from ._job import current, init

# Lightning comes under two names, whose classes do not mix.
_IS_STANDALONE = "lightning" not in sys.modules and "pytorch_lightning" in sys.modules
_PACKAGE = "pytorch_lightning" if _IS_STANDALONE else "lightning.pytorch"
_pytorch = importlib.import_module(_PACKAGE)
_environments = importlib.import_module(f"{_PACKAGE}.plugins.environments")


class LightningEnvironment(_environments.ClusterEnvironment):
    """Tells Lightning and Fabric the ranks of the job, whatever has started them."""

    def __init__(self) -> None:
        self._job = init()

    creates_processes_externally = True
    # The process group exists already, so nobody connects to this.
    main_address = "127.0.0.1"
    main_port = 0

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._job.size

    def global_rank(self) -> int:
        return self._job.rank

    def local_rank(self) -> int:
        return self._job.local_rank

    def node_rank(self) -> int:
        return 0

    def set_world_size(self, size: int) -> None:
        """The job has decided that."""

    def set_global_rank(self, rank: int) -> None:
        """The job has decided that."""


class LightningStrategy(_pytorch.strategies.DDPStrategy):
    """Has a `Trainer` train through `rf.distribute`, whose options these are."""

    def __init__(self, *, tables: Tables = None, reduce: Reduce = "mean") -> None:
        super().__init__(cluster_environment=LightningEnvironment())
        self._job = init()
        self._tables = tables
        self._reduce = reduce

    @property
    def root_device(self) -> torch.device:
        is_on_cpu = isinstance(self.accelerator, _pytorch.accelerators.CPUAccelerator)
        return torch.device("cpu") if is_on_cpu else self._job.device

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self._job.size, "rank": self._job.rank}

    def setup_distributed(self) -> None:
        self.set_world_ranks()

    def setup(self, trainer: Any) -> None:
        is_fitting = trainer.state.fn == "fit"
        if is_fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)  # type: ignore[has-type]
        _pytorch.strategies.Strategy.setup(self, trainer)
        model = self.lightning_module
        if is_fitting:
            distribute(model, self.optimizers, tables=self._tables, reduce=self._reduce)
        else:
            current().broadcast_tensors(0, model)

    def _setup_model(self, model: Any) -> Any:
        return model

    def block_backward_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._job.no_sync()
