"""Seeded runs of an embedding whose rows wait for up to 1,000 steps between their gradients.

As a script, it takes some seeds' steps as the ranks of a job, from and to a checkpoint.
"""

import random
import sys
from pathlib import Path

import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import rowferry.torch as rf

ROWS = 14
STEPS = 1100


def draw_optimizer(draw, seed, parameters):
    choice = draw.choice
    adam = {
        "lr": choice([1e-3, 3e-3]),
        "betas": (choice([0.0, 0.5, 0.9, 0.9, 0.98]), choice([0.98, 0.999, 0.999])),
        "eps": choice([1e-8, 1e-8, 1e-5, 1e-3]),
        "maximize": draw.random() < 0.2,
    }
    momentum = {"momentum": choice([0.5, 0.9, 0.99]), "weight_decay": choice([0, 0.02])}
    kind, options = [
        (optim.Adam, adam),
        (optim.AdamW, {**adam, "weight_decay": choice([0.01, 0.3])}),
        (optim.SGD, {"lr": 2e-3, **momentum, "dampening": choice([0, 0.4])}),
        (optim.SGD, {"lr": 2e-3, **momentum, "nesterov": True}),
        (optim.SGD, {"lr": 0.02, "weight_decay": 0.05}),
        (optim.AdamW, {**adam, "weight_decay": 0.1}),
        (optim.Adam, {**adam, "weight_decay": 1e-3, "eps": 1e-2}),
        (optim.Adagrad, {"lr": 0.01, "weight_decay": 0.01, "initial_accumulator_value": 0.1}),
    ][seed % 8]
    return kind(parameters, **options)


def draw_schedule(draw, optimizer):
    group = optimizer.param_groups[0]
    cycles_momentum = bool("betas" in group or group.get("momentum"))
    return draw.choice(
        [
            lambda: lr_scheduler.StepLR(optimizer, 170, 0.5),
            lambda: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 130),
            lambda: lr_scheduler.LambdaLR(
                optimizer, lambda step: min(step / 50, 1) * (step % 7 > 0)
            ),
            lambda: lr_scheduler.OneCycleLR(
                optimizer, group["lr"], STEPS + 1, cycle_momentum=cycles_momentum
            ),
            lambda: lr_scheduler.ConstantLR(optimizer, 1),
        ]
    )()


class Run:
    def __init__(self, seed):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        width = draw.choice([1, 3, 16, 21])
        self.model = nn.Embedding.from_pretrained(torch.randn(ROWS, width) * 0.2, freeze=False)
        self.optimizer = draw_optimizer(draw, seed, self.model.parameters())
        self.schedule = draw_schedule(draw, self.optimizer)
        # Some gradients are as small as eps, where its place in the formula matters.
        scales = 10 ** torch.randint(-9, 1, (ROWS, width)).float()
        scales[:, 0] = 1
        self.gradients = torch.randn(STEPS, ROWS, width) * scales
        self.ids = [[] for _ in range(STEPS)]
        # The last row never has a gradient, and the first waits for the longest.
        for row in range(ROWS - 1):
            step = 0 if row < 2 else draw.randrange(60)
            while step < STEPS:
                self.ids[step].append(row)
                step += 1001 if row == 0 else int(1000 ** draw.random())

    def train(self, steps, rank=0, size=1):
        for step in steps:
            ids = torch.tensor(self.ids[step][rank::size], dtype=torch.int64)
            self.optimizer.zero_grad()
            self.model(ids).backward(self.gradients[step, ids])
            self.optimizer.step()
            self.schedule.step()
        return self.model.weight.detach().clone()


if __name__ == "__main__":
    job = rf.init()
    folder, (first, last, *seeds) = Path(sys.argv[1]), map(int, sys.argv[2:])
    for seed in seeds:
        run = Run(seed)
        rf.distribute(run.model, run.optimizer, tables="all", reduce="sum")
        if first:
            run.schedule.load_state_dict(rf.load(folder / str(seed), run.model, run.optimizer))
        weights = run.train(range(first, last), job.rank, job.size)
        rf.save(folder / str(seed), run.model, run.optimizer, extra=run.schedule.state_dict())
        if job.rank == 0:
            torch.save(weights, folder / f"{seed}.pt")
