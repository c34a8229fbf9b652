"""`torch.compile(fullgraph=True)` takes look-ups into its graph, and gives torch's numbers."""

import copy

import pytest
import torch
from support import rowferry_run, run, script
from torch import nn

import rowferry.torch as rf

pytestmark = pytest.mark.launches


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.looped = nn.ModuleList(nn.Embedding(20, 4, sparse=True, padding_idx=2) for _ in "abc")
        self.weighted = nn.EmbeddingBag(20, 4, mode="sum", sparse=True)
        self.padded = nn.EmbeddingBag(20, 4, sparse=True, padding_idx=1)
        tables = {"a": nn.Embedding(20, 3, sparse=True), "b": nn.EmbeddingBag(20, 1, sparse=True)}
        self.collection = rf.EmbeddingCollection(tables)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        rows = sum(table(ids[:, n]) for n, table in enumerate(self.looped))
        # Both calls get the very same gradient, and each must count.
        rows = rows + (self.padded(ids % 3) + self.padded(ids % 3))
        offsets = torch.arange(0, ids.numel(), 3)
        rows = rows + self.weighted(ids.flatten(), offsets, ids.flatten() / 20)
        twice = self.looped[0](ids) + self.looped[0](ids)
        found = self.collection({"a": ids[:, 0], "b": ids})
        return self.head(rows + twice.mean(1) + found.values() * found["b"]).square().mean()


@pytest.fixture
def models(job):
    torch.compiler.reset()
    plain = Model()
    ours = copy.deepcopy(plain)
    optimizers = [torch.optim.SGD(model.parameters(), 0.05) for model in (plain, ours)]
    rf.distribute(ours, optimizers[1])
    return plain, ours, optimizers


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_trains_as_torch_does(models, backend):
    plain, ours, optimizers = models
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    for step, count in enumerate([6, 6, 9, 4]):
        ids = torch.randint(20, (count, 3))
        for model, optimizer in zip([plain, compiled], optimizers, strict=True):
            model.looped[1].weight.requires_grad_(step != 1)
            model(ids).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(rf.full_state_dict(ours), dict(plain.state_dict()))
    with torch.no_grad():
        torch.testing.assert_close(compiled(ids), plain(ids))


def test_ranks_whose_first_backward_is_compiled_match_one_process(tmp_path):
    path = script(
        tmp_path,
        """
        import copy
        from torch import nn
        job = rf.init()
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.Linear(2, 1))
        ours = copy.deepcopy(plain)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (plain, ours)]
        rf.distribute(ours, optimizers[1])
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
        for ids in torch.randint(9, (5, 2, 4)):
            plain(ids).square().mean().backward()
            compiled(ids[job.rank]).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(rf.full_state_dict(ours), dict(plain.state_dict()))
        """,
    )
    run(*rowferry_run(2), path)


def test_a_backward_for_other_weights_leaves_the_tables_alone(models):
    _, ours, _ = models
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    ids = torch.randint(20, (6, 3))
    torch.autograd.grad(compiled(ids), ours.head.weight)
    compiled(ids).backward(inputs=[ours.weighted.weight])
    with_gradient = [name for name, weight in ours.named_parameters() if weight.grad is not None]
    assert with_gradient == ["weighted.weight"]
    with pytest.raises(IndexError, match="has 20 rows, and no row"):
        compiled(ids + 20)


def test_a_module_with_its_own_forward_runs_between_graphs(job):
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 2

    model = nn.Sequential(Scaled(5, 2, sparse=True), nn.Identity())
    ids = torch.tensor([4])
    before = model(ids)
    _, optimizer = rf.distribute(model, torch.optim.SGD(model.parameters(), 1.0))
    torch.compile(model, backend="eager")(ids).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model(ids), before - 4)
