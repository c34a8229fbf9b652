"""Models as people write them: dense embeddings, one optimizer, penalties and `state_dict`."""

import copy
from functools import partial

import torch
from torch import nn, optim

from . import harness
from .harness import CASES, STEPS, advance, batch, case, loss_of, plain_loss, train


def stock(world, make, tie=False, **options):
    model = harness.Model()
    for table in (model.items, model.tags, model.rare):
        table.sparse = False
    if tie:
        model.out = nn.Linear(4, 30, bias=False)
        model.out.weight = model.items.weight
    optimizer = make(model.parameters())
    world.distribute(model, optimizer, tables="all", **options)
    return model, optimizer


ADAMW = partial(optim.AdamW, lr=0.02, eps=1e-4, weight_decay=0.3)
MOMENTUM = partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.05)


def by_rule(make, world):
    model, optimizer = stock(world, make)
    return train(world, model, [optimizer])


CASES["adamw"] = partial(by_rule, ADAMW)
CASES["momentum"] = partial(by_rule, MOMENTUM)
CASES["adam_with_coupled_decay"] = partial(by_rule, partial(optim.Adam, eps=1e-4, weight_decay=0.1))


def penalised(model, ids, targets, rank, step):
    penalty = model.tags.weight.square().mean() * rank + model.rare.weight.abs().sum() * 0.01
    return plain_loss(model, ids, targets, rank, step) + penalty + model.items.weight.norm() * 0.1


@case
def penalties_and_torchs_clipping(world):
    model, optimizer = stock(world, MOMENTUM)
    norms = []
    for step in range(STEPS):
        loss_of(world, model, step, penalised).backward()
        if step % 3 == 0:
            nn.utils.clip_grad_value_(model.parameters(), 0.02)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        advance([optimizer])
    return {**world.state(model), "norms": torch.stack(norms)}


@case
def a_tied_output_layer_on_a_table(world):
    def loss(model, ids, targets, rank, step):
        scores = model.out(model.tags(ids) + model.items(ids[:, 0] % 30))
        return nn.functional.cross_entropy(scores, ids[:, 1] % 30)

    model, optimizer = stock(world, ADAMW, tie=True)
    return train(world, model, [optimizer], loss)


@case
def going_back_to_the_best_state(world):
    model, optimizer = stock(world, ADAMW)
    train(world, model, [optimizer], steps=range(3))
    best = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    train(world, model, [optimizer], steps=range(3, 6))
    model.load_state_dict(best[0])
    optimizer.load_state_dict(best[1])
    model.rare.weight.data.mul_(0.5)
    return train(world, model, [optimizer], steps=range(6, STEPS))


@case
def summed_losses(world):
    """It comes last, since a job that sums can have no weights."""
    model, optimizer = stock(world, partial(optim.SGD, lr=0.01, momentum=0.5), reduce="sum")
    for step in range(STEPS):
        for rank in world.ranks:
            ids, targets = batch(step, rank, world.size)
            # The batches are uneven, and each step has two.
            loss = (model(ids) - targets)[rank:].square().sum() + model.rare.weight.abs().sum()
            loss.backward()
        if step % 2:
            advance([optimizer])
    return world.state(model)
