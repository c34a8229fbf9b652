"""What a model asks its tables for, and where the rows of several requests lie in one tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _native
from ..._errors import InvalidError, RangeError
from .._comm import cuda
from .table import Table

Shape = tuple[int, ...]


class OffsetsError(InvalidError):
    """The offsets do not cut the ids into bags."""


class Bags(NamedTuple):
    # With none, each row of the ids is a bag.
    offsets: Tensor | None
    has_last: bool
    weights: Tensor | None
    is_mean: bool


class Request(NamedTuple):
    table: Table
    ids: Tensor
    padding: int | None = None
    bags: Bags | None = None


def check_ids(ids: Tensor) -> None:
    if getattr(ids, "is_nested", False):
        raise InvalidError("ids cannot be a nested tensor; pass its values() and offsets()")
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32, torch.uint64):
        found = getattr(ids, "dtype", type(ids).__name__)
        advice = "use .long()" if isinstance(ids, Tensor) else "pass a tensor of its values"
        raise InvalidError(f"ids must be a tensor of int64 or int32, not {found}; {advice}")


def flat_ids(ids: Tensor) -> Tensor:
    if type(ids) is Tensor and ids.dtype is torch.int64 and ids.is_cpu and not ids.is_nested:
        return ids.contiguous()
    check_ids(ids)
    return (ids.long() if ids.dtype == torch.int32 else ids).cpu().contiguous()


def padding_of(table: Table, padding: int | None) -> int | None:
    if padding is None or table.height is None:
        return padding
    if not -table.height <= padding < table.height:
        raise RangeError(f"{table.name} has {table.height} rows, and padding_idx is {padding}")
    return padding % table.height


def plain_bags(
    ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str, has_last: bool
) -> Bags | None:
    """The bags of an `embedding_bag` with no padding, if rowferry's own kernels can pool them."""
    if mode not in ("sum", "mean"):
        return None
    if weights is not None:
        is_plain = mode == "sum" and weights.dtype == torch.float32 and weights.shape == ids.shape
        if not is_plain or weights.requires_grad:
            return None
    if ids.dim() == 2 and offsets is None and ids.shape[1]:
        return Bags(None, False, weights, mode == "mean")
    if ids.dim() == 1 and offsets is not None and offsets.dim() == 1:
        return Bags(offsets, has_last, weights, mode == "mean")
    return None


def shape_of(ids: Tensor, bags: Bags | None) -> Shape:
    """That of the rows, without their width."""
    if bags is None:
        return tuple(ids.shape)
    return (ids.shape[0] if bags.offsets is None else bags.offsets.shape[0] - int(bags.has_last),)


def are_side_by_side(shapes: Sequence[Shape]) -> bool:
    return all(shape == shapes[0] for shape in shapes)


def arrange(shapes: Sequence[Shape], widths: Sequence[int]) -> tuple[Shape, list[tuple[int, int]]]:
    """The shape of one tensor for all requests, and the start and the stride of each one's rows.

    Rows of equal shapes lie side by side, as after a `cat`. Others lie one after another.
    """
    if len(shapes) == 1:
        return (*shapes[0], widths[0]), [(0, widths[0])]
    total = sum(widths)
    is_wide = are_side_by_side(shapes)
    places = []
    start = 0
    for shape, width in zip(shapes, widths, strict=True):
        places.append((start, total if is_wide else width))
        start += width if is_wide else math.prod(shape) * width
    return (*shapes[0], total) if is_wide else (start,), places


def on_host(requests: Sequence[Request]) -> Sequence[Request]:
    """The same requests with their tensors on the CPU, for one wait for the GPU or none."""
    if all(request.ids.is_cpu and not request.bags for request in requests):
        return requests
    tensors = []
    for _, ids, _, bags in requests:
        tensors += [ids, bags and bags.offsets, bags and bags.weights]
    copies = iter(cuda.to_host(tensors))
    return [
        Request(table, ids, padding, bags and Bags(offsets, bags.has_last, weights, bags.is_mean))
        for (table, _, padding, bags), ids, offsets, weights in zip(
            requests, copies, copies, copies, strict=False
        )
    ]


def fetch(requests: Sequence[Request]) -> list[_native.Lookup]:
    """Waits for the rows, which come in one call to each shard."""
    requests = on_host(requests)
    for request in requests:
        request.table.check_exists()
    batches = [(table.native, flat_ids(ids), padding) for table, ids, padding, _ in requests]
    return _pooled(requests, requests[0].table.job.look_up(batches))


def prepare(requests: Sequence[Request]) -> list[_native.Lookup]:
    """Like `fetch`, for a gradient alone."""
    requests = on_host(requests)
    lookups = [table.native.prepare(flat_ids(ids), padding) for table, ids, padding, _ in requests]
    return _pooled(requests, lookups)


def _pooled(requests: Sequence[Request], lookups: list[_native.Lookup]) -> list[_native.Lookup]:
    for (table, ids, _, bags), lookup in zip(requests, lookups, strict=True):
        if bags is None:
            continue
        if bags.offsets is None:
            starts = torch.arange(0, ids.numel(), ids.shape[1], device="cpu")
        else:
            starts = flat_ids(bags.offsets)
        weights = None if bags.weights is None else bags.weights.contiguous()
        if not lookup.as_bags(starts, bags.has_last, weights, bags.is_mean):
            raise OffsetsError(
                f"the offsets for {table.name} do not cut its {ids.numel()} ids into bags; they "
                "must start at 0, never fall, and with include_last_offset end at that number"
            )
    return lookups
