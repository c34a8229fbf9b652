"""Collections, look-ahead, and steps that stop being like the ones before them."""

import torch
from torch import nn

import rowferry.torch as rf

from . import harness
from .harness import (
    STEPS,
    Distributed,
    Model,
    adagrad,
    advance,
    batch,
    case,
    loss_of,
    one_optimizer,
    plain_loss,
)


class Collected(nn.Module):
    """In one process it calls its modules one by one, so that torch alone gives the answer."""

    def __init__(self, world, has_rare_options):
        super().__init__()
        torch.manual_seed(0)
        tables = {
            "user": nn.Embedding(40, 4, sparse=True, padding_idx=3),
            "tags": nn.EmbeddingBag(40, 3, mode="mean", sparse=True),
            "words": nn.EmbeddingBag(40, 8, mode="sum", sparse=True, include_last_offset=True),
        }
        if has_rare_options:
            tables["small"] = nn.Embedding(40, 2)
            tables["padded"] = nn.EmbeddingBag(40, 5, sparse=True, padding_idx=1)
        self.tables = rf.EmbeddingCollection(tables, features={"user": ["user", "friend"]})
        self.head = nn.Linear(26 if has_rare_options else 19, 1)
        self.is_collected = isinstance(world, Distributed)
        self.to(harness.DEVICE)

    def rows(self, features):
        if self.is_collected:
            return self.tables(features).to_dict()
        owners = {"user": "user", "friend": "user"} | {
            n: n for n, _ in self.tables.named_children()
        }
        calls = {key: own if isinstance(own, tuple) else (own,) for key, own in features.items()}
        return {key: self.tables[name](*calls[key]) for key, name in owners.items()}


def features_of(ids, friends=1):
    count = len(ids)
    offsets = (torch.arange(count + 1, device=ids.device) ** 2 * 3) // count
    return {
        "user": ids[:, 0],
        "friend": ids[:, 1] if friends == 1 else ids[:, :friends],
        "tags": ids,
        "words": (ids.flatten().int(), offsets, ids.flatten() / 40),
        "small": ids[:, 2],
        "padded": ids % 4,
    }


def train_collection(world, has_rare_options, friends):
    model, optimizer = one_optimizer(world, model=Collected(world, has_rare_options))
    loader = [[batch(step, rank, world.size) for rank in world.ranks] for step in range(STEPS)]
    if isinstance(world, Distributed):
        loader = rf.init().batches(
            loader, ids=lambda parts: {model.tables: features_of(parts[0][0], friends)}
        )
    for parts in loader:
        for ids, targets in parts:
            rows = model.rows(features_of(ids, friends))
            if friends > 1:
                rows["friend"] = rows["friend"].prod(1)
            scores = model.head(torch.cat(list(rows.values()), 1))[:, 0]
            ((scores - targets).square().mean() / len(parts)).backward()
        advance([optimizer])
    return world.state(model)


@case
def a_collection_with_look_ahead(world):
    return train_collection(world, False, 1)


@case
def a_collection_of_sequences_dense_and_padded_tables(world):
    return train_collection(world, True, 2)


@case
def an_id_with_hundreds_of_terms(world):
    model, optimizer = one_optimizer(world)

    def loss(model, ids, targets, rank, step):
        hot = (torch.arange(len(ids) * 200, device=ids.device) % 7 // 5).view(-1, 200)
        more = (model.rare(hot) * hot.cumsum(1)[..., None].cos()).mean(1) + model.tags(hot)
        return (model(ids, more) - targets).square().mean()

    return harness.train(world, model, [optimizer], loss)


@case
def weights_and_buckets_that_change_after_steady_steps(world):
    model = Model()
    model.wide = nn.Parameter(torch.ones(1 << 20, device=harness.DEVICE))
    model, optimizer = one_optimizer(world, adagrad, model)
    for step in range(20):
        weights = [1.0 + rank * (step in (4, 12, 13, 14, 15)) for rank in range(world.size)]

        def loss(model, ids, targets, rank, step, weights=weights):
            total = plain_loss(model, ids, targets, rank, step)
            if rank == 0 and step in (8, 15, 16, 17, 18):
                total = total + model.wide[ids].square().mean() + model.rare(ids % 9).mean()
            is_alone = len(world.ranks) == world.size
            return total * weights[rank] * world.size / sum(weights) if is_alone else total

        with world.weight(weights[world.ranks[0]]):
            loss_of(world, model, step, loss).backward()
        advance([optimizer])
    return world.state(model)
