"""What a rank knows of its job: the models and optimizers, and the parts that make a step."""

import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ... import _native
from ..._errors import InvalidError
from .._comm.active_ranks import ActiveRanks
from .._comm.collectives import Collectives
from .._comm.step_checksum import StepChecksum
from .._gradients.reducer import Reducer
from .._process import lifetime
from .._tables.lazy import TableView
from .._tables.proxies import TableParameter
from .buffers import BufferSync
from .models import Models
from .optimizer_hook import OptimizerHook
from .row_state import RowStateHooks


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def dense_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if not isinstance(tensor, TableParameter):
            yield name, tensor


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class JobState:
    def __init__(self, native: _native.Job) -> None:
        self.native = native
        self.collectives = Collectives(native)
        self.ranks = ActiveRanks(self.collectives)
        self.checksum = StepChecksum()
        self.reducer = Reducer(self.ranks, self.checksum)
        self.models = Models()
        self.buffers = BufferSync(self.ranks, self.models)
        self.dense_parameters: set[nn.Parameter] = set()
        self.optimizer_hooks: dict[Optimizer, OptimizerHook] = {}
        self._row_states: dict[Optimizer, RowStateHooks] = {}
        # The optimizers that `distribute` never saw, each with a name that all ranks give it.
        self.late_optimizers: weakref.WeakKeyDictionary[Optimizer, str]
        self.late_optimizers = weakref.WeakKeyDictionary()
        self.checkpoints: dict[str, _native.Checkpoints] = {}
        self.loaded_folders: set[str] = set()
        # The modules that a distributed model was put into later.
        self.wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        register_module_module_registration_hook(self._note_wrapper)

    def _note_wrapper(self, parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and child is not None:
            self._refuse_ddp(parent, child)
        if any(child is known for known in (*self.models, *self.wrappers)):
            self.wrappers.add(parent)

    def _refuse_ddp(self, wrapper: DistributedDataParallel, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            is_ours = isinstance(parameter, TableParameter) or parameter in self.dense_parameters
            if is_ours and name not in getattr(wrapper, "parameters_to_ignore", ()):
                raise InvalidError(
                    f"{name} is distributed already, so DDP cannot wrap its model; use the model "
                    "as it is. With Lightning, pass strategy=rf.LightningStrategy(). With "
                    "Accelerate, call prepare_model(model, evaluation_mode=True). With Fabric, "
                    "leave the model out of setup"
                )

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizer_hooks:
            number = len(self.optimizer_hooks)
            self.optimizer_hooks[optimizer] = OptimizerHook(optimizer, number, self.reducer)
            self._row_states[optimizer] = RowStateHooks(optimizer, self.optimizer_hooks[optimizer])
            self.checksum.optimizers.append(optimizer)

    def is_distributed(self, optimizer: Optimizer) -> bool:
        if optimizer in self.optimizer_hooks:
            return True
        is_alone = self.collectives.size == 1
        return not is_alone and not self.dense_parameters.isdisjoint(parameters_of(optimizer))

    def note_if_late(self, optimizer: Optimizer) -> None:
        is_known = optimizer in self.optimizer_hooks or optimizer in self.late_optimizers
        if is_known or not self.is_distributed(optimizer):
            return
        own = set(parameters_of(optimizer))
        first = next(n for n, parameter in enumerate(self.reducer.parameters) if parameter in own)
        key = f"{type(optimizer).__name__} {first} {self.checksum.steps}"
        self.late_optimizers[optimizer] = key
        if summary := _summarize_state(optimizer):
            self.checksum.record(summary)

    def should_stop(self) -> bool:
        lifetime.ignore_ctrl_c()
        self.ranks.announce("should_stop")
        return self.native.should_stop()

    def broadcast_tensors(self, root: int, model: nn.Module) -> None:
        for name, tensor in dense_tensors(model):
            self.collectives.broadcast(tensor, root, name)

    def broadcast_state(self, root: int, owner: Stateful) -> None:
        if self.collectives.size == 1:
            return
        state = self.collectives.broadcast_object(
            root, self.dense_state(owner), type(owner).__name__
        )
        if self.collectives.rank != root:
            self.load_dense_state(owner, state)

    def dense_state(self, owner: Stateful) -> Any:
        """Its `state_dict`, without what is on the servers."""
        if isinstance(owner, Optimizer) and owner in self._row_states:
            return self._row_states[owner].dense_state_dict()
        state = owner.state_dict()
        if isinstance(owner, nn.Module):
            return {key: value for key, value in state.items() if not isinstance(value, TableView)}
        return state

    def load_dense_state(self, owner: Stateful, state: Any) -> None:
        """For an optimizer, the state of its tables must be right already."""
        if isinstance(owner, Optimizer) and owner in self.optimizer_hooks:
            state = self._row_states[owner].mark_as_current(state)
        owner.load_state_dict(state)


def _summarize_state(optimizer: Optimizer) -> list[str]:
    """Tells a state that was loaded on some ranks only, and ignores how CPUs round."""
    states = (optimizer.state.get(parameter, {}) for parameter in parameters_of(optimizer))
    tensors = (value for state in states for value in state.values() if isinstance(value, Tensor))
    return [f"{float(tensor.sum(dtype=torch.float64)):.3g}" for tensor in tensors]
