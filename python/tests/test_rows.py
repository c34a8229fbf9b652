"""`rf.table` and `rf.ids`, and how long a table lives."""

import numpy
import pandas
import pytest
import torch
import xxhash
from torch import nn, optim
from torch.nn import functional

import rowferry.torch as rf

pytestmark = pytest.mark.usefixtures("job")


def trained(module):
    _, optimizer = rf.distribute(module, optim.AdamW(module.parameters(), 0.1), tables="all")
    for row in range(3):
        optimizer.zero_grad()
        module(torch.tensor([[row]])).sum().backward()
        optimizer.step()
    return module, optimizer


def test_rows_are_set_read_scanned_and_deleted(job):
    module, _ = trained(rf.EmbeddingBag(2))
    table = rf.table(module)
    ids = torch.tensor([[-5, 2**62], [7, 7]])
    unset = table.lookup(ids)
    job.prefetch({module: ids})
    table.set(ids, torch.arange(8).view(2, 2, 2))
    assert table.lookup(ids).tolist() == [[[0, 1], [2, 3]], [[6, 7], [6, 7]]]
    table.delete([7, 1, 99])
    assert torch.equal(table.lookup([7]), unset[1, :1]) and not unset.requires_grad
    chunks = list(table.scan(chunk=1))
    assert sorted(one.item() for one, _ in chunks) == [-5, 0, 2, 2**62]
    assert all(torch.equal(table.lookup(one), rows) for one, rows in chunks)


@pytest.mark.parametrize("metric", ["dot", "cosine"])
@pytest.mark.parametrize("height, k", [(5, 9), (3000, 1), (70_000, 40)])
def test_top_k_finds_what_torch_finds(metric, height, k):
    torch.manual_seed(height)
    module, _ = trained(nn.Embedding(height, 8))
    queries, rows = torch.randn(2, 3, 8), module.weight.detach().clone()
    scores, ids = rf.table(module).top_k(queries, k, metric=metric)
    if metric == "cosine":
        queries, rows = functional.normalize(queries, dim=-1), functional.normalize(rows)
    expected = (queries @ rows.T).topk(min(k, height))
    torch.testing.assert_close((scores, ids), tuple(expected))


def test_top_k_breaks_ties_by_id_and_sees_only_the_stored_rows_of_an_unsized_table():
    table = rf.table(rf.distribute(rf.Embedding(1))[0])
    assert table.top_k(torch.ones(2, 1), 3)[1].shape == (2, 0)
    table.set(torch.arange(100, 0, -1), torch.ones(100, 1))
    assert table.top_k(torch.ones(1), 3)[1].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "misuse, phrase",
    [
        (lambda table: table.set([1], torch.ones(1, 3)), r"shape \[1, 2\]"),
        (lambda table: table.set([1], torch.full((1, 2), torch.inf)), "id 1 is inf"),
        (lambda table: table.lookup([5]), "no row 5"),
        (lambda table: table.lookup([1.5]), "int64"),
        (lambda table: table.top_k(torch.ones(3), 1), "rows of 2 values"),
        (lambda table: table.top_k(torch.ones(2), 1 << 30), "k is"),
        (lambda table: table.top_k(torch.ones(2), 1, metric="l2"), "cosine"),
        (lambda table: table.scan(0), "at least 1"),
        (lambda table: rf.table(nn.Embedding(1, 1)), "is no table"),
    ],
)
def test_bad_input_is_refused(misuse, phrase):
    with pytest.raises(RuntimeError, match=phrase):
        misuse(rf.table(trained(nn.Embedding(5, 2))[0]))


def test_a_dropped_table_says_so_and_the_rest_trains_on(job):
    model = nn.ModuleList([nn.Embedding.from_pretrained(torch.ones(2, 1), False) for _ in range(2)])
    _, optimizer = rf.distribute(model, optim.SGD(model.parameters(), 1), tables="all")
    sum(table(torch.tensor(0)) for table in model).backward()
    job.prefetch({model[0]: torch.tensor(0)})
    rf.table(model[0]).drop()
    optimizer.step()
    assert model[1].weight.tolist() == [[0], [1]]
    with pytest.raises(ValueError, match="0.weight was dropped"):
        model[0](torch.tensor(0))


def test_a_table_lives_while_a_module_a_view_or_a_handle_does():
    for keep in [nn.Module.state_dict, rf.table, lambda old: nn.ParameterList([old.weight])]:
        module, _ = trained(nn.Embedding(5, 2))
        weight, expected = module.weight, module.weight.tolist()
        kept = keep(module)
        del module, _
        assert weight.tolist() == expected
        del kept
        with pytest.raises(ValueError, match="went with its model"):
            weight.tolist()


def test_ids_are_the_xxh3_of_strings():
    words = [["", "naïve"], ["user 7", "a" * 300]]
    unsigned = [[xxhash.xxh3_64_intdigest(word.encode()) for word in row] for row in words]
    expected = torch.from_numpy(numpy.array(unsigned, dtype=numpy.uint64).view(numpy.int64))
    assert torch.equal(rf.ids(words), expected) and torch.equal(
        rf.ids(numpy.array(words)), expected
    )
    assert torch.equal(rf.ids(pandas.Series(words[1])), expected[1])
    assert torch.equal(rf.ids("naïve"), expected[0, 1]) and rf.ids([]).shape == (0,)
    assert rf.ids(words, buckets=10).tolist() == (expected.numpy() % 10).tolist()
    for bad in [[1], ["a", None], [["a"], ["b", "c"]], b"a"]:
        with pytest.raises(ValueError, match="takes strings"):
            rf.ids(bad)
