"""Gradients that are accumulated, clipped, scaled, assigned, or missing on some ranks."""

import contextlib

import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from . import harness
from .harness import (
    STEPS,
    Model,
    advance,
    case,
    loss_of,
    one_optimizer,
    train,
    two_optimizers,
)


def sometimes_more(model, ids, targets, rank, step):
    more = model.side(model.rare(ids[:, 1] % 9)) if rank == 1 and step % 3 != 1 else 0
    return (model(ids, more) - targets).square().mean()


@case
def accumulation(world):
    model, optimizer = one_optimizer(world)
    for step in range(STEPS):
        for part in range(3):
            # Every mix of synced and unsynced parts, also with the last one unsynced.
            with world.no_sync() if step >> part & 1 else contextlib.nullcontext():
                (loss_of(world, model, 3 * step + part, sometimes_more) / 3).backward()
        advance([optimizer])
    return world.state(model)


@case
def clipping(world):
    model, optimizers = two_optimizers(world)
    norms = []
    for step in range(STEPS):
        loss_of(world, model, step).backward()
        norms.append(world.clip(model, 0.5 if step % 3 else 50))
        if step == 4:
            model.zero_grad()
        if step in (4, 5):
            loss_of(world, model, 50).backward()
        if step == 7:
            optimizers[0].param_groups[0]["lr"] = 0.05
        advance(optimizers)
    assert sum(norm > 0.5 for norm in norms) > 5
    return {**world.state(model), "norms": torch.stack(norms)}


@case
def scaler_with_an_overflow_in_one_ranks_rows(world):
    def loss(model, ids, targets, rank, step):
        rare = model.rare(ids[:, 1] % 9)
        if (rank, step) in [(1, 3), (0, 6)]:
            rare.register_hook(lambda gradient: gradient * torch.inf)
        return (model(ids, rare) - targets).square().mean()

    model, optimizer = one_optimizer(world)
    scaler = torch.amp.GradScaler(harness.DEVICE.type, growth_interval=2)
    for step in range(STEPS):
        scaler.scale(loss_of(world, model, step, loss)).backward()
        if harness.DEVICE.type == "cuda":
            # The scale then reaches the host late.
            torch.cuda._sleep(50_000_000)
        if step > 4:
            scaler.unscale_(optimizer)
            world.clip(model, 0.7)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 65536 * 2**3 / 2**2
    return world.state(model)


@case
def a_table_used_twice(world):
    def loss(model, ids, targets, rank, step):
        return (model(ids, model.items(ids[:, 1:] % 30).sum(1)) - targets).square().mean()

    return train(world, *two_optimizers(world), loss)


@case
def a_table_and_a_layer_used_by_one_rank_in_some_steps(world):
    model, optimizers = two_optimizers(world)
    for step in range(STEPS):
        loss_of(world, model, step, sometimes_more).backward()
        is_unused = [p.grad is None for p in (model.never.bias, model.side.bias, model.rare.weight)]
        assert is_unused == [True, step % 3 == 1, step % 3 == 1]
        advance(optimizers)
    return world.state(model)


@case
def gradients_that_are_zeroed_in_place(world):
    return train(world, *two_optimizers(world), sometimes_more, set_to_none=False)


@case
def two_models_in_one_backward(world):
    left, first = one_optimizer(world)
    right, second = one_optimizer(world)

    def loss(_, ids, targets, rank, step):
        other = right(ids.flip(1)) if rank == step % 3 else 0
        return (left(ids) + other - targets).square().mean()

    state = train(world, left, [first, second], loss)
    return state | {f"right.{key}": value for key, value in world.state(right).items()}


@case
def gradients_that_are_assigned_or_made_in_an_unsynced_closure(world):
    model = Model()
    world.distribute(model, None)
    for table in model.tables():
        table.requires_grad_(False)
    used = list(model.mlp.parameters())
    optimizer = optim.SGD(used, 0.1, momentum=0.5)
    for step in range(STEPS):
        gradients = torch.autograd.grad(loss_of(world, model, step), used)
        for parameter, gradient in zip(used, gradients, strict=True):
            parameter.grad = gradient
        advance([optimizer])
        with world.no_sync():
            optimizer.step(lambda step=step: loss_of(world, model, 50 + step).backward())
    return world.state(model)


@case
def gradients_from_before_distribute_and_hooks_around_the_step(world):
    model = Model()
    optimizer = optim.SGD(model.parameters(), 0.1)
    loss_of(world, model, 50).backward()
    world.distribute(model, optimizer)

    def clip(*_):
        world.clip(model, 0.5)

    optimizer.register_step_pre_hook(clip)
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    for step in range(STEPS):
        optimizer.step()
        loss_of(world, model, step).backward()
    return world.state(model)


@case
def ranks_that_skip_reentrantly_checkpointed_layers_in_turn(world):
    def loss(model, ids, targets, rank, step):
        x = model.rare(ids[:, 1] % 9)
        for layer in [model.side, nn.Tanh(), model.side][: (rank + step) % 4]:
            x = checkpoint(layer, x, use_reentrant=True)
        return (checkpoint(model, ids, x, use_reentrant=True) - targets).square().mean()

    model, optimizer = one_optimizer(world)
    return train(world, model, [optimizer], loss)


@case
def closures_and_reentrant_checkpointing(world):
    def loss(model, ids, targets, rank, step):
        inner = checkpoint(model.side, model.side(model.rare(ids[:, 1] % 9)), use_reentrant=True)
        return (model(ids, inner) - targets).square().mean()

    model, optimizer = one_optimizer(world)
    for step in range(STEPS):
        optimizer.zero_grad()
        optimizer.step(lambda step=step: loss_of(world, model, step, loss).backward())
    return world.state(model)
