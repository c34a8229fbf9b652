"""Moves fetched rows into a tensor, and that tensor's gradient back to their tables."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _native
from .._comm import cuda
from .requests import Shape, arrange
from .table import Table


def read_rows(
    tables: Sequence[Table],
    lookups: Sequence[_native.Lookup],
    shapes: Sequence[Shape],
    device: torch.device,
) -> Tensor:
    shape, places = arrange(shapes, [table.width for table in tables])
    rows = torch.empty(shape, dtype=torch.float32, device=device)
    if rows.numel():
        windows = [(lookup, *place) for lookup, place in zip(lookups, places, strict=True)]
        if cuda.is_on_gpu(rows):
            _native.read_rows_cuda(windows, cuda.describe(rows))
        else:
            _native.read_rows(windows, rows)
    return rows


def add_gradients(
    tables: Sequence[Table],
    lookups: Sequence[_native.Lookup],
    shapes: Sequence[Shape],
    gradient: Tensor,
    are_wanted: Sequence[bool],
) -> None:
    """From within backward, for a tensor that `read_rows` has made.

    The caller then tells the reducer, with `on_gradient`.
    """
    if not any(are_wanted):
        return
    _, places = arrange(shapes, [table.width for table in tables])
    if not gradient.numel():
        places = [(0, stride) for _, stride in places]
    elif gradient.dim() == 2 and gradient.stride(1) == 1 and gradient.stride(0) > gradient.shape[1]:
        # Some columns of a wider gradient, as from a `cat` or a `stack`, are read where they are.
        count, width = gradient.shape
        stride = gradient.stride(0)
        places = [(start, stride) for start, _ in places]
        gradient = gradient.as_strided([(count - 1) * stride + width], [1])
    reducer = tables[0].reducer
    with reducer.lock:
        reducer.check_weight(reducer.weight)
        windows: list[_native.Scaled] = []
        for table, lookup, place, is_wanted in zip(
            tables, lookups, places, are_wanted, strict=True
        ):
            if is_wanted:
                table.gradient.prepare_to_add()
                windows.append(((lookup, *place), table.loss_scale))
        if reducer.weight > 0:
            reducer.merges.add(windows, gradient.contiguous())
