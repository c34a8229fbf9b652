"""Each rule for rows, with schedulers, closures and the state of plain PyTorch."""

from functools import partial

import torch
from torch import nn, optim

import rowferry.torch as rf

from . import harness
from .harness import (
    CASES,
    STEPS,
    Model,
    SingleProcess,
    adagrad,
    advance,
    case,
    loss_of,
    one_optimizer,
    train,
    two_optimizers,
)


def by_rule(make, world):
    model, optimizer = one_optimizer(world, make)
    return train(world, model, [optimizer])


for name, make in {
    "sgd": partial(optim.SGD, lr=0.1),
    "sgd_maximizing": partial(optim.SGD, lr=0.01, maximize=True),
    "adagrad": adagrad,
    "rowwise_adagrad": partial(rf.RowwiseAdagrad, lr=0.05, lr_decay=0.1, eps=1e-4),
    "adagrad_with_l2": partial(rf.Adagrad, lr=0.05, eps=1e-4, l2=0.05),
    "rowwise_adagrad_with_l2": partial(rf.RowwiseAdagrad, lr=0.05, eps=1e-4, l2=0.05),
    "ftrl": partial(rf.FTRL, lr=0.5, l1=0.001, l2=0.01, beta=0.1),
}.items():
    CASES[name] = partial(by_rule, make)


@case
def sparse_adam(world):
    return train(world, *two_optimizers(world))


@case
def scheduler(world):
    model, optimizer = one_optimizer(world)
    schedule = optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)
    for step in range(STEPS):
        train(world, model, [optimizer], steps=[step])
        schedule.step()
    return world.state(model)


@case
def two_optimizers_in_turn(world):
    model = Model()
    first = adagrad([model.items.weight, *model.mlp[0].parameters()])
    second = optim.SGD([model.tags.weight, *model.mlp[2].parameters()], lr=0.05)
    world.distribute(model, [first, second])
    for step in range(2 * STEPS):
        # The other optimizer's gradients are not zeroed, and so add up over two steps.
        train(world, model, [(first, second)[step % 2]], steps=[step])
    return world.state(model)


@case
def a_line_search(world):
    torch.manual_seed(0)
    model = nn.Linear(3, 1).double().to(harness.DEVICE)
    make = partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    model, optimizer = one_optimizer(world, make, model)

    def loss(model, ids, targets, rank, step):
        return (model(ids.double() / 9)[:, 0] - targets).cosh().mean()

    def closure():
        optimizer.zero_grad()
        (value := loss_of(world, model, 0, loss)).backward()
        return value.detach()

    return {"loss": optimizer.step(closure), **world.state(model)}


def from_plain_state(make, is_loaded_first, world):
    old = Model()
    old_optimizer = make(old.tables())
    train(SingleProcess(1), old, [old_optimizer], steps=range(50, 54))
    model = Model()
    optimizer = make(model.tables())
    if is_loaded_first:
        optimizer.load_state_dict(old_optimizer.state_dict())
    world.distribute(model, optimizer)
    if not is_loaded_first:
        train(world, model, [optimizer], steps=[60])
        optimizer.load_state_dict(old_optimizer.state_dict())
    return train(world, model, [optimizer], steps=range(4))


for name, make, is_loaded_first in [
    ("adagrad", adagrad, False),
    ("sparse_adam", partial(optim.SparseAdam, lr=0.02, eps=1e-4), True),
    ("rowwise_adagrad", partial(rf.RowwiseAdagrad, lr=0.05, lr_decay=0.1, eps=1e-4), True),
    ("ftrl", partial(rf.FTRL, lr=0.5), False),
]:
    CASES[f"state_of_plain_{name}"] = partial(from_plain_state, make, is_loaded_first)


@case
def ftrl_with_a_warm_up_from_0(world):
    model = Model()
    optimizer = rf.FTRL(model.parameters(), lr=0.5)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step % 4 / 3)
    world.distribute(model, optimizer)
    for step in range(STEPS):
        before = {key: value.clone() for key, value in world.state(model).items()}
        loss_of(world, model, step).backward()
        world.clip(model, 0.5)
        advance([optimizer])
        if step % 4 == 0:
            torch.testing.assert_close(dict(world.state(model)), before, atol=0, rtol=0)
        schedule.step()
    return world.state(model)
