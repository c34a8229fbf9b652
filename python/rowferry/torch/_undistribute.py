"""Copies a distributed model into plain tensors."""

import copy
import functools
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ._batch_norm import restore_sync_batch_norms
from ._job import current
from ._modules import Unsized
from ._tables import download
from ._tables.lazy import TableView
from ._tables.proxies import TableParameter
from ._tables.table import Table

Model = TypeVar("Model", bound=nn.Module)


def undistribute(model: Model) -> Model:
    """A copy of `model` that has all of its rows and needs no job, as `torch.export` wants it.

    One rank may call this alone. A table with no size keeps its stored rows, with their `ids` as a
    buffer, and gives any other id the untrained row that the servers would.
    """
    copies: dict[int, Any] = {}
    found: dict[nn.Parameter, tuple[Table, Tensor]] = {}
    for weight in (p for p in model.parameters() if isinstance(p, TableParameter)):
        read = _read_out(weight.table)
        plain = copies[id(weight)] = nn.Parameter(
            read["weight"].to(weight.table.device), weight.requires_grad
        )
        if "ids" in read:
            found[plain] = weight.table, read["ids"].to(plain.device)
    result = copy.deepcopy(model, copies)
    for module in result.modules():
        forward = vars(module).get("forward")
        if isinstance(forward, functools.partial) and forward.func is type(module).forward:
            del module.forward
        if isinstance(module, Unsized) and module.weight in found:
            table, ids = found[module.weight]
            module.register_buffer("ids", ids)
            module.untrained = table.untrained
    restore_sync_batch_norms(result)
    return result


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict` with every table as a plain tensor. One rank may call it alone.

    For a table with no size, `weight` has the rows that are stored, and `ids` beside it says whose.
    """
    state: dict[str, Any] = {}
    read: dict[Table, dict[str, Tensor]] = {}
    for key, value in model.state_dict().items():
        if not isinstance(value, TableView):
            state[key] = value.clone() if isinstance(value, Tensor) else value
            continue
        if value.table not in read:
            read[value.table] = _read_out(value.table)
        state.update({key.removesuffix("weight") + k: v for k, v in read[value.table].items()})
    return state


def _read_out(table: Table) -> dict[str, Tensor]:
    table.check_exists()
    if table.height is not None:
        return {
            "weight": download.read_rows(
                current().native, table.native, range(table.height), table.width
            )
        }
    nothing = torch.empty(0, dtype=torch.int64, device="cpu"), download.empty_rows(0, table.width)
    all_ids, rows = zip(nothing, *download.stored_rows(table.native, table.width), strict=True)
    ids, order = torch.cat(all_ids).sort()
    return {"weight": torch.cat(rows)[order], "ids": ids}
