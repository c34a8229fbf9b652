"""Reads a table's rows, and its optimizer's state, into plain tensors."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ... import _native
from .._comm.collectives import from_bytes
from .upload import row_chunks

# A table is read this many values at a time.
READ_VALUES = 1 << 22


def empty_rows(count: int, width: int) -> Tensor:
    return torch.empty(count, width, dtype=torch.float32, device="cpu")


def read_rows(job: _native.Job, table: _native.Table, ids: range, width: int) -> Tensor:
    rows = empty_rows(len(ids), width)
    for places, part in row_chunks(rows, READ_VALUES):
        [lookup] = job.look_up([(table, places + ids.start, None)])
        _native.read_rows([(lookup, 0, width)], part)
    return rows


def read_state(table: _native.Table, height: int, columns: range) -> Tensor:
    """Some columns of the optimizer's state, for all rows."""
    state = empty_rows(height, len(columns))
    for ids, part in row_chunks(state, READ_VALUES):
        values = from_bytes(table.optimizer_state(ids)[0], torch.float32).view(len(ids), -1)
        part.copy_(values[:, columns.start : columns.stop])
    return state


def read_steps(table: _native.Table) -> int:
    return table.optimizer_state(torch.empty(0, dtype=torch.int64, device="cpu"))[1]


def stored_rows(table: _native.Table, width: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The ids and the rows that the shards have stored, a page at a time and in no order."""
    for ids, values in table.scan():
        if ids:
            yield from_bytes(ids, torch.int64), from_bytes(values, torch.float32).view(-1, width)
