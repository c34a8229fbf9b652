"""What `rf.save` keeps, and what `rf.load` refuses."""

import copy
from functools import partial

import pytest
import torch
from support import PYTHON, ROOT, run
from torch import nn, optim

import rowferry.torch as rf

pytestmark = pytest.mark.usefixtures("job")
IDS = torch.tensor([1, 2, 2])


class Model(nn.Module):
    def __init__(self, rows=4, outputs=1, device=None):
        super().__init__()
        self.sized = nn.Embedding(rows, 2, sparse=True, device=device)
        self.unsized = rf.Embedding(2)
        self.head = nn.Linear(2, outputs)

    def forward(self, ids):
        return self.head(self.sized(ids) * self.unsized(ids + 2**40))


def built(**options):
    model = Model(**options)
    return rf.distribute(model, optim.Adagrad(model.parameters(), lr=0.1))


def step(model, optimizer):
    model(IDS).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {**rf.full_state_dict(model), "unseen": model(torch.tensor([0]))}


@pytest.mark.launches
def test_a_checkpoint_loads_into_a_meta_model_and_into_a_frozen_one(tmp_path):
    first = built()
    saved = step(*first)
    rf.save(tmp_path, *first, extra={"epoch": 3, "random": torch.arange(2)})
    second = built(device="meta")
    frozen, _ = rf.distribute(Model())
    assert rf.load(tmp_path, *second)["epoch"] == 3
    torch.testing.assert_close(step(*second), step(*first), atol=0, rtol=0)
    rf.load(tmp_path, frozen)
    assert torch.equal(frozen(torch.tensor([0])), saved.pop("unseen"))
    torch.testing.assert_close(rf.full_state_dict(frozen), saved, atol=0, rtol=0)
    assert "step 1, full" in run(PYTHON, "-m", "rowferry", "inspect", tmp_path).stdout


def test_rows_that_were_prefetched_before_a_load_are_not_used(tmp_path, job):
    model, optimizer = built()
    saved = model(IDS)
    rf.save(tmp_path, model, optimizer)
    job.prefetch({model.sized: [IDS, IDS]})
    step(model, optimizer)
    rf.load(tmp_path, model, optimizer)
    assert torch.equal(model(IDS), saved)


def test_what_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    rf.save(tmp_path, *built())
    for options, phrase in [
        ({"rows": 5}, r"sized.weight \[4, 2\].*grow=True"),
        ({"outputs": 2}, r"head.bias \[1\]"),
    ]:
        model, optimizer = built(**options)
        before = step(model, optimizer)["sized.weight"]
        with pytest.raises(ValueError, match=phrase):
            rf.load(tmp_path, model, optimizer)
        assert torch.equal(rf.full_state_dict(model)["sized.weight"], before)
    with pytest.raises(FileNotFoundError):
        rf.load(tmp_path / "absent", model)
    assert rf.load(tmp_path / "absent", model, missing_ok=True) is None
    with pytest.raises(ValueError, match="`extra` could not be loaded"):
        rf.save(tmp_path, model, extra=tmp_path)


def test_the_golden_checkpoint_of_version_1_loads():
    """Rows of ones and a bias of 0 took one step of Adagrad at 0.5, with gradients of 3."""
    model = nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Linear(2, 1))
    _, optimizer = rf.distribute(model, optim.Adagrad(model.parameters(), lr=0.1))
    assert rf.load(ROOT / "tests/golden/torch-v1", model, optimizer) == {"epoch": 1}
    (4 * (model[0](torch.tensor([1])).sum() + model[1].bias)).backward()
    optimizer.step()
    state = rf.full_state_dict(model)
    torch.testing.assert_close(state["0.weight"], torch.tensor([[1, 1], [0.1, 0.1], [1, 1]]))
    torch.testing.assert_close(state["1.bias"], torch.tensor([-0.9]))


class Ranker(nn.Module):
    def __init__(self, rows=9, outputs=1, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.items = nn.Embedding(rows, 3)
        self.head = nn.Linear(3, outputs)


def ranker(make, tables, **options):
    model = Ranker(**options)
    optimizer = make(model.parameters())
    return (model, optimizer) if tables is None else rf.distribute(model, optimizer, tables=tables)


def fit(model, optimizer, ids):
    for one in ids:
        optimizer.zero_grad()
        model.head(model.items(torch.tensor([one]))).square().sum().backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


OPTIMIZERS = [
    partial(optim.AdamW, lr=0.1, weight_decay=0.2),
    partial(optim.SGD, lr=0.02, momentum=0.9, dampening=0.3, weight_decay=0.1),
    partial(optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.5),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("then, now", [("sparse", "all"), ("all", "sparse"), ("all", "all")])
def test_a_load_converts_between_a_dense_embedding_and_a_table(tmp_path, make, then, now):
    plain, first, second = ranker(make, None), ranker(make, then), ranker(make, now, seed=1)
    fit(*first, [1, 2, 3])
    rf.save(tmp_path, *first)
    fit(*second, [7, 1])
    rf.load(tmp_path, *second)
    torch.testing.assert_close(fit(*second, [4, 1]), fit(*plain, [1, 2, 3, 4, 1]))


@pytest.mark.parametrize("then", ["sparse", "all"])
@pytest.mark.parametrize("now", ["sparse", "all"])
def test_weights_alone_go_to_another_optimizer_a_new_head_and_more_rows(tmp_path, then, now):
    first = ranker(OPTIMIZERS[0], then)
    saved = fit(*first, [1, 2, 3])
    rf.save(tmp_path, *first)
    plain, second = (ranker(OPTIMIZERS[2], one, rows=12, outputs=2, seed=1) for one in (None, now))
    with pytest.raises(ValueError, match="weights_only=True"):
        rf.load(tmp_path, *second, skip=["head"], grow=True)
    with pytest.raises(ValueError, match="'haed', which neither"):
        rf.load(tmp_path, *second, skip=["haed"])
    rf.load(tmp_path, *second, weights_only=True, skip=[second[0].head], grow=True)
    plain[0].items.weight.data[:9] = saved["items.weight"]
    torch.testing.assert_close(fit(*second, [11, 1]), fit(*plain, [11, 1]))


@pytest.mark.parametrize("make", OPTIMIZERS[::2])
@pytest.mark.parametrize("then", ["sparse", "all"])
@pytest.mark.parametrize("now", ["sparse", "all"])
def test_rows_that_are_new_start_with_fresh_state_and_the_rest_go_on(tmp_path, make, then, now):
    first = ranker(make, then)
    fit(*first, [1, 2, 3])
    rf.save(tmp_path, *first)
    second = ranker(make, now, rows=12, seed=1)
    rf.load(tmp_path, *second, grow=True)
    # The same as a model that had those rows from the start, and no gradient for them.
    plain = ranker(make, None, rows=12)
    plain[0].head.load_state_dict(Ranker().head.state_dict())
    plain[0].items.weight.data[:9] = Ranker().items.weight.data
    fit(*plain, [1, 2, 3])
    plain[0].items.weight.data[9:] = Ranker(rows=12, seed=1).items.weight.data[9:]
    torch.testing.assert_close(fit(*second, [11, 1]), fit(*plain, [11, 1]))


def test_a_skipped_table_stays_and_a_frozen_one_gets_the_rows_as_they_read(tmp_path):
    first = ranker(OPTIMIZERS[0], "all")
    saved = fit(*first, [1, 2, 3])
    rf.save(tmp_path, *first)
    frozen, _ = rf.distribute(Ranker(seed=1), tables="all")
    rf.load(tmp_path, frozen, skip=["items"])
    assert torch.equal(frozen.items.weight, Ranker(seed=1).items.weight)
    rf.load(tmp_path, frozen)
    torch.testing.assert_close(rf.full_state_dict(frozen), dict(saved), atol=0, rtol=0)


def golden_adamw():
    table = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False)
    return table, optim.AdamW(table.parameters(), lr=0.1, weight_decay=0.5)


def test_the_golden_checkpoint_of_version_2_loads():
    """It has the first three of these steps, so that two rows are behind."""
    plain, ours = golden_adamw(), rf.distribute(*golden_adamw(), tables="all")
    rf.load(ROOT / "tests/golden/torch-v2", *ours)
    for (table, optimizer), ids in [(plain, [0, 1, 1, 2, 0]), (ours, [2, 0])]:
        for one in ids:
            optimizer.zero_grad()
            table(torch.tensor(one)).sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours[0].weight, plain[0].weight)
