"""`rf.EmbeddingCollection` and `job.batches`, in a job of one."""

import copy
import random
from collections import deque

import pytest
import torch
from support import HERE, ROOT, run, with_rowferry
from torch import nn

import rowferry.torch as rf


def random_table(draw):
    size = draw.randint(1, 30), draw.choice([1, 3, 4, 16, 17])
    options = {"sparse": draw.random() < 0.85, "padding_idx": draw.choice([None, None, None, 0])}
    if draw.random() < 0.4:
        return nn.Embedding(*size, **options)
    return nn.EmbeddingBag(*size, mode=draw.choice(["sum", "mean"]), **options)


def random_arguments(draw, module, count):
    def ids(*shape):
        dtype = draw.choice([torch.int32, torch.int64])
        return torch.randint(module.num_embeddings, (*shape, 2), dtype=dtype)[..., 0]

    if isinstance(module, nn.Embedding):
        return (ids(count) if draw.random() < 0.8 else ids(count, draw.randint(0, 3)),)
    if draw.random() < 0.4:
        return (ids(count, draw.randint(1, 4)),)
    lengths = torch.randint(4, (count,))
    values = ids(int(lengths.sum()))
    weights = torch.rand(len(values)) if module.mode == "sum" and draw.random() < 0.5 else None
    return values, (lengths.cumsum(0) - lengths).to(values.dtype), weights


@pytest.mark.parametrize("seed", range(40))
def test_a_collection_trains_as_its_modules_do_in_torch(job, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    plain = nn.ModuleDict({f"t{n}": random_table(draw) for n in range(draw.randint(1, 5))})
    ours = rf.EmbeddingCollection(copy.deepcopy(plain))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (plain, ours)]
    rf.distribute(ours, optimizers[1])
    for _ in range(3):
        count = draw.choice([0, 1, 5, 300])
        features = {name: random_arguments(draw, module, count) for name, module in plain.items()}
        if draw.random() < 0.5:
            job.prefetch({ours: features})
        expected = {name: module(*features[name]) for name, module in plain.items()}
        found = ours(features | {"labels": None})
        assert found.keys() == list(found) == list(plain)
        assert found.length_per_key() == [module.embedding_dim for module in plain.values()]
        torch.testing.assert_close(found.to_dict(), expected)
        if len({rows.shape[:-1] for rows in expected.values()}) == 1:
            torch.testing.assert_close(found.values(), torch.cat(list(expected.values()), -1))
        for rows, optimizer in zip([expected, found], optimizers, strict=True):
            (sum(rows[name].sin().sum() for name in plain) / max(count, 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(rf.full_state_dict(ours), dict(plain.state_dict()))


def distributed():
    tables = {"user": nn.Embedding(9, 2, sparse=True), "tags": nn.EmbeddingBag(9, 3, sparse=True)}
    collection = rf.EmbeddingCollection(tables)
    return rf.distribute(collection, torch.optim.SGD(collection.parameters(), 1.0))


IDS = torch.tensor([1, 2])


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (IDS, ValueError, "takes a dict .* not a Tensor"),
        ({"user": IDS}, ValueError, "'tags' is missing from"),
        ({"user": IDS / 2, "tags": IDS[None]}, ValueError, "not torch.float32; use .long"),
        ({"user": IDS, "tags": IDS[None] * 5}, IndexError, "tags.weight has 9 rows, and no row 10"),
        ({"user": IDS, "tags": (IDS, IDS)}, ValueError, "offsets for .*tags.weight do not cut"),
        ({"user": [1, 2, 3, 4], "tags": IDS[None]}, ValueError, "'user' has a list of 4"),
    ],
)
def test_wrong_features_are_named_and_the_job_goes_on(job, features, error, message):
    collection, _ = distributed()
    with pytest.raises(error, match=message):
        collection(features)
    rows = collection({"user": IDS, "tags": IDS[None]})
    with pytest.raises(ValueError, match=r"they have \{'user': \[2\], 'tags': \[1\]\}"):
        rows.values()


@pytest.mark.parametrize(
    ("tables", "features", "message"),
    [
        ({}, None, "at least one"),
        ({"a": nn.Linear(1, 1)}, None, "'a' is a Linear"),
        ({"type": nn.Embedding(1, 1)}, None, "cannot name a module 'type'"),
        ({"a": nn.Embedding(1, 1)}, {"b": ["x"]}, "features has 'b'"),
        ({"a": nn.Embedding(1, 1)}, {"a": "x"}, "a list of that table's features"),
        ({"a": nn.Embedding(1, 1), "b": nn.Embedding(1, 1)}, {"a": ["b"]}, "'b' is given twice"),
    ],
)
def test_wrong_tables_are_refused(tables, features, message):
    with pytest.raises(ValueError, match=message):
        rf.EmbeddingCollection(tables, features=features)


def test_hooks_frozen_tables_and_copies_work_in_a_collection(job):
    collection, optimizer = distributed()
    before = copy.deepcopy(collection)
    features = {"user": IDS, "tags": IDS[:, None]}
    collection["user"].weight.requires_grad_(False)
    collection(features).values().sum().backward()
    optimizer.step()
    collection["tags"].register_forward_hook(lambda module, ids, rows: rows * 2)
    torch.testing.assert_close(collection(features)["user"], before(features)["user"])
    torch.testing.assert_close(collection(features)["tags"], (before(features)["tags"] - 1) * 2)


def test_batches_yields_what_the_loader_does_with_its_errors_at_their_own_step(job):
    collection, _ = distributed()
    table = collection["user"]

    def loader():
        yield from [IDS, IDS * 9, IDS + 1]
        raise OSError("the disk is gone")

    batches = iter(job.batches(loader(), ids=lambda ids: {table: ids, nn.Embedding(1, 1): ids}))
    assert table(next(batches)).shape == (2, 2)
    beyond = next(batches)
    with pytest.raises(IndexError):
        table(beyond)
    assert next(batches).tolist() == [2, 3]
    with pytest.raises(OSError, match="the disk is gone"):
        next(batches)

    epochs = job.batches([IDS] * 3, ids=lambda ids: {table: ids})
    assert len(epochs) == len(list(epochs)) == len(list(epochs)) == 3
    assert list(job.batches([], ids=lambda ids: {table: ids})) == []


def test_prefetch_takes_any_sequence_of_a_tables_ids(job):
    collection, _ = distributed()
    with pytest.raises(IndexError, match="no row 10"):
        job.prefetch({collection["user"]: deque([IDS, IDS * 5])})


def test_batches_refuses_a_loader_that_overwrites_its_batch(job):
    collection, _ = distributed()
    shared = IDS.clone()
    loader = (shared.fill_(step) for step in range(3))
    with pytest.raises(ValueError, match="has overwritten a batch"):
        next(iter(job.batches(loader, ids=lambda ids: {collection["user"]: ids})))


@pytest.mark.slow
def test_keyed_jagged_tensors_give_what_torchrec_gives(tmp_path):
    python = with_rowferry(ROOT / ".venv/torchrec/bin/python", tmp_path)
    assert "3 steps match" in run(*python, HERE / "jagged_script.py").stdout
