"""A table on the servers: reading rows in forward, and collecting their gradients in backward."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ... import _native
from ..._errors import InvalidError, RangeError
from .._comm import cuda
from .._gradients.reducer import Reducer
from .._gradients.table_gradient import TableGradient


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
            "with one rank, set sparse=False to keep this embedding dense"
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
    ) -> None:
        self._reducer = reducer
        self._job = reducer.collectives.native
        self.native = native
        self.name = name
        self.height = height
        self.width = parameter.shape[1]
        self.gradient = TableGradient(name, native, parameter)
        # Autograd records a look-up only if this requires a gradient.
        self._graph_input = self.gradient.factors if is_frozen else parameter
        # Where rows are delivered for ids that are on the CPU.
        self.device = torch.device("cpu") if parameter.is_meta else parameter.device
        self.last_copied_to = self.device

    def _look_up(self, ids: Tensor, padding: int | None) -> _native.Lookup:
        if padding is not None and self.height is not None:
            if not -self.height <= padding < self.height:
                raise RangeError(
                    f"{self.name} has {self.height} rows, and padding_idx is {padding}"
                )
            padding %= self.height
        return self._job.look_up(self.native, flat_ids(ids), padding)

    def _read(self, lookup: _native.Lookup, shape: tuple[int, ...], like: Tensor) -> Tensor:
        device = self.device if like.is_cpu else like.device
        rows: Tensor = TableLookup.apply(self._graph_input, self, lookup, shape, device)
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

    def add_gradient(self, lookup: _native.Lookup, gradient: Tensor) -> None:
        reducer = self._reducer
        with reducer.lock:
            reducer.check_weight(reducer.weight)
            self.gradient.prepare_to_add()
            if reducer.weight > 0 and cuda.is_on_gpu(gradient):
                lookup.add_gradient_cuda(cuda.describe(gradient))
            elif reducer.weight > 0:
                lookup.add_gradient(gradient)
            reducer.on_gradient()

    def take_over_gradient(self, gradient: Tensor) -> None:
        """Keeps what backward had left in `grad` before `distribute`, as a dense weight does."""
        rows = gradient.cpu().to_sparse(1).coalesce()
        self.gradient.prepare_to_add()
        self._look_up(rows.indices()[0], None).add_gradient(rows.values().contiguous())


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
        try:
            is_wanted = torch._C._will_engine_execute_node(context.next_functions[0][0])
        except RuntimeError as error:
            raise InvalidError(
                f"autograd.grad cannot return the gradient of {context.table.name}, whose rows are "
                "on the servers; leave it out of the inputs, or use backward()"
            ) from error
        if is_wanted:
            context.table.add_gradient(context.lookup, gradient.contiguous())
        return None, None, None, None, None
