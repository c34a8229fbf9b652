"""What `rf.save` keeps, and what `rf.load` refuses."""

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
    for options, phrase in [({"rows": 5}, "height 4"), ({"outputs": 2}, r"head.bias \[1\]")]:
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
