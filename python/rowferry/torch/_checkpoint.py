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
from ._comm.collectives import deserialize, from_bytes, serialize
from ._distribute import optimizer_list
from ._job import current
from ._tables.proxies import TableParameter
from ._tables.table import Table
from ._tables.upload import row_chunks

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
    job = current()
    path = os.path.abspath(dir)
    optimizers = optimizer_list(optimizer)
    if keep < 1:
        raise InvalidError(f"keep is {keep}, but must be at least 1")
    try:
        deserialize(serialize(extra))
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise InvalidError(
            "`extra` could not be loaded again; use tensors, numbers, strings, lists and dicts"
        ) from error
    # After `job.join()`, ranks have taken different numbers of steps.
    counts = [hook.steps for one, hook in job.optimizer_hooks.items() if one in optimizers]
    steps = torch.tensor(max(counts, default=0), device="cpu")
    job.collectives.allreduce(steps, "max", job.checksum.call_name("rf.save", with_rates=False))
    saved = {
        "rowferry_torch": _VERSION,
        "step": int(steps),
        "model": _dense_state(model),
        "optimizers": [(type(one).__name__, one.state_dict()) for one in optimizers],
        "extra": extra,
    }
    if path not in job.checkpoints:
        resume = path in job.loaded_folders
        job.checkpoints[path] = job.native.checkpoints(path, resume=resume, read_only=False)
    checkpoints = job.checkpoints[path]
    checkpoints.select(_tables(model))
    checkpoints.set_keep(keep)
    checkpoints.save(int(steps), serialize(saved) if job.collectives.rank == 0 else b"")


def load(
    dir: Folder, model: nn.Module, optimizer: Optimizers = None, *, missing_ok: bool = False
) -> Any:
    """Loads the newest checkpoint in `dir` that is whole, and returns its `extra`.

    All ranks must call this, after `distribute`; their number may have changed. A folder with no
    checkpoint is an error, or with `missing_ok` returns None.
    """
    job = current()
    path = os.path.abspath(dir)
    optimizers = optimizer_list(optimizer)
    checkpoints = job.native.checkpoints(path, resume=True, read_only=True)
    checkpoints.select(_tables(model))
    if (data := checkpoints.peek()) is not None:
        _decode(path, data, model, optimizers)
        data = checkpoints.load()
    if data is None:
        if missing_ok:
            return None
        raise NoCheckpointError(f"{path} holds no checkpoint; pass missing_ok=True to start afresh")
    saved = _decode(path, data, model, optimizers)
    model.load_state_dict(saved["model"], strict=False)
    for one, (_, own) in zip(optimizers, saved["optimizers"], strict=False):
        job.load_dense_state(one, own)
    for one, hook in job.optimizer_hooks.items():
        hook.discard_held()
        if one in optimizers:
            hook.steps = saved["step"]
    job.native.clear_prefetches()
    job.loaded_folders.add(path)
    return saved["extra"]


def _decode(path: str, data: bytes, model: nn.Module, optimizers: list[Optimizer]) -> Any:
    """The saved state, if it fits the model and the optimizers."""
    try:
        saved = deserialize(data)
        version = saved["rowferry_torch"]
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

    then = describe(saved["model"], saved["optimizers"])
    now = describe(_dense_state(model), [(type(o).__name__, o.state_dict()) for o in optimizers])
    if then != now:
        raise InvalidError(
            f"{path} has {min(then - now, default='nothing')}, where this job has "
            f"{min(now - then, default='nothing')}; build the model and optimizers as they were"
        )
    return saved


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
    for ids, rows in row_chunks(weight, _READ_VALUES):
        current().native.look_up(table.native, ids, None).read(rows)
    return {"weight": weight}
