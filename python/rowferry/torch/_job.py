"""A process's membership in a training job."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import _rendezvous_handlers, rendezvous

from .. import _native
from .._errors import InvalidError
from . import _default_group, _prefetch
from ._gradients import differentiable
from ._prefetch import Batch
from ._process import lifetime, loader_workers
from ._process.rendezvous import meet
from ._step import join
from ._step.global_hook import GlobalHook
from ._step.job_state import JobState, Stateful
from ._tables import claims

# The process that has joined, and its numbers. Its children inherit this, and must not join again.
_JOINED = "ROWFERRY_JOINED"

# In seconds. The default is torch's, whose stores cannot count much further than the longest.
_DEFAULT_TIMEOUT = 1800.0
_LONGEST_TIMEOUT = 1e6

_job: "Job | None" = None


class Job:
    """One rank of a training job, from `init`. It finishes when the process exits."""

    _joined: JobState | None
    _process: int
    _identity: Sequence[int]

    def __init__(self) -> None:
        raise InvalidError("a Job cannot be made by hand; call rf.init()")

    @classmethod
    def _of(cls, state: JobState | None, identity: Sequence[int]) -> "Job":
        job = object.__new__(cls)
        job._joined = state
        job._process = os.getpid()
        job._identity = identity
        return job

    @property
    def _state(self) -> JobState:
        if self._joined is None or os.getpid() != self._process:
            raise InvalidError(
                f"this process is a child of rank {self.rank}, such as a DataLoader worker, and "
                "no rank itself; use the job and the model only in the parent"
            )
        return self._joined

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._identity[0]

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._identity[1]

    @property
    def local_rank(self) -> int:
        """This rank's number among the ranks on its host."""
        return self._identity[2]

    @property
    def device(self) -> torch.device:
        """This rank's GPU, which this also makes torch's current one, or the CPU if it has none."""
        gpu = self._state.native.gpu
        if gpu is None or not torch.cuda.is_available():
            return torch.device("cpu")
        torch.cuda.set_device(gpu)
        return torch.device("cuda", gpu)

    @property
    def plan(self) -> str:
        """The route of every variable, and why, as text for people."""
        return self._state.native.plan()

    def __repr__(self) -> str:
        return f"Job(rank {self.rank} of {self.size})"

    def barrier(self, *, name: str = "") -> None:
        """Returns once every rank has called it."""
        self._state.native.barrier(name)

    def allreduce(
        self,
        tensor: Tensor,
        *,
        op: Literal["sum", "mean", "min", "max", "product"] = "sum",
        name: str = "",
    ) -> Tensor:
        """Replaces `tensor` with `op` over all ranks' tensors, and returns it."""
        self._state.collectives.allreduce(tensor, op, name)
        return tensor

    def broadcast(self, tensor: Tensor, *, root: int = 0, name: str = "") -> Tensor:
        """Replaces `tensor` with that of rank `root`, and returns it."""
        self._state.collectives.broadcast(tensor, root, name)
        return tensor

    def allgather(self, tensor: Tensor, *, name: str = "") -> Tensor:
        """All ranks' tensors, joined along the first dimension, in which alone they may differ.

        Each rank's tensor gets the gradients of all ranks' losses, so all must run that backward.
        """
        return differentiable.allgather(self._state.reducer, tensor, name)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within this, backward only adds to this rank's gradients, and waits for nobody."""
        reducer = self._state.reducer
        before = reducer.is_syncing
        reducer.is_syncing = False
        try:
            yield
        finally:
            reducer.is_syncing = before

    def weight(self, weight: float) -> contextlib.AbstractContextManager[None]:
        """Makes this rank's gradients count with `weight`, which is 1 at first.

        With a mean loss and the number of examples as the weight, uneven batches give the gradient
        of the joined batch. It holds until the next call or, if used in `with`, until that ends.
        """
        reducer = self._state.reducer
        weight = float(weight)
        if not 0 <= weight < math.inf:
            raise InvalidError(f"the weight is {weight}, but must be finite and not negative")
        reducer.check_is_mean("job.weight")
        reducer.check_weight(weight)
        undo = contextlib.ExitStack()
        undo.callback(reducer.set_weight, reducer.weight)
        reducer.set_weight(weight)
        return undo  # type: ignore[return-value]

    @contextlib.contextmanager
    def join(self, *stateful: Stateful) -> Iterator[None]:
        """Lets ranks take different numbers of steps within this.

        Ranks that are done count with weight 0, once the gradients that they had are averaged. At
        the end, all get the dense weights, the gradients and the optimizers' state of a rank that
        took the last step. Pass schedulers and scalers, and they get their state too.
        """
        state = self._state
        join.enter(state, stateful)
        try:
            yield
        finally:
            state.ranks.is_in_join = False
        join.leave(state, stateful)

    def prefetch(self, ids: _prefetch.Ids) -> None:
        """Says which ids each table's module will be called with, to fetch them in one call.

        For an `EmbeddingCollection`, pass its input. Before `optimizer.step()`, the ids travel with
        the gradients and the rows come back while the loop goes on. It never changes a result.
        """
        self._state.native.check_running()
        _prefetch.announce(_prefetch.requests_of(ids, takes_dense=False))

    def batches(
        self, loader: Iterable[Batch], *, ids: Callable[[Batch], _prefetch.Ids]
    ) -> _prefetch.Batches[Batch]:
        """Yields the batches of `loader`, and prefetches the rows of each during the step before.

        `ids` takes a batch, and returns what `prefetch` takes. The loader is read one batch ahead.
        """
        self._state.native.check_running()
        return _prefetch.Batches(loader, ids)

    def should_stop(self) -> bool:
        """Whether SIGINT or SIGTERM has reached the launcher or any rank. All ranks must call this.

        They get the same answer, and so can save at the same step. From the first call on, a first
        signal no longer ends the process or raises KeyboardInterrupt. A second one ends it.
        """
        return self._state.should_stop()

    def finish(self) -> None:
        """Ends this rank's part now, and not at exit. It returns once all ranks have finished."""
        lifetime.finish(self._state.native)
        claims.end_all()
        _default_group.destroy()
        lifetime.restore_ctrl_c()


def init(
    *,
    collective: Literal["auto", "shm", "mpi", "pserver", "nccl"] | None = None,
    timeout: float | None = None,
    process_group: bool = True,
    replicas: int | None = None,
) -> Job:
    """Joins the job that this process was started in. With no launcher, it is a job of one.

    `collective` is the route for dense gradients. `timeout` is the longest wait, in seconds, for a
    rank that is alive. With 2 `replicas`, each shard is on two of the job's servers. The launcher's
    flags override all three. Later calls return the same job.

    The job also becomes torch's default process group, unless there is one already or
    `process_group` is False.
    """
    global _job
    if _job is None:
        _job = _inherited() or _join(collective, timeout, replicas)
        loader_workers.protect_from_signals()
        if process_group and _job._joined and not dist.is_initialized():
            _default_group.make(_job._joined.collectives, _store_timeout(timeout))
    return _job


def offer_rendezvous() -> None:
    """Lets `init_process_group` start under mpirun and srun, which set no variables for torch."""
    from_variables = _rendezvous_handlers["env"]

    def from_job(url: str, **options: Any) -> Iterator[tuple[Store, int, int]]:
        if "RANK" in os.environ or "rank=" in url or _native.launcher() is None:
            yield from from_variables(url, **options)
            return
        job = init(process_group=False)
        timeout = options.get("timeout") or _store_timeout(None)
        yield _default_group.new_store(job._state.collectives, timeout), job.rank, job.size

    _rendezvous_handlers["env"] = from_job


def _store_timeout(timeout: float | None) -> timedelta:
    return timedelta(seconds=min(timeout or _DEFAULT_TIMEOUT, _LONGEST_TIMEOUT))


def current() -> JobState:
    if _job is None:
        raise InvalidError("there is no job yet; call rf.init() first")
    return _job._state


def _rank_variables() -> list[str | None]:
    """Differs in a child that a launcher has made a rank of another job."""
    names = ["ROWFERRY_LAUNCHER", "ROWFERRY_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]
    return [os.environ.get(name) for name in names]


def _inherited() -> Job | None:
    """A spawned DataLoader worker runs its parent's `init` again, and gets only its numbers."""
    joined = json.loads(os.environ.get(_JOINED, "null"))
    if joined and joined["process"] != os.getpid() and joined["launch"] == _rank_variables():
        return Job._of(None, joined["identity"])
    return None


def _join(collective: str | None, timeout: float | None, replicas: int | None) -> Job:
    if replicas not in (None, 1, 2):
        raise InvalidError(f"replicas is {replicas!r}, but must be 1 or 2")
    joining = _native.Joining(collective, timeout, replicas=replicas)
    launcher = _native.launcher()
    store_timeout = _store_timeout(timeout)
    seconds = store_timeout.total_seconds()
    store: Store
    if launcher in (None, "torchrun across hosts") and dist.is_initialized():
        # As under mp.spawn, where only the process group knows the ranks.
        store = PrefixStore("job", dist.distributed_c10d._get_default_store())
        meet(joining, store, dist.get_rank(), dist.get_world_size(), seconds)
    elif launcher == "torchrun across hosts":
        store, rank, size = next(rendezvous("env://", timeout=store_timeout))
        _default_group.keep_alive(store)
        meet(joining, store, rank, size, seconds)
    native = lifetime.join(joining)
    if native.identity[1] > 1:
        joined = {"process": os.getpid(), "launch": _rank_variables(), "identity": native.identity}
        os.environ[_JOINED] = json.dumps(joined)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), native.threads))
    state = JobState(native)
    GlobalHook(state).register()
    return Job._of(state, native.identity)
