"""Moves a model's tables to the servers, and has the rest averaged over the ranks."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _native
from .._errors import InvalidError
from ._batch_norm import convert_sync_batch_norms
from ._choice import Choice, Sized, Tables, Training, choose, find_training
from ._job import current
from ._step.job_state import JobState, dense_tensors
from ._step.optimizer_hook import OptimizerHook
from ._tables import upload
from ._tables.forward import install_forward
from ._tables.operators import install_anchor
from ._tables.proxies import TableParameter, install_proxies
from ._tables.table import Table
from ._untrained import Untrained

Model = TypeVar("Model", bound=nn.Module)
Optimizers = TypeVar("Optimizers", bound=Optimizer | Sequence[Optimizer] | None)
Reduce = Literal["mean", "sum"]


def optimizer_list(optimizer: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for one in optimizers:
        if not isinstance(one, Optimizer | None):
            raise InvalidError(f"expected an optimizer or a list of them, not {type(one).__name__}")
    return [one for one in optimizers if isinstance(one, Optimizer)]


def distribute(
    model: Model,
    optimizer: Optimizers = None,  # type: ignore[assignment]
    *,
    tables: Tables = None,
    reduce: Reduce = "mean",
    max_memory: int | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
) -> tuple[Model, Optimizers]:
    """Makes `model` and its optimizers, one or a list, part of the job. All ranks must call this.

    Embeddings with `sparse=True`, and rowferry's own, move to the servers. So do others of 16 MiB
    or more that are on the CPU and can stay exact, unless `tables` chooses: a list of modules,
    "all" or "sparse". `job.plan` has each reason. Gradients are averaged during backward or, with
    `reduce="sum"`, summed. Everything starts from rank 0's values, except for rows that running
    servers have already. It changes its arguments in place, and returns them.

    With `max_memory` and `spill_dir`, these tables together take at most so many bytes on all
    shards, and keep their other rows in that folder. No result changes.
    """
    job = current()
    optimizers = optimizer_list(optimizer)
    is_known = any(model is known for known in job.models)
    _check_arguments(job, model, reduce)
    _check_cap(max_memory, spill_dir)
    if is_known and all(one in job.optimizer_hooks for one in optimizers):
        raise InvalidError(
            "this model is distributed already; pass it again only with a new optimizer, and a "
            "layer that is attached later on its own"
        )
    choices = choose(job, model, optimizers, tables)
    handovers = _find_handovers(job, model, optimizers)
    _compare_ranks(job, model, choices, reduce)

    # Nothing has changed up to here.
    prefix = f"model{job.models.count}." if job.models.count else ""
    loss_scale = job.collectives.size if reduce == "sum" else 1
    for one in optimizers:
        job.add_optimizer(one)
    spill = None
    if max_memory and spill_dir:
        # The cap that they share is named after the first of the tables.
        first = next((_origin(choice) for choice in choices if choice.is_table), "")
        spill = (max_memory, os.fspath(spill_dir), prefix + first)
    for choice in choices:
        for reason in [] if is_known and not choice.is_table else choice.reasons:
            job.native.explain_in_plan(prefix + choice.name, reason)
        if choice.is_table:
            _create_table(job, choice, prefix, loss_scale, spill)
            continue
        for module in choice.modules:
            if isinstance(module, Sized):
                module.sparse = False
    for weight, earlier, training in handovers:
        _hand_over(job, weight, earlier, training)
    convert_sync_batch_norms(model)
    job.broadcast_tensors(0, model)
    for one in optimizers:
        job.broadcast_state(0, one)
    known = job.dense_parameters
    dense = {
        name: tensor
        for name, tensor in dense_tensors(model)
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor not in known
    }
    job.reducer.add(dense, loss_scale)
    job.dense_parameters.update(dense.values())
    values = sum(parameter.numel() for parameter in dense.values())
    job.native.add_to_plan(f"{prefix}parameters", f"{values} values in {len(dense)} tensors")
    job.models.add(model)
    _native.keep_only_used_memory()
    job.native.barrier("rf.distribute")
    return model, optimizer


def _check_arguments(job: JobState, model: nn.Module, reduce: str) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise InvalidError("rf.distribute takes the place of DDP; give it the plain model")
    if reduce not in ("mean", "sum"):
        raise InvalidError(f'reduce is {reduce!r}, but must be "mean" or "sum"')
    if reduce == "sum" and job.reducer.weight != 1 and job.collectives.size > 1:
        raise InvalidError('job.weight shapes a mean, and cannot go with reduce="sum"; drop it')


def _check_cap(max_memory: object, spill_dir: object) -> None:
    if max_memory is None and spill_dir is None:
        return
    if max_memory is None or not spill_dir or not isinstance(spill_dir, str | os.PathLike):
        raise InvalidError("max_memory and spill_dir go together; give a size and a folder")
    if not isinstance(max_memory, int) or not 0 < max_memory < 2**63:
        raise InvalidError(f"max_memory is {max_memory!r}, but must be bytes, such as 8 * 2**30")


def _find_handovers(
    job: JobState, model: nn.Module, optimizers: list[Optimizer]
) -> list[tuple[TableParameter, OptimizerHook, Training]]:
    """The tables that a new optimizer has, each with the one that has trained it so far."""
    new = [one for one in optimizers if one not in job.optimizer_hooks]
    handovers = []
    for weight in (p for p in model.parameters() if isinstance(p, TableParameter)):
        table = weight.table
        for earlier in (hook for hook in job.optimizer_hooks.values() if table in hook.tables):
            declared, _ = earlier.tables[table]
            if not (training := find_training(table.name, weight, table.height, new, declared)):
                continue
            if training.rule[0] != declared:
                raise InvalidError(
                    f"{table.name} keeps the state of {declared}, and {training.rule[0]} cannot "
                    "take it over; rf.save it, and rf.load it into a new model with "
                    "weights_only=True"
                )
            handovers.append((weight, earlier, training))
    return handovers


def _hand_over(
    job: JobState, weight: TableParameter, earlier: OptimizerHook, training: Training
) -> None:
    training.optimizer.state.pop(weight, None)
    job.optimizer_hooks[training.optimizer].add_table(
        weight.table, earlier.tables.pop(weight.table)
    )
    earlier.discard_held()
    weight.table.set_state(training.row_state)


def _compare_ranks(job: JobState, model: nn.Module, choices: list[Choice], reduce: str) -> None:
    rules = {c.name: c.training and c.training.rule[0] for c in choices if c.is_table}
    roles = {name: f", a table with {rule or 'no optimizer'}" for name, rule in rules.items()}
    tensors = [*model.named_parameters(), *model.named_buffers()]
    own = [f"reduce={reduce!r}"]
    own += [f"{name} {list(t.shape)} of {t.dtype}{roles.get(name, '')}" for name, t in tensors]
    texts = job.collectives.allgather_bytes(json.dumps(own).encode(), "rf.distribute")
    first, *others = ([*json.loads(text), "nothing more"] for text in texts)
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip(first, other, strict=False):
            if ours != theirs:
                raise InvalidError(
                    f"rank 0 has {ours}, where rank {rank} has {theirs}; build the same model on "
                    "all ranks"
                )


def _initial_rows(choice: Choice) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The ids and values of the rows that the table's initialiser would not give, in chunks."""
    if choice.height is not None and not choice.weight.is_meta:
        yield from upload.row_chunks(choice.weight)
        return
    for row, value in choice.initializer().constant_rows.items():
        values = torch.full((1, choice.width), value, dtype=torch.float32, device="cpu")
        yield torch.tensor([row], device="cpu"), values


def _origin(choice: Choice) -> str:
    return (choice.unsized and choice.unsized.name) or choice.name


def _create_table(
    job: JobState, choice: Choice, prefix: str, loss_scale: int, spill: tuple[int, str, str] | None
) -> None:
    weight = choice.weight
    unsized = choice.unsized
    training = choice.training
    initializer = choice.initializer()
    assert initializer.distribution
    origin = _origin(choice)
    name = prefix + choice.name
    native = job.native.table(
        prefix + origin,
        origin=origin,
        width=choice.width,
        height=choice.height,
        initializer=initializer.distribution,
        seed=unsized.seed if unsized else 0,
        min_count=unsized.min_count if unsized else 1,
        max_age=unsized.max_age if unsized else None,
        optimizer=_native.Optimizer(*training.rule) if training else None,
        spill=spill,
    )
    if job.collectives.rank == 0:
        rows, steps = native.when_declared
        if rows or steps:
            found = f"carries on with the servers' {rows} rows, after {steps} steps"
            job.native.explain_in_plan(name, found)
        if not steps and rows != choice.height:
            upload.upload_rows(native, _initial_rows(choice), rows)
        if not steps and training and training.row_state:
            training.row_state.upload(native)
    gradient = weight.grad
    table = Table(
        job.reducer,
        native,
        weight,
        name=name,
        height=choice.height,
        is_frozen=training is None,
        loss_scale=loss_scale,
    )
    if unsized:
        table.untrained = Untrained(_native.table_key(origin, unsized.seed), unsized.std)
    install_proxies(table, weight)
    install_anchor(table)
    for owner in [*choice.modules, *choice.others]:
        install_forward(owner, table)
    if training:
        training.optimizer.state.pop(weight, None)
        training.row_state = None
        job.optimizer_hooks[training.optimizer].add_table(table, training.rule)
        job.reducer.tables.append(table.gradient)
        if gradient is not None and not gradient.is_meta:
            table.take_over_gradient(gradient)
