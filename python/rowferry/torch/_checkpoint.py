"""Saving and loading a distributed model."""

import os
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._errors import InvalidError, NoCheckpointError
from ._comm.collectives import deserialize, serialize
from ._distribute import optimizer_list
from ._job import current
from ._loading import VERSION, Loading
from ._tables.proxies import TableParameter

Folder = str | os.PathLike[str]
Optimizers = Optimizer | Sequence[Optimizer] | None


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
    tables = {n: p.table for n, p in model.named_parameters() if isinstance(p, TableParameter)}
    for table in tables.values():
        table.check_exists()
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
        "rowferry_torch": VERSION,
        "step": int(steps),
        "model": job.dense_state(model),
        "optimizers": [(type(one).__name__, job.dense_state(one)) for one in optimizers],
        "extra": extra,
    }
    if path not in job.checkpoints:
        resume = path in job.loaded_folders
        job.checkpoints[path] = job.native.checkpoints(path, resume=resume, read_only=False)
    checkpoints = job.checkpoints[path]
    checkpoints.select([(name, table.native) for name, table in tables.items()])
    checkpoints.set_keep(keep)
    checkpoints.save(int(steps), serialize(saved) if job.collectives.rank == 0 else b"")


def load(
    dir: Folder,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    missing_ok: bool = False,
    weights_only: bool = False,
    skip: Iterable[str | nn.Module] = (),
    grow: bool = False,
) -> Any:
    """Loads the newest checkpoint in `dir` that is whole, and returns its `extra`.

    All ranks must call this, after `distribute`; their number may have changed, and so may which
    embeddings are tables. A folder with no checkpoint is an error, or with `missing_ok` returns
    None.

    With `weights_only`, the optimizers may be any, and the tables' state starts afresh. The modules
    in `skip`, or the names, stay as they are. With `grow`, embeddings may have more rows than they
    had.
    """
    job = current()
    path = os.path.abspath(dir)
    optimizers = [] if weights_only else optimizer_list(optimizer)
    loading = Loading(job, path, model, optimizers, weights_only=weights_only, skip=skip, grow=grow)
    saved = loading.run()
    if saved is None:
        if missing_ok:
            return None
        raise NoCheckpointError(f"{path} holds no checkpoint; pass missing_ok=True to start afresh")
    for one, hook in job.optimizer_hooks.items():
        hook.discard_held()
        if one in optimizers:
            hook.steps = saved["step"]
    job.loaded_folders.add(path)
    return saved["extra"]
