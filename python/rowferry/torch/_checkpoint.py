"""Saving and loading a distributed model."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _native
from .._errors import Error, InvalidError, NoCheckpointError
from ._comm.collectives import deserialize, serialize
from ._distribute import optimizer_list
from ._job import current
from ._loading import VERSION, Loading
from ._step.job_state import JobState
from ._tables.proxies import TableParameter
from ._tables.table import Table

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
    optimizers = optimizer_list(optimizer)
    _check(model, extra, keep)
    # After `job.join()`, ranks have taken different numbers of steps.
    steps = torch.tensor(max(_steps(job, optimizers), default=0), device="cpu")
    job.collectives.allreduce(steps, "max", job.checksum.call_name("rf.save", with_rates=False))
    saved = _contents(job, int(steps), model, optimizers, extra)
    checkpoints = _open(job, dir, model, keep)
    checkpoints.save(int(steps), serialize(saved) if job.collectives.rank == 0 else b"")


@contextlib.contextmanager
def rescue(
    dir: Folder,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Callable[[int], Any] = lambda steps: {"step": steps},
    keep: int = 3,
) -> Iterator[None]:
    """If a job with two replicas fails within this, a rank that is left saves the last step.

    The error then goes on. `extra` gets the number of steps that the optimizers have taken, and
    returns what `load` will. All ranks must enter this, after `load`.
    """
    job = current()
    optimizers = optimizer_list(optimizer)
    _check(model, extra(max(_steps(job, optimizers), default=0)), keep)
    _open(job, dir, model, keep)
    taken = _steps(job, optimizers)
    try:
        yield
    except Exception as error:
        # A collective of torch.distributed raises an error of torch's own.
        if not job.native.has_ended:
            raise
        counts = _steps(job, optimizers)
        if len({now - then for now, then in zip(counts, taken, strict=True)}) > 1:
            error.add_note("Nothing was saved, since only some optimizers have taken the step.")
            raise
        steps = max(counts, default=0)
        saved = serialize(_contents(job, steps, model, optimizers, extra(steps)))
        try:
            if _open(job, dir, model, keep).rescue(steps, saved):
                error.add_note(f"This rank has saved step {steps} in {os.fspath(dir)}.")
        except Error as failure:
            error.add_note(f"Step {steps} could not be saved: {failure}")
        raise


def _tables(model: nn.Module) -> dict[str, Table]:
    return {n: p.table for n, p in model.named_parameters() if isinstance(p, TableParameter)}


def _check(model: nn.Module, extra: Any, keep: int) -> None:
    if keep < 1:
        raise InvalidError(f"keep is {keep}, but must be at least 1")
    for table in _tables(model).values():
        table.check_exists()
    try:
        deserialize(serialize(extra))
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise InvalidError(
            "`extra` could not be loaded again; use tensors, numbers, strings, lists and dicts"
        ) from error


def _steps(job: JobState, optimizers: list[Optimizer]) -> list[int]:
    return [hook.steps for one, hook in job.optimizer_hooks.items() if one in optimizers]


def _contents(
    job: JobState, steps: int, model: nn.Module, optimizers: list[Optimizer], extra: Any
) -> dict[str, Any]:
    return {
        "rowferry_torch": VERSION,
        "step": steps,
        "model": job.dense_state(model),
        "optimizers": [(type(one).__name__, job.dense_state(one)) for one in optimizers],
        "extra": extra,
    }


def _open(job: JobState, dir: Folder, model: nn.Module, keep: int) -> _native.Checkpoints:
    """The first call for a folder is a collective."""
    path = os.path.abspath(dir)
    if path not in job.checkpoints:
        resume = path in job.loaded_folders
        job.checkpoints[path] = job.native.checkpoints(path, resume=resume, read_only=False)
    checkpoints = job.checkpoints[path]
    checkpoints.select([(name, table.native) for name, table in _tables(model).items()])
    checkpoints.set_keep(keep)
    return checkpoints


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
