"""Torch's `embedding` and `embedding_bag` on tables, and the look-up of many tables in one call."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ... import _native
from . import operators, transfer
from .requests import (
    OffsetsError,
    Request,
    Shape,
    check_ids,
    fetch,
    padding_of,
    plain_bags,
    shape_of,
)
from .table import Table, check_options


def look_up(requests: Sequence[Request]) -> Tensor:
    """The rows of all requests in one tensor, as `arrange` places them."""
    device = requests[0].table.device_for(requests[0].ids)
    if torch.compiler.is_compiling():
        return operators.look_up(requests, device)
    tables = [request.table for request in requests]
    shapes = [shape_of(request.ids, request.bags) for request in requests]
    weights = [table.graph_input for table in tables]
    rows: Tensor = _Lookup.apply(*weights, (tables, fetch(requests), shapes, device))
    return rows


class _Lookup(torch.autograd.Function):
    """Its inputs are the tables' weights, and then the arguments of `read_rows`."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Tensor:
        context.fetched = inputs[-1]
        return transfer.read_rows(*inputs[-1])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        tables: list[Table]
        lookups: list[_native.Lookup]
        shapes: list[Shape]
        tables, lookups, shapes, _ = context.fetched
        are_wanted = [
            node is not None and table.wants_gradient(node)
            for table, (node, _) in zip(tables, context.next_functions, strict=True)
        ]
        transfer.add_gradients(tables, lookups, shapes, gradient, are_wanted)
        if any(are_wanted):
            with tables[0].reducer.lock:
                tables[0].reducer.on_gradient()
        return (None,) * (len(tables) + 1)


def embedding(
    table: Table,
    input: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    check_options(table.name, max_norm, scale_grad_by_freq)
    check_ids(input)
    return look_up([Request(table, input, padding_of(table, padding_idx))])


def embedding_bag(
    table: Table,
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
    check_options(table.name, max_norm, scale_grad_by_freq)
    check_ids(input)
    padding = padding_of(table, padding_idx)
    bags = plain_bags(input, offsets, per_sample_weights, mode, include_last_offset)
    if bags is not None and padding is None:
        with contextlib.suppress(OffsetsError):
            return look_up([Request(table, input, None, bags)])

    # Whatever is rare or wrong is left to torch, on just the rows that the batch has.
    rows_of = _each_row if torch.compiler.is_compiling() else _distinct_rows
    index, rows, padding = rows_of(Request(table, input, padding))
    return functional.embedding_bag(
        index.to(rows.device),
        rows,
        None if offsets is None else offsets.to(rows.device),
        mode=mode,
        per_sample_weights=per_sample_weights
        if per_sample_weights is None
        else per_sample_weights.to(rows.device),
        include_last_offset=include_last_offset,
        padding_idx=padding,
    )


def _distinct_rows(request: Request) -> tuple[Tensor, Tensor, int | None]:
    """A small table that stands in for the whole: the ids in it, its rows, and its padding."""
    table, ids, *_ = request
    [lookup] = fetch([request])
    index = torch.empty(ids.shape, dtype=torch.int64, device="cpu")
    count, padding = lookup.as_distinct(index)
    rows = _Lookup.apply(table.graph_input, ([table], [lookup], [(count,)], table.device_for(ids)))
    return index, rows, padding


def _each_row(request: Request) -> tuple[Tensor, Tensor, int | None]:
    """The same with a row for each id, since a compiled graph must know its sizes."""
    table, ids, padding, _ = request
    rows = look_up([Request(table, ids.reshape(-1), padding)])
    index = torch.arange(1, ids.numel() + 1, device=ids.device).view(ids.shape)
    rows = functional.pad(rows, (0, 0, 1, 0))
    if padding is None:
        return index, rows, None
    return index.masked_fill(ids == padding, 0), rows, 0
