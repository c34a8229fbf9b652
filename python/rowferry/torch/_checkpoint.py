"""Saving and loading a distributed model, and reading it out as plain tensors."""

import os
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _native
from .._errors import InvalidError, NoCheckpointError
from ._collectives import deserialize, from_bytes, serialize
from ._distribute import listed
from ._job import current
from ._stand_ins import TableParameter
from ._table import Table

Folder = str | os.PathLike[str]
Optimizers = Optimizer | Sequence[Optimizer] | None

_VERSION = 1
# A table is read out this many values at a time.
_READ_VALUES = 1 << 22


def _tables(model: nn.Module) -> list[tuple[str, _native.Table]]:
    parameters = model.named_parameters()
    return [(name, p.table.native) for name, p in parameters if isinstance(p, TableParameter)]


def _dense_state(model: nn.Module) -> dict[str, Any]:
    return {key: v for key, v in model.state_dict().items() if not isinstance(v, TableParameter)}


def save(
    dir: Folder, model: nn.Module, optimizer: Optimizers = None, *, extra: Any = None, keep: int = 3
) -> None:
    """Adds a checkpoint to `dir`, where the newest `keep` stay. All ranks must call this.

    It holds the model with its tables, the state of the optimizers, and rank 0's `extra`: tensors
    and plain values, such as a step or a scheduler's `state_dict()`. A folder with the checkpoints
    of another run is refused, unless this job has loaded from it.
    """
    team, path = current(), os.path.abspath(dir)
    if keep < 1:
        raise InvalidError(f"keep is {keep}, but must be at least 1")
    try:
        deserialize(serialize(extra))
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise InvalidError(
            "`extra` could not be loaded again; use tensors, numbers, strings, lists and dicts"
        ) from error
    # After `job.join()`, ranks have taken different numbers of steps.
    counts = [team.streams[one].steps for one in listed(optimizer) if one in team.streams]
    steps = torch.tensor(max(counts, default=0), device="cpu")
    team.collectives.allreduce(steps, "max", team.history.describe("rf.save", []))
    state = {
        "rowferry_torch": _VERSION,
        "step": int(steps),
        "model": _dense_state(model),
        "optimizers": [(type(one).__name__, one.state_dict()) for one in listed(optimizer)],
        "extra": extra,
    }
    if path not in team.folders:
        resume = path in team.loaded_folders
        team.folders[path] = team.native.checkpoints(path, resume=resume, read_only=False)
    checkpoints = team.folders[path]
    checkpoints.select(_tables(model))
    checkpoints.set_keep(keep)
    checkpoints.save(int(steps), serialize(state) if team.collectives.rank == 0 else b"")


def load(
    dir: Folder, model: nn.Module, optimizer: Optimizers = None, *, missing_ok: bool = False
) -> Any:
    """Loads the newest checkpoint in `dir` that is whole, and returns its `extra`.

    All ranks must call this, after `distribute`; their number may have changed. A folder with no
    checkpoint is an error, or with `missing_ok` returns None.
    """
    team, path, optimizers = current(), os.path.abspath(dir), listed(optimizer)
    checkpoints = team.native.checkpoints(path, resume=True, read_only=True)
    checkpoints.select(_tables(model))
    if (saved := checkpoints.peek()) is not None:
        _check(path, saved, model, optimizers)
        saved = checkpoints.load()
    if saved is None:
        if missing_ok:
            return None
        raise NoCheckpointError(f"{path} holds no checkpoint; pass missing_ok=True to start afresh")
    state = _check(path, saved, model, optimizers)
    model.load_state_dict(state["model"], strict=False)
    for one, (_, own) in zip(optimizers, state["optimizers"], strict=False):
        team.load_dense_state(one, own)
    for one, stream in team.streams.items():
        stream.forget_held()
        stream.steps = state["step"] if one in optimizers else stream.steps
    team.native.clear_prefetches()
    team.loaded_folders.add(path)
    return state["extra"]


def _check(path: str, saved: bytes, model: nn.Module, optimizers: list[Optimizer]) -> Any:
    """The saved state, if it fits the model and the optimizers."""
    try:
        state = deserialize(saved)
        version = state["rowferry_torch"]
    except Exception as error:
        raise InvalidError(f"{path} was not saved by rf.save") from error
    if version > _VERSION:
        raise InvalidError(f"{path} has PyTorch state of version {version}; upgrade rowferry")

    def describe(dense: dict[str, Any], states: list[tuple[str, dict[str, Any]]]) -> set[str]:
        facts = {f"{key} {list(getattr(value, 'shape', []))}" for key, value in dense.items()}
        for number, (kind, own) in enumerate(states if optimizers else []):
            sizes = [len(group["params"]) for group in own["param_groups"]]
            facts.add(f"{kind} with groups of {sizes} parameters as optimizer {number}")
        return facts

    then = describe(state["model"], state["optimizers"])
    now = describe(_dense_state(model), [(type(o).__name__, o.state_dict()) for o in optimizers])
    if then != now:
        raise InvalidError(
            f"{path} has {min(then - now, default='nothing')}, where this job has "
            f"{min(now - then, default='nothing')}; build the model and optimizers as they were"
        )
    return state


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict` with every table as a plain tensor. One rank may call it alone.

    For a table with no size, `weight` has the rows that are stored, and `ids` beside it says whose.
    """
    state: dict[str, Any] = {}
    read: dict[Table, dict[str, Tensor]] = {}
    for key, value in model.state_dict().items():
        if not isinstance(value, TableParameter):
            state[key] = value.clone() if isinstance(value, Tensor) else value
            continue
        if value.table not in read:
            read[value.table] = _read_out(value.table)
        state.update({key.removesuffix("weight") + k: v for k, v in read[value.table].items()})
    return state


def _read_out(table: Table) -> dict[str, Tensor]:
    if table.height is None:
        id_bytes, value_bytes = table.native.scan()
        ids, order = from_bytes(id_bytes, torch.int64).sort()
        rows = from_bytes(value_bytes, torch.float32).view(-1, table.width)
        return {"weight": rows[order], "ids": ids}
    weight = torch.empty(table.height, table.width, dtype=torch.float32, device="cpu")
    count = max(_READ_VALUES // table.width, 1)
    for start in range(0, table.height, count):
        part = weight[start : start + count]
        ids = torch.arange(start, start + len(part), device="cpu")
        current().native.look_up(table.native, ids, None).read(part)
    return {"weight": weight}
