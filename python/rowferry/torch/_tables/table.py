"""A table on the servers: reading rows in forward, and collecting their gradients in backward."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ... import _native
from ..._errors import InvalidError, RangeError
from .._comm import cuda
from .._gradients.reducer import Reducer
from .._gradients.table_gradient import Norms, TableGradient
from . import download, upload

# A tensor of a table's size may take this share of a host's memory.
_MEMORY_SHARE = 1 / 4
_usable_memory = functools.cache(_native.usable_memory)


class Snapshot(Protocol):
    """A tensor that was computed from a table's rows, and has not fetched them yet."""

    def settle(self) -> None: ...


def flat_ids(ids: Tensor) -> Tensor:
    if getattr(ids, "is_nested", False):
        raise InvalidError("ids cannot be a nested tensor; pass its values() and offsets()")
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32, torch.uint64):
        found = getattr(ids, "dtype", type(ids).__name__)
        raise InvalidError(f"ids must be a tensor of int64 or int32, not {found}; use .long()")
    return (ids.long() if ids.dtype == torch.int32 else ids).cpu().contiguous()


def check_options(name: str, max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if max_norm is not None or scale_grad_by_freq:
        option = "scale_grad_by_freq" if max_norm is None else "max_norm"
        raise InvalidError(
            f"{name} has {option}, which cannot be exact on rows that ranks share; drop it, or "
            "with one rank, set sparse=False and leave it out of tables= to keep it dense"
        )


class Table:
    def __init__(
        self,
        reducer: Reducer,
        native: _native.Table,
        parameter: nn.Parameter,
        *,
        name: str,
        height: int | None,
        is_frozen: bool,
        loss_scale: int,
    ) -> None:
        self._reducer = reducer
        self._job = reducer.collectives.native
        self.native = native
        self.name = name
        self.height = height
        self.width = parameter.shape[1]
        self.gradient = TableGradient(name, native, parameter)
        # Autograd records a look-up only if this requires a gradient.
        self.graph_input = self.gradient.factors if is_frozen else parameter
        # Undoes the mean over the ranks, where their losses are summed.
        self._loss_scale = loss_scale
        # Whether its rows came from a weight's values, and not from an initialiser.
        self.was_uploaded = height is not None and not parameter.is_meta
        # Of the merged gradient, from the optimizer that trains it. This is a collective call.
        self.gradient_norms: Callable[[Table], Norms] | None = None
        self.snapshots: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.changes = 0
        # What has become of it, and the way out, once its rows are gone.
        self.end: str | None = None
        self._notes: set[str] = set()
        # Where rows are delivered for ids that are on the CPU.
        self.device = torch.device("cpu") if parameter.is_meta else parameter.device
        self.last_copied_to = self.device

    def check_exists(self) -> None:
        if self.end:
            raise InvalidError(f"{self.name} {self.end}")

    def note_in_plan(self, note: str) -> None:
        if note not in self._notes:
            self._notes.add(note)
            self._job.explain_in_plan(self.name, note)

    def fits(self, rows: int) -> bool:
        """Whether a rank may fetch so many rows."""
        return self.height is not None and 4 * rows * self.width <= _MEMORY_SHARE * _usable_memory()

    def check_fits(self, rows: int) -> None:
        self.check_exists()
        if not self.fits(rows):
            size = "has no size" if self.height is None else f"is too large, with {rows} rows"
            raise InvalidError(
                f"{self.name} is on the servers and {size}, so it cannot be fetched whole; call "
                "its module for some rows, use rf.table(module) to scan, set or search them, and "
                "rf.save and rf.load to keep them"
            )

    def read(self, ids: range) -> Tensor:
        self.check_fits(len(ids))
        return download.read_rows(self._job, self.native, ids, self.width)

    def before_change(self) -> None:
        self.check_exists()
        if self.snapshots:
            for snapshot in list(self.snapshots.values()):
                snapshot.settle()
        self.changes += 1

    def before_edit(self) -> None:
        """Comes before any change but a step."""
        self.before_change()
        self.gradient.note_change()
        self._job.forget_prefetches(self.native)

    @contextlib.contextmanager
    def edited_by_first_rank(self, what: str) -> Iterator[bool]:
        """All ranks enter, and see the change when they leave. It yields whether this is rank 0."""
        if self._reducer.ranks.is_in_join:
            raise InvalidError(f"{what} {self.name} needs all ranks; do it after job.join()")
        self.before_edit()
        self._job.barrier(f"{what} {self.name}")
        yield self._reducer.collectives.rank == 0
        self._job.barrier(f"{what} {self.name}")

    def write(self, first: int, rows: Tensor) -> None:
        """Gives consecutive rows rank 0's values. As in torch, the optimizer's state stays."""
        if not torch.stack(rows.aminmax()).isfinite().all():
            raise InvalidError(f"{self.name} can hold only finite values, and was given others")
        with self.edited_by_first_rank("writing to") as is_first:
            for places, part in upload.row_chunks(rows) if is_first else ():
                self.native.set(places + first, part.cpu().contiguous(), True)

    def set_state(self, state: upload.RowState | None) -> None:
        """Gives the rows rank 0's optimizer state, or a fresh one."""
        with self.edited_by_first_rank("loading the optimizer state of") as is_first:
            if is_first and state:
                state.upload(self.native)
            elif is_first and download.read_steps(self.native):
                nothing = torch.empty(0, dtype=torch.int64, device="cpu")
                self.native.set_optimizer_state(nothing, nothing.float(), 0)
                for ids, rows in download.stored_rows(self.native, self.width):
                    self.native.set(ids, rows, False)

    def _look_up(self, ids: Tensor, padding: int | None) -> _native.Lookup:
        self.check_exists()
        if padding is not None and self.height is not None:
            if not -self.height <= padding < self.height:
                raise RangeError(
                    f"{self.name} has {self.height} rows, and padding_idx is {padding}"
                )
            padding %= self.height
        return self._job.look_up(self.native, flat_ids(ids), padding)

    def _read(self, lookup: _native.Lookup, shape: tuple[int, ...], like: Tensor) -> Tensor:
        device = self.device if like.is_cpu else like.device
        rows: Tensor = TableLookup.apply(self.graph_input, self, lookup, shape, device)
        return rows

    def embedding(
        self,
        input: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        check_options(self.name, max_norm, scale_grad_by_freq)
        return self._read(self._look_up(input, padding_idx), input.shape, input)

    def embedding_bag(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        per_sample_weights: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Tensor:
        check_options(self.name, max_norm, scale_grad_by_freq)
        lookup = self._look_up(input, padding_idx)
        weights = per_sample_weights
        is_native = padding_idx is None and mode in ("sum", "mean")
        if weights is not None:
            is_native &= mode == "sum" and weights.dtype == torch.float32
            is_native &= weights.shape == input.shape and not weights.requires_grad
        starts = None
        has_last = False
        if is_native and input.dim() == 2 and offsets is None and input.numel():
            starts = torch.arange(0, input.numel(), input.shape[1], device="cpu")
        elif is_native and input.dim() == 1 and offsets is not None and offsets.dim() == 1:
            starts = flat_ids(offsets)
            has_last = include_last_offset
        if starts is not None:
            flat_weights = None if weights is None else weights.cpu().contiguous()
            if lookup.as_bags(starts, has_last, flat_weights, mode == "mean"):
                return self._read(lookup, (len(starts) - has_last,), input)

        # Whatever is rare or wrong is left to torch, on just the rows that the batch has.
        index = torch.empty(input.shape, dtype=torch.int64, device="cpu")
        count, padding = lookup.as_distinct(index)
        rows = self._read(lookup, (count,), input)
        return functional.embedding_bag(
            index.to(rows.device),
            rows,
            None if offsets is None else offsets.to(rows.device),
            mode=mode,
            per_sample_weights=None if weights is None else weights.to(rows.device),
            include_last_offset=include_last_offset,
            padding_idx=padding,
        )

    def add_gradient(self, add: Callable[[Tensor], None], gradient: Tensor) -> None:
        """From within backward. `add` passes the gradient on to the bindings, if it counts."""
        reducer = self._reducer
        with reducer.lock:
            reducer.check_weight(reducer.weight)
            self.gradient.prepare_to_add()
            if reducer.weight > 0:
                add(gradient if self._loss_scale == 1 else gradient * self._loss_scale)
            reducer.on_gradient()

    def wants_gradient(self, context: Any) -> bool:
        """Whether the running backward is for this table, which is the first input of `context`."""
        try:
            return torch._C._will_engine_execute_node(context.next_functions[0][0])
        except RuntimeError as error:
            raise InvalidError(
                f"autograd.grad cannot return the gradient of {self.name}, whose rows are on the "
                'servers; leave it out of the inputs, use backward(), or pass tables="sparse"'
            ) from error

    def reduce_pending(self) -> None:
        self._reducer.reduce_pending()

    def take_over_gradient(self, gradient: Tensor) -> None:
        """Keeps what backward had left in `grad` before `distribute`, as a dense weight does."""
        rows = gradient.cpu().to_sparse(1).coalesce()
        self.gradient.prepare_to_add()
        values = rows.values() * self._loss_scale
        self.native.add_gradient(rows.indices()[0].contiguous(), values.contiguous())


def _merge(lookup: _native.Lookup, gradient: Tensor) -> None:
    if cuda.is_on_gpu(gradient):
        lookup.add_gradient_cuda(cuda.describe(gradient))
    else:
        lookup.add_gradient(gradient)


class TableLookup(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        weight: Tensor,
        table: Table,
        lookup: _native.Lookup,
        shape: tuple[int, ...],
        device: torch.device,
    ) -> Tensor:
        context.table = table
        context.lookup = lookup
        rows = torch.empty(*shape, table.width, dtype=torch.float32, device=device)
        if cuda.is_on_gpu(rows):
            lookup.read_cuda(cuda.describe(rows))
        else:
            lookup.read(rows)
        return rows

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        if context.table.wants_gradient(context):
            merge = functools.partial(_merge, context.lookup)
            context.table.add_gradient(merge, gradient.contiguous())
        return None, None, None, None, None
