"""Under Adam, momentum and decay, a table has the numbers of torch's dense embedding."""

import copy
import io

import pytest
import torch
from random_training import ROWS, STEPS, Run
from support import HERE, rowferry_run, run
from torch import nn, optim

import rowferry.torch as rf

pytestmark = pytest.mark.usefixtures("job")


def distributed(seed):
    ours = Run(seed)
    rf.distribute(ours.model, ours.optimizer, tables="all")
    return ours


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 96))]
)
def test_random_optimizers_schedules_and_gaps_match_torch(seed):
    plain, ours = Run(seed), distributed(seed)
    for first in range(0, STEPS, 100):
        steps = range(first, first + 100)
        torch.testing.assert_close(ours.train(steps), plain.train(steps), atol=1e-5, rtol=0)
    expected = plain.optimizer.state_dict()["state"]
    torch.testing.assert_close(ours.optimizer.state_dict()["state"], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.launches
def test_checkpoints_and_shard_counts_change_no_bit(tmp_path):
    seeds = range(7)
    jobs = [(2, [], 0, 3), (1, ["--servers", "3"], 3, 420), (2, [], 420, 450), (1, [], 450, STEPS)]
    for ranks, flags, first, last in jobs:
        run(
            *rowferry_run(ranks, *flags), HERE / "random_training.py", tmp_path, first, last, *seeds
        )
    for seed in seeds:
        weights = torch.load(tmp_path / f"{seed}.pt")
        torch.testing.assert_close(weights, Run(seed).train(range(STEPS)), atol=1e-5, rtol=0)
        assert torch.equal(weights, distributed(seed).train(range(STEPS)))


@pytest.mark.parametrize("seed", [1, 2])
def test_reads_and_saves_change_no_bit(seed, tmp_path):
    quiet, watched = distributed(seed), distributed(seed)
    for step in range(300):
        watched.train([step])
        if step % 50 == 0:
            torch.save(watched.optimizer.state_dict(), io.BytesIO())
            rf.save(tmp_path, watched.model, watched.optimizer)
    assert torch.equal(watched.train([]), quiet.train(range(300)))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.AdamW(p, 0.01, weight_decay=0.5),
        lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
        lambda p: optim.Adam(p, 0.01, weight_decay=0.1),
    ],
)
def test_rows_that_were_never_stored_decay_too(make, tmp_path):
    def build():
        table = nn.Embedding(ROWS, 3, sparse=True, device="meta")
        return rf.distribute(table, make(table.parameters()))

    ours = build()
    dense = nn.Embedding.from_pretrained(ours[0].weight.detach().clone(), freeze=False)
    plain = dense, make(dense.parameters())
    for step in range(40):
        for table, optimizer in [plain, ours]:
            optimizer.zero_grad()
            table(torch.tensor(step // 10)).sum().backward()
            optimizer.step()
        if step == 15:
            rf.save(tmp_path, *ours)
            rf.load(tmp_path, *(ours := build()))
    torch.testing.assert_close(ours[0].weight, dense.weight)


def test_a_state_dict_takes_an_optimizer_back_and_so_does_a_copy():
    ours, plain = distributed(1), Run(1)
    fresh = copy.deepcopy([one.state_dict() for one in (ours.model, ours.optimizer, ours.schedule)])
    ours.train(range(30))
    earlier = copy.deepcopy(
        [one.state_dict() for one in (ours.model, ours.optimizer, ours.schedule)]
    )
    twin = copy.deepcopy(ours)
    expected = plain.train(range(60))
    torch.testing.assert_close(twin.train(range(30, 60)), expected)
    for states, first in [(earlier, 30), (fresh, 0)]:
        ours.train(range(70, 90))
        for one, state in zip((ours.model, ours.optimizer, ours.schedule), states, strict=True):
            one.load_state_dict(state)
        torch.testing.assert_close(ours.train(range(first, 60)), expected)


def test_a_new_optimizer_takes_a_table_over_with_fresh_state():
    plain, ours = Run(1), distributed(1)
    earlier = ours.optimizer
    for one in (plain, ours):
        one.train(range(30))
        one.optimizer = optim.Adam(one.model.parameters(), 0.01)
    with pytest.raises(ValueError, match="keeps the state of adam.*weights_only"):
        rf.distribute(ours.model, optim.Adagrad(ours.model.parameters()))
    rf.distribute(ours.model, ours.optimizer)
    torch.testing.assert_close(ours.train(range(30, 60)), plain.train(range(30, 60)))
    with pytest.raises(ValueError, match="was not in this optimizer"):
        earlier.step()


def test_a_fused_optimizer_unscales_and_skips_as_it_does_for_a_dense_weight():
    outcomes = []
    for tables in ["sparse", "all"]:
        table = nn.Embedding.from_pretrained(torch.ones(4, 2), freeze=False)
        model = nn.ModuleList([table, nn.Linear(1, 1)])
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5, fused=True)
        rf.distribute(model, optimizer, tables=tables)
        scaler = torch.amp.GradScaler("cpu")
        for row, factor in enumerate([1, torch.inf, 2]):
            optimizer.zero_grad()
            scaler.scale(table(torch.tensor(row)).sum() * factor + model[1].bias).backward()
            scaler.step(optimizer)
            scaler.update()
        outcomes.append(table.weight.detach().clone())
    torch.testing.assert_close(*outcomes)
