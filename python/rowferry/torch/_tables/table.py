"""A table on the servers: its rows as a whole, and its gradient."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ... import _native
from ..._errors import InvalidError
from .._gradients.reducer import Reducer
from .._gradients.table_gradient import Norms, TableGradient
from .._untrained import Untrained
from . import download, upload

# A tensor of a table's size may take this share of a host's memory.
_MEMORY_SHARE = 1 / 4
_usable_memory = functools.cache(_native.usable_memory)


class Snapshot(Protocol):
    """A tensor that was computed from a table's rows, and has not fetched them yet."""

    def settle(self) -> None: ...


def check_options(name: str, max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if max_norm is not None or scale_grad_by_freq:
        option = "scale_grad_by_freq" if max_norm is None else "max_norm"
        raise InvalidError(
            f"{name} has {option}, which cannot be exact on rows that ranks share; drop it, or "
            "with one rank, set sparse=False and leave it out of tables= to keep it dense"
        )


class Table:
    # What stands for its weight in a compiled graph.
    anchor: Tensor
    # Only for a table with no size.
    untrained: Untrained | None = None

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
        self.reducer = reducer
        self.job = reducer.collectives.native
        self.native = native
        self.name = name
        self.height = height
        self.width = parameter.shape[1]
        # What its weight shows, which for a table with no size is one row.
        self.shape = 1 if height is None else height, self.width
        self.gradient = TableGradient(name, native, parameter)
        self.is_frozen = is_frozen
        # Autograd records a look-up only if this requires a gradient.
        self.graph_input = self.gradient.factors if is_frozen else parameter
        # Undoes the mean over the ranks, where their losses are summed.
        self.loss_scale = loss_scale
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
            self.job.explain_in_plan(self.name, note)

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
        return download.read_rows(self.job, self.native, ids, self.width)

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
        self.job.forget_prefetches(self.native)

    @contextlib.contextmanager
    def edited_by_first_rank(self, what: str) -> Iterator[bool]:
        """All ranks enter, and see the change when they leave. It yields whether this is rank 0."""
        if self.reducer.ranks.is_in_join:
            raise InvalidError(f"{what} {self.name} needs all ranks; do it after job.join()")
        self.before_edit()
        self.job.barrier(f"{what} {self.name}")
        yield self.reducer.collectives.rank == 0
        self.job.barrier(f"{what} {self.name}")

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

    def device_for(self, ids: Tensor) -> torch.device:
        """Where the rows of `ids` are delivered."""
        return self.device if ids.is_cpu else ids.device

    def add_gradient(self, add: Callable[[Tensor], None], gradient: Tensor) -> None:
        """From within backward. `add` passes the gradient on to the bindings, if it counts."""
        reducer = self.reducer
        with reducer.lock:
            reducer.check_weight(reducer.weight)
            self.gradient.prepare_to_add()
            if reducer.weight > 0:
                add(gradient if self.loss_scale == 1 else gradient * self.loss_scale)
            reducer.on_gradient()

    def wants_gradient(self, accumulator: Any) -> bool:
        """Whether the running backward is for this table, whose weight has that node."""
        try:
            return torch._C._will_engine_execute_node(accumulator)
        except RuntimeError as error:
            raise InvalidError(
                f"autograd.grad cannot return the gradient of {self.name}, whose rows are on the "
                'servers; leave it out of the inputs, use backward(), or pass tables="sparse"'
            ) from error

    def reduce_pending(self) -> None:
        self.reducer.reduce_pending()

    def take_over_gradient(self, gradient: Tensor) -> None:
        """Keeps what backward had left in `grad` before `distribute`, as a dense weight does."""
        rows = gradient.cpu().to_sparse(1).coalesce()
        self.gradient.prepare_to_add()
        values = rows.values() * self.loss_scale
        self.native.add_gradient(rows.indices()[0].contiguous(), values.contiguous())
