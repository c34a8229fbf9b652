"""What the cases share: the two worlds, a model, its batches and the training loop."""

import contextlib

import torch
from torch import nn, optim

import rowferry.torch as rf

STEPS = 10
BATCH = 12
DEVICE = torch.device("cpu")


class SingleProcess:
    """Plain PyTorch on the batches that `size` ranks would have, joined."""

    def __init__(self, size):
        self.size = size
        self.ranks = range(size)

    def distribute(self, model, optimizer, **options):
        pass

    def clip(self, model, most):
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        norm = torch.cat([gradient.to_dense().flatten() for gradient in gradients]).norm()
        for gradient in gradients:
            gradient.mul_(min(1.0, most / (float(norm) + 1e-6)))
        return norm

    def state(self, model):
        return model.state_dict()

    def gathered(self, parts):
        return torch.cat(parts)

    def do_nothing(self, *_):
        return contextlib.nullcontext()

    no_sync = join = weight = prefetch = do_nothing

    def save_and_reload(self, model, optimizer):
        pass


class Distributed:
    """This process as one rank of a job."""

    def __init__(self, folder):
        job = rf.init()
        self.folder = folder
        self.size = job.size
        self.ranks = [job.rank]
        self.no_sync = job.no_sync
        self.join = job.join
        self.weight = job.weight
        self.prefetch = job.prefetch
        self.clip = rf.clip_grad_norm_
        self.state = rf.full_state_dict

    def gathered(self, parts):
        return rf.init().allgather(*parts)

    def distribute(self, model, optimizer, **options):
        if self.ranks != [0]:
            with torch.no_grad():
                for tensor in [*model.parameters(), *model.buffers()]:
                    tensor.add_(1)
        assert rf.distribute(model, optimizer, **options) == (model, optimizer)

    def save_and_reload(self, model, optimizer):
        """The first job saves. A later one loads that in place of what it has, which is wrong."""
        if self.folder.joinpath("saved").exists():
            train(self, model, [optimizer], steps=[77])
            assert rf.load(self.folder / "saved", model, optimizer) == {"at": 5}
        else:
            rf.save(self.folder / "saved", model, optimizer, extra={"at": 5})


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.items = nn.Embedding(30, 4, sparse=True, padding_idx=3)
        self.tags = nn.EmbeddingBag(2000, 4, mode="mean", sparse=True)
        self.rare = nn.Embedding(9, 4, sparse=True)
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.side = nn.Linear(4, 4)
        self.never = nn.Linear(2, 2)
        self.register_buffer("shift", torch.full([4], 0.25))
        self.to(DEVICE)

    def forward(self, ids, more=0):
        return self.mlp(self.items(ids[:, 0] % 30) + self.tags(ids * 41) + self.shift + more)[:, 0]

    def tables(self):
        return [self.items.weight, self.tags.weight, self.rare.weight]

    def dense(self):
        return [*self.mlp.parameters(), *self.side.parameters(), *self.never.parameters()]


def batch(step, rank, size):
    random = torch.Generator().manual_seed(step)
    ids = torch.randint(40, (BATCH, 3), generator=random)
    targets = torch.randn(BATCH, generator=random)
    return ids[rank::size].to(DEVICE), targets[rank::size].to(DEVICE)


def plain_loss(model, ids, targets, rank, step):
    return (model(ids) - targets).square().mean()


def loss_of(world, model, step, loss=plain_loss):
    parts = [loss(model, *batch(step, rank, world.size), rank, step) for rank in world.ranks]
    return sum(parts) / len(parts)


def advance(optimizers, **options):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad(**options)


def train(world, model, optimizers, loss=plain_loss, steps=range(STEPS), **options):
    for step in steps:
        loss_of(world, model, step, loss).backward()
        advance(optimizers, **options)
    return world.state(model)


def adagrad(parameters):
    return optim.Adagrad(parameters, lr=0.1, lr_decay=0.05, initial_accumulator_value=0.01)


def one_optimizer(world, make=adagrad, model=None):
    model = model or Model()
    optimizer = make(model.parameters())
    world.distribute(model, optimizer)
    return model, optimizer


def two_optimizers(world):
    model = Model()
    optimizers = [optim.SparseAdam(model.tables(), 0.02, eps=1e-4), optim.Adam(model.dense(), 0.02)]
    world.distribute(model, optimizers)
    return model, optimizers


CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function
