"""Look-ups as custom operators, which `torch.compile` keeps whole in its graph.

A graph cannot hold a table's proxy. It takes the table's *anchor* in its place: a plain tensor that
holds the table's number, and that autograd sees as computed from the weight.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from . import transfer
from .requests import Bags, Request, Shape, arrange, fetch, prepare, shape_of
from .table import Table

# An operator takes only tensors and numbers, so each request is spelled out in these flags.
_HAS_PADDING, _IS_POOLED, _HAS_OFFSETS, _HAS_LAST, _HAS_WEIGHTS, _IS_MEAN = 1, 2, 4, 8, 16, 32

_TAGS = [torch.Tag.cudagraph_unsafe]

_tables: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, number: int) -> Tensor:
        context.number = number
        return torch.tensor(number, dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None]:
        # The operator has added the gradient. It runs below autograd, whose graph this needs.
        table = _tables[context.number]
        with table.reducer.lock:
            if table.gradient.has_local():
                table.reducer.on_gradient()
        return None, None


@torch.enable_grad()
def install_anchor(table: Table) -> None:
    number = next(_numbers)
    _tables[number] = table
    weight = table.graph_input
    # A weight that is frozen now may be thawed later.
    was_trainable = weight.requires_grad
    table.anchor = _Anchor.apply(weight.requires_grad_(not table.is_frozen), number)
    weight.requires_grad_(was_trainable)


def look_up(requests: Sequence[Request], device: torch.device) -> Tensor:
    arrays = []
    flags = []
    paddings = []
    for _, ids, padding, bags in requests:
        arrays.append(ids)
        # An id with the highest bit set is the negative number of the same bits.
        paddings.append(0 if padding is None else (padding + (1 << 63)) % (1 << 64) - (1 << 63))
        own = 0 if padding is None else _HAS_PADDING
        if bags is not None:
            own += _IS_POOLED + _HAS_LAST * bags.has_last + _IS_MEAN * bags.is_mean
            for flag, array in [(_HAS_OFFSETS, bags.offsets), (_HAS_WEIGHTS, bags.weights)]:
                if array is not None:
                    own += flag
                    arrays.append(array)
        flags.append(own)
    anchors = [request.table.anchor for request in requests]
    widths = [request.table.width for request in requests]
    rows: Tensor = torch.ops.rowferry.look_up(anchors, arrays, flags, paddings, widths, device)
    return rows


def _inputs(arrays: Sequence[Tensor], flags: Sequence[int]) -> list[tuple[Tensor, Bags | None]]:
    remaining = iter(arrays)
    inputs = []
    for own in flags:
        ids = next(remaining)
        offsets = next(remaining) if own & _HAS_OFFSETS else None
        weights = next(remaining) if own & _HAS_WEIGHTS else None
        bags = Bags(offsets, bool(own & _HAS_LAST), weights, bool(own & _IS_MEAN))
        inputs.append((ids, bags if own & _IS_POOLED else None))
    return inputs


def _requests(
    anchors: list[Tensor], arrays: list[Tensor], flags: list[int], paddings: list[int]
) -> tuple[list[Request], list[Table], list[Shape]]:
    tables = [_tables[int(anchor)] for anchor in anchors]
    inputs = _inputs(arrays, flags)
    requests = [
        Request(table, ids, padding if own & _HAS_PADDING else None, bags)
        for table, (ids, bags), own, padding in zip(tables, inputs, flags, paddings, strict=True)
    ]
    return requests, tables, [shape_of(*one) for one in inputs]


@torch.library.custom_op("rowferry::look_up", mutates_args=(), tags=_TAGS)
def _look_up(
    anchors: list[Tensor],
    arrays: list[Tensor],
    flags: list[int],
    paddings: list[int],
    widths: list[int],
    device: torch.device,
) -> Tensor:
    requests, tables, shapes = _requests(anchors, arrays, flags, paddings)
    return transfer.read_rows(tables, fetch(requests), shapes, device)


@_look_up.register_fake
def _empty_rows(
    anchors: list[Tensor],
    arrays: list[Tensor],
    flags: list[int],
    paddings: list[int],
    widths: list[int],
    device: torch.device,
) -> Tensor:
    shape, _ = arrange([shape_of(*one) for one in _inputs(arrays, flags)], widths)
    return torch.empty(shape, dtype=torch.float32, device=device)


@torch.library.custom_op("rowferry::add_gradients", mutates_args=(), tags=_TAGS)
def _add_gradients(
    gradient: Tensor,
    anchors: list[Tensor],
    arrays: list[Tensor],
    flags: list[int],
    paddings: list[int],
) -> Tensor:
    requests, tables, shapes = _requests(anchors, arrays, flags, paddings)
    are_wanted = [
        table.graph_input.requires_grad and table.wants_gradient(_accumulator_of(table))
        for table in tables
    ]
    # A GPU's gradient is merged when backward ends, by when the graph has used its memory again.
    kept = gradient if gradient.is_cpu else gradient.clone()
    transfer.add_gradients(tables, prepare(requests), shapes, kept, are_wanted)
    return torch.zeros((), dtype=torch.float32, device="cpu")


def _accumulator_of(table: Table) -> Any:
    node: Any = table.anchor.grad_fn
    return node.next_functions[0][0]


@_add_gradients.register_fake
def _anchor_gradient(*_: Any) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    anchors, arrays, ctx.flags, ctx.paddings, *_ = inputs
    ctx.save_for_backward(*anchors, *arrays)


def _backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
    count = len(context.flags)
    saved = list(context.saved_tensors)
    anchors, arrays = saved[:count], saved[count:]
    zero = _add_gradients(gradient.detach(), anchors, arrays, context.flags, context.paddings)
    return [zero] * count, [None] * len(arrays), None, None, None, None


_look_up.register_autograd(_backward, setup_context=_save)
# Otherwise the compiler would make one call of two with equal arguments, and lose a gradient.
_register_effectful_op(torch.ops.rowferry.add_gradients.default, _EffectType.ORDERED)
