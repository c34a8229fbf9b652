"""A table on the meta device starts as the same code makes it start on the CPU, or is refused."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import init

import rowferry.torch as rf

pytestmark = pytest.mark.usefixtures("job")
ROWS = 2000
# Older torch runs these initialisers on the meta device, where only their operators can be seen.
TRUNCATED, ORTHOGONAL = (
    ("trunc_normal_", "orthogonal_") if torch.__version__ >= "2.16" else ("clamp_", "copy_")
)


def embedding(device, kind=nn.Embedding):
    return kind(ROWS, 8, sparse=True, padding_idx=1, device=device)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "initialise",
    [
        lambda weight: None,
        lambda weight: init.normal_(weight, 0.5, std=1e-3),
        lambda weight: init.uniform_(weight, -0.1, 0.3),
        lambda weight: init.constant_(weight, 0.25),
        init.zeros_,
        init.xavier_uniform_,
        init.xavier_normal_,
        init.kaiming_uniform_,
        lambda weight: (weight.data.normal_(std=0.02), weight.data[3].zero_()),
        lambda weight: weight.detach().uniform_().mul_(4).div_(100),
        lambda weight: weight.data.__setitem__(slice(2, 4), 0.0),
    ],
)
def test_the_rows_follow_the_initialiser(initialise, kind):
    torch.manual_seed(0)
    plain = embedding("cpu", kind)
    ours = embedding("meta", kind)
    initialise(plain.weight)
    initialise(ours.weight)
    ours, _ = rf.distribute(pickle.loads(pickle.dumps(copy.deepcopy(ours))))
    expected = plain.weight.detach()
    found = rf.full_state_dict(ours)["weight"]
    assert torch.equal(found.any(1), expected.any(1))
    levels = torch.tensor([0.02, 0.25, 0.5, 0.75, 0.98])
    spread = float(expected.std())
    torch.testing.assert_close(
        found.quantile(levels), expected.quantile(levels), atol=spread / 8, rtol=0
    )


def replace(module):
    module.weight = nn.Parameter(torch.randn(ROWS, 8, device="meta") / 100)


@pytest.mark.parametrize(
    "change, phrase",
    [
        (lambda m: init.trunc_normal_(m.weight), f"cannot start from {TRUNCATED}"),
        (lambda m: init.orthogonal_(m.weight), f"cannot start from {ORTHOGONAL}"),
        (lambda m: m.weight.data.clamp_(-1, 1), "cannot start from clamp_"),
        (lambda m: m.weight.data[:, 0].zero_(), "cannot start from fill_"),
        (lambda m: m.weight.data[:5].normal_(), "cannot start from normal_"),
        (lambda m: m.weight.data.copy_(torch.ones(ROWS, 8)), "cannot start from copy_"),
        (lambda m: setattr(m.weight, "data", m.weight.data * 2), "an assignment"),
        (replace, "made elsewhere"),
    ],
)
def test_what_cannot_be_followed_is_refused(change, phrase):
    module = embedding("meta")
    change(module)
    with pytest.raises(ValueError, match=phrase):
        rf.distribute(module)
    init.ones_(module.weight)
    assert rf.distribute(module)[0](torch.tensor([1, 2])).eq(1).all()


def test_a_module_that_was_moved_to_the_meta_device_starts_as_a_new_one():
    moved = embedding("cpu").to("meta")
    initialised = embedding("cpu").to("meta")
    rows = rf.distribute(moved)[0](torch.arange(ROWS))
    assert not rows[1].any() and 0.9 < rows.std() < 1.1
    init.normal_(initialised.weight, std=0.1)
    with pytest.raises(ValueError, match="could not see it"):
        rf.distribute(initialised)


def test_a_table_with_no_size_refuses_an_initialiser_there_too():
    with torch.device("meta"):
        module = rf.Embedding(2)
    init.ones_(module.weight)
    with pytest.raises(ValueError, match="std="):
        rf.distribute(module)


def test_embeddings_that_become_no_table_work_as_ever():
    dense = nn.Embedding(3, 2, device="meta")
    sparse = embedding("meta")
    assert type(copy.deepcopy(dense).weight) is type(dense.weight) is nn.Parameter
    assert type(pickle.loads(pickle.dumps(sparse.state_dict()))["weight"]) is torch.Tensor
    assert sparse(torch.zeros(3, dtype=torch.long, device="meta")).shape == (3, 8)
    sparse.to_empty(device="cpu").reset_parameters()
    assert type(sparse.weight) is nn.Parameter and not sparse.weight[1].any()
