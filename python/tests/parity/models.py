"""Buffers, shared and frozen weights, other types, and layers that move."""

from functools import partial

import torch
from torch import nn, optim

from . import harness
from .harness import (
    STEPS,
    Distributed,
    Model,
    SingleProcess,
    adagrad,
    advance,
    case,
    loss_of,
    one_optimizer,
    train,
)


@case
def buffers_follow_rank_0(world):
    model = Model()
    model.norm = nn.BatchNorm1d(4).to(harness.DEVICE)
    model, optimizer = one_optimizer(world, model=model)

    def loss(model, ids, targets, rank, step):
        rows = model.rare(ids[:, 1] % 9)
        norm = model.norm
        if rank > 0 and isinstance(world, SingleProcess):
            more = nn.functional.batch_norm(rows, None, None, norm.weight, norm.bias, training=True)
        else:
            more = norm(rows)
            norm.num_batches_tracked = norm.num_batches_tracked + rank
        return (model(ids, more) - targets).square().mean()

    return train(world, model, [optimizer], loss)


@case
def shared_tied_and_frozen_weights(world):
    model = Model()
    model.again = nn.EmbeddingBag(30, 4, sparse=True)
    model.out = nn.Linear(4, 9)
    model.to(harness.DEVICE)
    model.again.weight = model.items.weight
    model.out.weight = model.rare.weight
    optimizer = adagrad([p for p in model.parameters() if p is not model.tags.weight])
    model.out.bias.requires_grad_(False)
    world.distribute(model, optimizer)

    def loss(model, ids, targets, rank, step):
        more = model.again(ids % 30) + model.out(model.rare(ids[:, 1] % 9))[:, :4] / 4
        return (model(ids, more) - targets).square().mean()

    train(world, model, [optimizer], loss, range(4))
    model.out.bias.requires_grad_(True)
    model.items.weight.requires_grad_(False)
    return train(world, model, [optimizer], loss, range(4, STEPS))


@case
def dense_weights_of_other_types_and_in_many_buckets(world):
    model = Model()
    model.side.double()
    model.wide = nn.ParameterList(torch.randn(700_000) for _ in range(3)).to(harness.DEVICE)
    model, optimizer = one_optimizer(world, model=model)

    def loss(model, ids, targets, rank, step):
        more = model.side(model.rare(ids[:, 1] % 9).double()).float()
        wide = model.wide[(rank + step) % 3][ids[:, 2] * 17_000]
        return (model(ids, more) + wide - targets).square().mean()

    return train(world, model, [optimizer], loss)


@case
def layers_that_move_after_distribute_and_ids_that_stay(world):
    is_late = isinstance(world, Distributed)
    model = Model().cpu() if is_late else Model()
    model, optimizer = one_optimizer(world, model=model)
    model.to(harness.DEVICE).side.double()
    for state in (optimizer.state[parameter] for parameter in model.side.parameters()):
        state["sum"] = state["sum"].double()
    assert model.items.weight.cpu() is not None
    assert next(model.parameters()).device == harness.DEVICE

    def loss(model, ids, targets, rank, step):
        ids = ids.cpu() if is_late else ids
        more = model.side(model.rare(ids[:, 1] % 9).double()).float()
        return (model(ids, more) - targets).square().mean()

    return train(world, model, [optimizer], loss)


@case
def weights_of_16_bits(world):
    model = Model()
    ones = torch.ones(41, device=harness.DEVICE)
    model.narrow = nn.ParameterList([ones.half(), ones.bfloat16()])
    model, optimizer = one_optimizer(world, partial(optim.SGD, lr=0.125), model)
    for step in range(STEPS):
        # These gradients and their mean are whole numbers, so nothing is rounded.
        slope = sum(2 * rank - step for rank in world.ranks) / len(world.ranks)
        (
            loss_of(world, model, step) + sum(p.float().sum() * slope for p in model.narrow)
        ).backward()
        advance([optimizer])
    return world.state(model)
