"""`job.join()`, which lets ranks take different numbers of steps.

As in torch's `Join`, a rank that is done *shadows* the collective calls of the active ranks. At the
end, all copy the state of a rank that took the last step.
"""

import math
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from ..._errors import InvalidError
from .job_state import JobState, Stateful


def enter(job: JobState, stateful: Sequence[Stateful]) -> None:
    if job.ranks.is_in_join:
        raise InvalidError("job.join() is already running; do not nest it")
    job.reducer.check_is_mean("job.join")
    for owner in stateful:
        if isinstance(owner, Optimizer):
            job.note_if_late(owner)
    job.ranks.is_in_join = True


def leave(job: JobState, stateful: Sequence[Stateful]) -> None:
    reducer = job.reducer
    ranks = job.ranks
    _shadow(job)
    # Gradients from `no_sync` may wait on some ranks only, and nobody else would average them.
    if not reducer.has_local_values():
        reducer.local_weight = 0.0
    ranks.is_in_join = True
    try:
        reducer.reduce_pending()
    finally:
        ranks.is_in_join = False
        reducer.local_weight = None
    _shadow(job)
    root = ranks.first
    ranks.first = 0
    if ranks.is_uneven:
        ranks.is_uneven = False
        _broadcast_everything(job, root, stateful)


def _shadow(job: JobState) -> None:
    hooks = list(job.optimizer_hooks.values())
    while call := job.ranks.exchange_calls(()):
        match call:
            case ["gradients", name]:
                job.reducer.shadow(name)
            case ["sum" | "max" as op, name, shape, dtype]:
                zeros = torch.zeros(shape, dtype=getattr(torch, dtype), device="cpu")
                job.ranks.allreduce(zeros if op == "sum" else zeros - math.inf, op, name)
            case ["rows", number, updates, hold]:
                hooks[number].send(updates, hold)
            case ["commit", number, scale]:
                hooks[number].commit(scale)
            case ["should_stop"]:
                job.should_stop()
            case ["step"]:
                # The others had nothing local, so they have thrown these batches away.
                job.reducer.drop_local_gradients()
                job.buffers.broadcast()


def _broadcast_everything(job: JobState, root: int, stateful: Sequence[Stateful]) -> None:
    for name, tensor in job.models.dense_tensors():
        job.collectives.broadcast(tensor, root, name)
    _broadcast_gradients(job, root)
    for hook in job.optimizer_hooks.values():
        hook.discard_held()
    others = [owner for owner in stateful if owner not in list(job.optimizer_hooks)]
    for owner in [*job.optimizer_hooks, *others]:
        job.broadcast_state(root, owner)
    _broadcast_late_optimizers(job, root, others)
    checksum = job.checksum
    own = [checksum.steps, checksum.crc]
    checksum.steps, checksum.crc = job.collectives.broadcast_object(root, own, "steps")


def _broadcast_gradients(job: JobState, root: int) -> None:
    """A window of accumulation may still be open, or the root may have zeroed it."""
    reducer = job.reducer
    present = [parameter.grad is not None for parameter in reducer.parameters]
    factors = [table.mean_factor() for table in reducer.tables]
    present, factors = job.collectives.broadcast_object(root, (present, factors), "gradients")
    for parameter, is_present in zip(reducer.parameters, present, strict=True):
        if not is_present:
            parameter.grad = None
            continue
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter)
        job.collectives.broadcast(parameter.grad, root, "gradients")
    reducer.drop_local_gradients()
    for table, factor in zip(reducer.tables, factors, strict=True):
        table.set_mean_factor(factor)


def _broadcast_late_optimizers(job: JobState, root: int, given: Sequence[Stateful]) -> None:
    """Those that `distribute` never saw are known only from the steps that they took."""
    collectives = job.collectives
    own = {key: one for one, key in job.late_optimizers.items() if one not in given}
    wanted = {key: (type(one).__name__, bool(one.state)) for key, one in own.items()}
    for key, (kind, has_state) in collectives.broadcast_object(root, wanted, "optimizers").items():
        optimizer: Optimizer | None = own.get(key)
        if optimizer is None and has_state:
            raise InvalidError(
                f"rank {collectives.rank} took no step with the {kind} that rank {root} "
                "used, and so cannot take its state; pass that optimizer to job.join()"
            )
        state_dict = collectives.broadcast_object(root, optimizer and optimizer.state_dict(), kind)
        if optimizer is not None and collectives.rank != root:
            optimizer.load_state_dict(state_dict)
