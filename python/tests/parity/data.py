"""Evaluation, prefetching, data loaders and checkpoints around the training loop."""

from functools import partial

import torch
from torch.utils.data import DataLoader

import rowferry.torch as rf

from .harness import (
    CASES,
    STEPS,
    Distributed,
    advance,
    batch,
    case,
    loss_of,
    one_optimizer,
    plain_loss,
    train,
)


@case
def evaluation_on_rank_0_alone(world):
    model, optimizer = one_optimizer(world)
    for step in range(STEPS):
        train(world, model, [optimizer], steps=[step])
        if 0 in world.ranks:
            with torch.no_grad():
                score = model(batch(99, 0, 1)[0])
            assert torch.equal(model.eval()(batch(99, 0, 1)[0]), score)
            model.train()
    return {**world.state(model), **({"rank 0's score": score} if 0 in world.ranks else {})}


@case
def prefetching_early_late_and_wrongly(world):
    model, optimizer = one_optimizer(world)

    def prefetch(step):
        ids, _ = batch(step, world.ranks[0], world.size)
        world.prefetch({model.items: ids[:, 0] % 30, model.tags: [ids * 41, ids]})

    for step in range(STEPS):
        prefetch([step, step + 1, step + 2, 1000][step % 4])
        loss_of(world, model, step).backward()
        prefetch(step + 1)
        if step % 3 == 0:
            world.clip(model, 0.5)
        advance([optimizer])
    return world.state(model)


class Batches:
    def __init__(self, world):
        self.size = world.size
        self.ranks = world.ranks
        self.is_in_job = isinstance(world, Distributed)

    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        if self.is_in_job:
            job = rf.init()
            assert ([job.rank], job.size) == (self.ranks, self.size)
            try:
                job.barrier()
                raise AssertionError("a DataLoader worker took part in a collective")
            except ValueError as error:
                assert f"child of rank {job.rank}" in str(error)
        return [batch(step, rank, self.size) for rank in self.ranks]


def by_loader(method, world):
    model, optimizer = one_optimizer(world)
    workers = {"num_workers": 1, "multiprocessing_context": method}
    options = workers if isinstance(world, Distributed) else {}
    for parts in DataLoader(Batches(world), batch_size=None, **options):
        (sum(plain_loss(model, *part, 0, 0) for part in parts) / len(parts)).backward()
        advance([optimizer])
    return world.state(model)


CASES["forked_data_loader"] = partial(by_loader, "fork")
CASES["spawned_data_loader"] = partial(by_loader, "spawn")


@case
def saved_and_loaded_at_another_size(world):
    model, optimizer = one_optimizer(world)
    train(world, model, [optimizer], steps=range(5))
    world.save_and_reload(model, optimizer)
    return train(world, model, [optimizer], steps=range(5, STEPS))
