"""Ranks whose batches differ in size, or which take different numbers of steps."""

from functools import partial

import torch
from torch import nn, optim

from . import harness
from .harness import (
    BATCH,
    STEPS,
    Model,
    SingleProcess,
    adagrad,
    advance,
    batch,
    case,
    one_optimizer,
    plain_loss,
    two_optimizers,
)


@case
def uneven_batches(world):
    model, optimizer = one_optimizer(world)
    for step in range(STEPS):
        ids, targets = batch(step, 0, 1)
        cuts = [0, step, *[step + 1] * (world.size - 2), BATCH]
        own = slice(cuts[world.ranks[0]], cuts[world.ranks[-1] + 1])
        world.weight(len(ids[own]))
        plain_loss(model, ids[own], targets[own], 0, step).backward()
        advance([optimizer])
    world.weight(1)
    return world.state(model)


@case
def uneven_step_counts(world):
    model, optimizers = two_optimizers(world)
    schedule = optim.lr_scheduler.StepLR(optimizers[0], 4, gamma=0.5)
    for last_steps in [(4, 10, 7), (3, 0, 1)]:
        with world.join(schedule):
            for step in range(max(last_steps[rank] for rank in world.ranks)):
                ranks = [rank for rank in world.ranks if step < last_steps[rank]]
                parts = [plain_loss(model, *batch(step, r, world.size), r, step) for r in ranks]
                (sum(parts) / len(parts)).backward()
                if step % 2:
                    world.clip(model, 0.5)
                advance(optimizers)
                schedule.step()
    return world.state(model)


@case
def an_optimizer_that_distribute_never_saw(world):
    model = Model()
    first = adagrad(model.tables())
    world.distribute(model, first)
    late = optim.Adam(model.dense(), 0.02)
    for last_steps in [(2, 5, 3), (4, 1, 2)]:
        with world.join():
            for step in range(max(last_steps[rank] for rank in world.ranks)):
                ranks = [rank for rank in world.ranks if step < last_steps[rank]]
                parts = [plain_loss(model, *batch(step, r, world.size), r, step) for r in ranks]
                with world.no_sync():
                    (sum(parts) / len(parts)).backward()
                advance([late, first])
    return world.state(model)


def uneven_parts(world, step):
    """The rows of a batch that each of this world's ranks has. Rank 0 has none in step 0."""
    cuts = [0, step, *[step + 1] * (world.size - 2), BATCH]
    return [slice(cuts[rank], cuts[rank + 1]) for rank in world.ranks]


@case
def negatives_from_all_ranks(world):
    model, optimizer = one_optimizer(world, partial(optim.SGD, lr=0.1))
    for step in range(STEPS):
        ids, _ = batch(step, 0, 1)
        parts = uneven_parts(world, step)
        own = torch.cat([torch.arange(BATCH, device=harness.DEVICE)[part] for part in parts])
        items = world.gathered([model.side(model.items(ids[part, 0] % 30)) for part in parts])
        scores = model.rare(ids[own, 1] % 9) @ items.T
        with world.weight(len(own)):
            nn.functional.cross_entropy(scores, own).backward()
        advance([optimizer])
    return world.state(model)


class NormAndTanh(nn.SyncBatchNorm):
    def forward(self, input):
        return super().forward(input).tanh()


@case
def sync_batch_norm(world):
    model = Model()
    is_plain = isinstance(world, SingleProcess)
    model.mlp[1] = nn.Sequential(nn.BatchNorm1d(8), nn.Tanh()) if is_plain else NormAndTanh(8)
    model.norm = (nn.BatchNorm2d if is_plain else nn.SyncBatchNorm)(2, momentum=None, affine=False)
    model, optimizer = one_optimizer(world, partial(optim.SGD, lr=0.05), model.to(harness.DEVICE))
    with world.join():
        for step in range(STEPS):
            parts = dict(zip(world.ranks, uneven_parts(world, step), strict=True))
            parts = [part for rank, part in parts.items() if rank > 0 or step < 7]
            if not parts:
                break
            ids, targets = (whole[parts[0].start : parts[-1].stop] for whole in batch(step, 0, 1))
            more = model.norm(model.rare(ids[:, 1] % 9).view(-1, 2, 2, 1) + 5).flatten(1)
            with world.weight(len(ids)):
                (model(ids, more) - targets).square().mean().backward()
            advance([optimizer])
    state = {key.replace("mlp.1.0.", "mlp.1."): v for key, v in world.state(model).items()}
    return {**state, "scores": model.eval()(batch(99, 0, 1)[0]).detach()}
