"""The `torch.distributed` backend "rowferry".

The group that `rf.init` makes is the job itself. Any other is a job of its own. A call that has
returned is complete or queued on its GPU, also with `async_op`. Only an `irecv` needs its `wait`.
"""

# torch's stubs declare overloads that it never calls on a backend.
# mypy: disable-error-code="override, assignment"

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, _create_work_from_future
from torch.utils._pytree import tree_leaves

from .. import _native
from .._errors import InvalidError
from ._comm import cuda
from ._comm.collectives import Collectives
from ._comm.mailbox import Mailbox, Receipt
from ._process import lifetime, rendezvous

NAME = "rowferry"
_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max", "PRODUCT": "product"}

# torch passes a backend's constructor nothing of ours.
_existing_jobs: list[_native.Job] = []
# The GPU of each group so far. A subgroup's ranks keep theirs, whatever their places in it.
_gpus: list[int | None] = [None]


def register() -> None:
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu", "cuda"])


@contextlib.contextmanager
def running_on(job: _native.Job) -> Iterator[None]:
    """The group that is made within this runs on `job`."""
    _existing_jobs.append(job)
    try:
        yield
    finally:
        _existing_jobs.pop()


def _completed_work(result: Any) -> Any:
    # With its GPUs, a future orders another stream that waits for it after the current one.
    tensors = tree_leaves(result) if torch.cuda.is_initialized() else []
    gpus = list({tensor.device for tensor in tensors if tensor.is_cuda})
    future: torch.futures.Future[Any] = torch.futures.Future(devices=gpus)
    future.set_result(result)
    return _create_work_from_future(future)


def _op(options: Any) -> str:
    name = "SUM" if options is None else options.reduceOp.op.name
    if name not in _OPS:
        raise InvalidError(f"the backend rowferry has no {name}; it has {', '.join(_OPS)}")
    return _OPS[name]


def _fill(outputs: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    sizes = [part.numel() for part in parts]
    room = [output.numel() for output in outputs]
    if sizes != room:
        raise InvalidError(f"the ranks sent {sizes} values, but the outputs have room for {room}")
    for output, part in zip(outputs, parts, strict=True):
        output.detach().copy_(part.view(output.shape))


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._is_owner = not _existing_jobs
        if self._is_owner:
            joining = _native.Joining(None, timeout.total_seconds(), cuda.chosen_gpu() or _gpus[-1])
            rendezvous.meet(joining, store, rank, size, timeout.total_seconds())
            self._job = lifetime.join(joining)
        else:
            self._job = _existing_jobs[-1]
        _gpus.append(self._job.gpu)
        self._all = Collectives(self._job)
        # A store can outlive the ranks, with what they had sent.
        name = self._all.allgather_bytes(secrets.token_hex().encode(), "a process group")[0]
        self._mailbox = Mailbox(self._job, PrefixStore(f"rowferry/{name.decode()}", store), timeout)

    def getBackendName(self) -> str:
        return NAME

    # torch keeps a group's name in its backends, of which this has none. A device mesh needs it.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    def _get_backend(self, device: torch.device) -> Any:
        """`batch_isend_irecv` asks this whether to make one call of several."""
        return SimpleNamespace(supports_coalescing=False, supports_splitting=False)

    def shutdown(self) -> None:
        if self._is_owner:
            lifetime.finish(self._job)

    def abort(self) -> None:
        self._job.abort("the process group was aborted")

    def barrier(self, opts: Any = None) -> Any:
        self._job.barrier("")
        return _completed_work([])

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        for tensor in tensors:
            if tensor.is_sparse:
                self._sum_sparse(tensor, _op(opts))
            else:
                self._all.allreduce(tensor, _op(opts))
        return _completed_work(tensors)

    allreduce_coalesced = allreduce

    def _sum_sparse(self, tensor: Tensor, op: str) -> None:
        if op != "sum":
            raise InvalidError(f"sparse tensors have no {op}; use SUM")
        own = tensor.coalesce()
        name = f"sparse {list(tensor.shape)}"
        indices = _flatten(self._all.allgather(own.indices().t(), name)).view(-1, own.sparse_dim())
        values = _flatten(self._all.allgather(own.values(), name))
        values = values.view(len(indices), *own.values().shape[1:])
        total = torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        is_root = opts.rootRank == self._all.rank
        self.allreduce(tensors if is_root else [tensor.clone() for tensor in tensors], opts)
        return _completed_work(tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        for tensor in tensors:
            self._all.broadcast(tensor, opts.rootRank)
        return _completed_work(tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        for gathered, own in zip(outputs, inputs, strict=True):
            _fill(gathered, self._all.allgather(own))
        return _completed_work(outputs)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        _fill([output], [_flatten(self._all.allgather(input))])
        return _completed_work([output])

    all_gather_single = _allgather_base

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Any:
        parts = self._all.allgather(inputs[0])
        if opts.rootRank == self._all.rank:
            _fill(outputs[0], parts)
        return _completed_work(outputs)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Any:
        is_root = opts.rootRank == self._all.rank
        whole = _flatten(inputs[0] if is_root else outputs * self._all.size)
        self._all.broadcast(whole, opts.rootRank)
        _fill(outputs, [whole.tensor_split(self._all.size)[self._all.rank]])
        return _completed_work(outputs)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Any:
        for output, parts in zip(outputs, inputs, strict=True):
            whole = _flatten(parts)
            self._all.allreduce(whole, _op(opts))
            _fill([output], [whole.split([part.numel() for part in parts])[self._all.rank]])
        return _completed_work(outputs)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        parts = input.reshape(-1).tensor_split(self._all.size)
        return self.reduce_scatter([output], [list(parts)], opts)

    reduce_scatter_single = _reduce_scatter_base

    def alltoall_base(
        self, output: Tensor, input: Tensor, taken: list[int], given: list[int], opts: Any = None
    ) -> Any:
        if not taken and not given:
            _fill([output], [self._all.all_to_all(input)])
            return _completed_work([output])
        size = self._all.size
        outputs = output.split(taken) if taken else output.tensor_split(size)
        inputs = input.split(given) if given else input.tensor_split(size)
        return self.alltoall(list(outputs), list(inputs))

    all_to_all_single = alltoall_base

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        for rank, part in enumerate(inputs):
            parts = self._all.allgather(part)
            if rank == self._all.rank:
                _fill(outputs, parts)
        return _completed_work(outputs)

    def send(self, tensors: list[Tensor], to: int, tag: int = 0) -> Any:
        self._mailbox.send(tensors[0], to, tag)
        return _completed_work(tensors)

    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> Any:
        return Receipt(self._mailbox, tensors[0], [source], tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Any:
        others = [rank for rank in range(self._all.size) if rank != self._all.rank]
        return Receipt(self._mailbox, tensors[0], others, tag)
