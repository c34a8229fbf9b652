"""Seeded random training loops that mix `join`, `weight`, `no_sync`, clipping, scaling and zeroing.

A loop is a list of *spans*: micro-batches that are averaged together, and then some actions. Plain
PyTorch gives each rank's loss its share of the span's weight, and knows nothing else of ranks.
"""

import contextlib
import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn, optim

from . import harness

EPOCHS = 12


@dataclass
class Span:
    batches: list[int]
    weights: list[float]
    ends_in_sync: bool
    keeps_weight: bool
    actions: list[str]


class Model(nn.Module):
    """`rows` and `dense` start alike and get the same gradients."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rows = nn.Embedding(8, 2, sparse=True)
        self.dense = nn.Embedding(8, 2)
        self.rare = nn.Embedding(8, 2, sparse=True)
        self.side = nn.Linear(2, 2)
        self.head = nn.Linear(2, 1)
        self.dense.load_state_dict(self.rows.state_dict())

    def forward(self, batch, rank, weight, is_empty=False):
        generator = torch.Generator().manual_seed(10 * batch + rank)
        ids = torch.randint(8, (0 if is_empty else 3,), generator=generator)
        ids = ids.to(self.head.weight.device)
        x = self.rows(ids) + self.dense(ids)
        if weight and (batch + rank) % 4 == 0:
            x = x + self.side(self.rare(ids))
        return (self.head(x.tanh())[:, 0] - ids % 3).square().sum() / 3


def draw_span(draw, size, is_last_of_join):
    batches = [draw.randrange(10_000) for _ in range(draw.randint(1, 3))]
    weights = draw.choice([[1] * size, [0] * size, *[draw.choices([0, 1, 2, 5], k=size)] * 5])
    actions = draw.choices(["clip", "halve", "step", "none", "zero"], k=draw.randint(0, 3))
    actions = draw.choice([actions, actions, ["step", "none"], ["clip", "step", "zero"], []])
    # Only the end of a join, or an action other than scaling, closes a span that does not sync.
    is_closed = set(actions) - {"halve"} or (is_last_of_join and not actions)
    return Span(
        batches, weights, not is_closed or draw.random() < 0.5, draw.random() < 0.5, actions
    )


def draw_epoch(draw, size):
    """Spans, and for each rank the span and the batch before which it runs dry, if it does."""
    count = draw.randint(1, 5)
    is_joined = draw.random() < 0.7
    spans = [draw_span(draw, size, is_joined and at == count - 1) for at in range(count)]
    places = []
    end = (count, 0)
    for at, span in enumerate(spans):
        # Until they are averaged, a rank's gradients are its own, and others cannot act on them.
        is_averaged_first = span.ends_in_sync or span.actions[:1] in ([], ["clip"], ["step"])
        places += [(at, n) for n in range(len(span.batches) if is_averaged_first else 1)]
    ends = [draw.choice([*places, end]) if is_joined else end for _ in range(size)]
    ends[draw.randrange(size)] = end
    return spans, ends, is_joined


def backward_alone(model, span, at, ends):
    ranks = [rank for rank, end in enumerate(ends) if (at, 0) < end]
    total = sum(span.weights[rank] for rank in ranks) or 1
    for number, batch in enumerate(span.batches):
        for rank in (rank for rank in ranks if (at, number) < ends[rank]):
            weight = span.weights[rank]
            (model(batch, rank, weight, is_empty=not weight) * weight / total).backward()


def backward_as_rank(world, model, span, at, end):
    (rank,) = world.ranks
    for number, batch in enumerate(span.batches):
        if (at, number) >= end:
            return
        is_synced = span.ends_in_sync and number == len(span.batches) - 1
        weight = span.weights[rank]
        with contextlib.ExitStack() as stack:
            scope = world.weight(weight)
            if not span.keeps_weight:
                stack.enter_context(scope)
            if not is_synced:
                stack.enter_context(world.no_sync())
            (model(batch, rank, weight) * (1 if weight else torch.nan)).backward()


def act(world, model, optimizers, action):
    if action == "clip" and any(p.grad is not None for p in model.parameters()):
        world.clip(model, 0.8)
    for gradient in (p.grad for p in model.parameters() if p.grad is not None):
        if action == "halve":
            gradient.mul_(0.5)
    for optimizer in optimizers:
        if action == "step":
            optimizer.step()
        elif action in ("none", "zero"):
            optimizer.zero_grad(set_to_none=action == "none")


def run(seed, world):
    draw = random.Random(seed)
    model = Model().to(harness.DEVICE)
    states = {}
    others = [p for p in model.parameters() if p is not model.rare.weight]
    # SparseAdam shows which rows a gradient has, and whether there is one at all.
    optimizers = [optim.SGD(others, 0.03), optim.SparseAdam([model.rare.weight], 0.02, eps=1e-2)]
    world.distribute(model, optimizers)
    for epoch in range(EPOCHS):
        spans, ends, is_joined = draw_epoch(draw, world.size)
        end = max(ends[rank] for rank in world.ranks)
        with world.join() if is_joined else contextlib.nullcontext():
            for at, span in enumerate(spans[: end[0] + 1]):
                if len(world.ranks) > 1:
                    backward_alone(model, span, at, ends)
                else:
                    backward_as_rank(world, model, span, at, end)
                for action in span.actions if at < end[0] else []:
                    act(world, model, optimizers, action)
        state = world.state(model)
        torch.testing.assert_close(state["rows.weight"].cpu(), state["dense.weight"].cpu())
        states |= {f"{key} after epoch {epoch}": value.clone() for key, value in state.items()}
    world.weight(1)
    return states


for seed in range(4):
    harness.CASES[f"random_loops_{seed}"] = partial(run, seed)
