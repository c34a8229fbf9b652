"""Which embeddings become tables, and what the plan says of each."""

import re

import pytest
import torch
from torch import nn, optim

import rowferry.torch as rf


def large(**options):
    return nn.Embedding.from_pretrained(torch.zeros(1 << 16, 64, **options), freeze=False)


def reasons(job, name):
    """What the plan says of an embedding of the last model."""
    lines = re.findall(
        rf"^ +(model\d+\.)?{name}\.weight +(.*)", job.plan.partition("embeddings:")[2], re.MULTILINE
    )
    return "; ".join(text for prefix, text in lines if prefix == lines[-1][0])


def is_table(module):
    return type(module.weight) is not nn.Parameter


def test_the_plan_chooses_for_each_embedding_and_says_why(job):
    model = nn.ModuleDict({f"small{number}": nn.Embedding(65535, 64) for number in range(9)})
    model.update({name: large() for name in ["big", "decayed", "tied", "idle", "other", "hooked"]})
    model.update({"wide": large(dtype=torch.float64), "sparse": nn.EmbeddingBag(3, 2, sparse=True)})
    model["out"] = nn.Linear(64, 1 << 16, bias=False)
    model.out.weight = model.tied.weight
    model.hooked.weight.register_hook(lambda gradient: gradient)
    trained = [model[name].weight for name in ["big", "tied", "hooked", "wide", "sparse"]]
    adam = optim.Adam([{"params": trained}, {"params": model.decayed.weight, "weight_decay": 0.1}])
    rf.distribute(model, [adam, optim.RMSprop([model.other.weight])])
    for name, phrase in {
        "small8": "stays dense, .*under 16",
        "big": "^is a table, because it has 16 MiB, and can stay exact$",
        "decayed": "is a table.*a pass over all 65536 rows in each step",
        "sparse": "is a table, because it has sparse=True",
        "tied": "stays dense, because a Linear shares it",
        "idle": "stays dense, because no optimizer",
        "other": "stays dense, because RMSprop cannot train",
        "hooked": "stays dense, .*has a hook",
        "wide": "stays dense, .*float64",
    }.items():
        assert re.search(phrase, reasons(job, name)), reasons(job, name)
        assert is_table(model[name]) == ("is a table" in phrase)


@pytest.mark.parametrize(
    "choose, expected",
    [
        (lambda model: "all", [True, True, True]),
        (lambda model: "sparse", [False, False, True]),
        (lambda model: [model[1]], [False, True, True]),
        (lambda model: (one for one in [model[0]]), [True, False, True]),
    ],
)
def test_tables_overrides_the_choice(job, choose, expected):
    model = nn.ModuleList(
        [large(), nn.Sequential(nn.Embedding(2, 2)), nn.Embedding(2, 2, sparse=True)]
    )
    rf.distribute(model, optim.SGD(model.parameters()), tables=choose(model))
    assert [is_table(one) for one in (model[0], model[1][0], model[2])] == expected


def test_the_plan_says_what_is_slow(job):
    model = nn.ModuleDict(
        {"shared": nn.Embedding(4, 2), "read": nn.Embedding(4, 2), "out": nn.Linear(2, 4)}
    )
    model.out.weight = model.shared.weight
    rf.distribute(model, optim.SGD(model.parameters()), tables="all")
    assert "fetched whole for the Linear that shares it, which is slow" in reasons(job, "shared")
    assert "slow" not in reasons(job, "read")
    (model.read.weight.sum() + model.read.weight.norm()).backward()
    assert "slow" in reasons(job, "read") and "has a penalty" in reasons(job, "read")


@pytest.mark.parametrize(
    "make, options, phrase",
    [
        (optim.SGD, lambda m: {"tables": "every"}, "a list of modules"),
        (optim.SGD, lambda m: {"tables": [m[1]]}, "has a Linear, but only"),
        (optim.SGD, lambda m: {"tables": [nn.Embedding(1, 1)]}, "no module of this model"),
        (optim.SGD, lambda m: {"tables": [m[0].weight]}, "no module of this model"),
        (optim.SGD, lambda m: {"reduce": "avg"}, '"mean" or "sum"'),
        (optim.RMSprop, lambda m: {"tables": "all"}, "RMSprop cannot train"),
        (rf.FTRL, lambda m: {"tables": "all"}, "set sparse=True"),
    ],
)
def test_what_is_asked_for_never_falls_back(job, make, options, phrase):
    model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2))
    with pytest.raises(ValueError, match=phrase):
        rf.distribute(model, make(model.parameters()), **options(model))
    assert not is_table(model[0])
