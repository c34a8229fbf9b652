"""A table behaves as torch's own module does, or says why it cannot."""

import copy
import os

import pytest
import torch
from torch import nn, optim

import rowferry
import rowferry.torch as rf

pytestmark = pytest.mark.usefixtures("job")


def twins(module):
    """The module as it is and a distributed copy, each with an optimizer that shows every touch."""
    pairs = [
        (m, optim.SparseAdam(m.parameters(), 0.1, eps=1e-2))
        for m in (module, copy.deepcopy(module))
    ]
    return pairs[0], rf.distribute(*pairs[1])


def trained(sparse=True, make=lambda parameters: optim.SGD(parameters, lr=1.0)):
    model = nn.Sequential(nn.Embedding(5, 2, sparse=sparse), nn.Linear(2, 1))
    model, optimizer = rf.distribute(model, make(model.parameters()))
    model(torch.tensor([1, 2])).sum().backward()
    return model, optimizer


@pytest.mark.parametrize("seed", range(40))
def test_random_bags_match_torch(seed):
    torch.manual_seed(seed)

    def coin():
        return bool(torch.randint(2, ()))

    mode = ["sum", "mean"][coin()]
    has_last = coin()
    is_flat = seed % 4 > 0
    options = {"mode": mode, "include_last_offset": has_last, "padding_idx": -2 if coin() else None}
    (plain, plain_optimizer), (ours, our_optimizer) = twins(
        nn.EmbeddingBag(7, 3, sparse=True, **options)
    )
    for _ in range(3):
        lengths = torch.randint(4, (5,))
        index_type = [torch.int32, torch.int64][coin()]
        ids = torch.randint(7, (int(lengths.sum()),) if is_flat else (5, 2), dtype=index_type)
        offsets = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])[: 5 + has_last].to(index_type)
        weights = torch.randn(ids.shape, requires_grad=coin()) if mode == "sum" and coin() else None
        upstream = torch.randn(5, 3)
        outcomes = []
        for module, optimizer in [(plain, plain_optimizer), (ours, our_optimizer)]:
            own_weights = copy.deepcopy(weights)
            outcomes.append(module(ids, offsets if is_flat else None, own_weights))
            outcomes[-1].backward(upstream)
            outcomes.append(getattr(own_weights, "grad", None))
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(outcomes[2:], outcomes[:2])
    torch.testing.assert_close(rf.full_state_dict(ours), dict(plain.state_dict()))


def test_embeddings_take_ids_of_any_shape_and_layout():
    (plain, _), (ours, _) = twins(nn.Embedding(9, 2, sparse=True, padding_idx=0))
    cube = torch.arange(24).view(2, 3, 4) % 9
    for ids in [cube, cube.mT, cube[:, 1], cube[0, 0, 1], cube[:0], cube.int()]:
        assert torch.equal(ours(ids), plain(ids))


@pytest.mark.parametrize(
    "module, arguments",
    [
        (nn.Embedding, [[5]]),
        (nn.Embedding, [[-1]]),
        (nn.Embedding, [[1.0]]),
        (nn.EmbeddingBag, [[[0, 5]]]),
        (nn.EmbeddingBag, [[0, 1]]),
        (nn.EmbeddingBag, [[0, 1], [1]]),
        (nn.EmbeddingBag, [[0, 1], [0, 3]]),
        (nn.EmbeddingBag, [[[0, 1]], [0]]),
        (nn.EmbeddingBag, [[0, 1], [0], [1.0, 1.0]]),
    ],
)
def test_bad_input_raises_what_torch_raises(module, arguments):
    (plain, _), (ours, _) = twins(module(5, 2, sparse=True))
    with pytest.raises((IndexError, ValueError, RuntimeError)) as raised:
        plain(*map(torch.tensor, arguments))
    with pytest.raises(raised.type):
        ours(*map(torch.tensor, arguments))
    assert ours(torch.tensor([[4]])).numel() == 2


@pytest.mark.parametrize("is_distributed", [False, True])
@pytest.mark.parametrize(
    "make, first, second",
    [
        (rf.RowwiseAdagrad, [0.891912, 0.966667], [0.936754, 1.126491]),
        (lambda p, lr: rf.Adagrad(p, lr, l2=0.5), [0.912132, 0.805463], [0.9, 1.1]),
        (lambda p, lr: rf.RowwiseAdagrad(p, lr, l2=0.5), [0.876241, 0.94043], [0.873509, 1.063246]),
        (rf.FTRL, [0.845683, -0.095346], [0.380962, 0.793835]),
        (lambda p, lr: rf.FTRL(p, lr, l1=1, l2=0.5), [0.800820, 0], [0.181288, 0.637688]),
    ],
)
def test_our_optimizers_reach_the_reference_values(make, first, second, is_distributed):
    table = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
    optimizer = make(table.parameters(), lr=0.1)
    if is_distributed:
        rf.distribute(table, optimizer)
    for ids, gradient in [([0, 0], [[1, 2], [3, -2]]), ([1], [[0.5, -1]]), ([0], [[-1, 1]])]:
        table(torch.tensor(ids)).backward(torch.tensor(gradient).float())
        optimizer.step()
        optimizer.zero_grad()
    expected = torch.tensor([first, second, [1, 1]])
    torch.testing.assert_close(table(torch.arange(3)), expected, atol=1e-5, rtol=0)


class Reckless(optim.SGD):
    def step(self, closure=None):
        pass


class Renamed(optim.SGD):
    pass


@pytest.mark.parametrize(
    "options, make, phrase",
    [
        ({}, lambda p: optim.Adam(p, amsgrad=True), "amsgrad .* no amsgrad"),
        ({}, lambda p: optim.AdamW(p, 1.0, weight_decay=1.0), "wipe out the weights"),
        ({}, optim.RMSprop, "RMSprop cannot train .* AdamW"),
        ({}, Reckless, "Reckless cannot train"),
        ({}, lambda p: [optim.SGD(p), optim.SGD(p)], "two optimizers"),
        ({"max_norm": 1.0}, optim.SGD, "max_norm.*sparse=False"),
        ({"dtype": torch.float64}, optim.SGD, "float64"),
    ],
)
def test_what_cannot_be_exact_is_refused_and_changes_nothing(options, make, phrase):
    table = nn.Embedding(5, 2, sparse=True, **options)
    with pytest.raises(ValueError, match=phrase):
        rf.distribute(table, make([table.weight]))
    assert type(table.weight) is nn.Parameter and table.weight.shape == (5, 2)


def test_settings_that_turn_inexact_later_are_refused_at_the_step():
    _, optimizer = trained(make=Renamed)
    optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(rowferry.Error, match="momentum"):
        optimizer.step()


@pytest.mark.parametrize(
    "rows, make, gradient, phrase",
    [
        (6, optim.Adagrad, 1.0, r"has {'sum': \[6, 2\]}, but adagrad .* {'sum': \[5, 2\]}"),
        (5, optim.SparseAdam, 1.0, "has {'exp_avg'"),
        (5, optim.Adagrad, torch.inf, "sum for .*weight is not finite"),
    ],
)
def test_optimizer_state_that_does_not_fit_the_rows_is_refused(rows, make, gradient, phrase):
    old = nn.Embedding(rows, 2, sparse=True)
    table = nn.Embedding(5, 2, sparse=True)
    old_optimizer = make(old.parameters(), lr=0.5)
    (old(torch.tensor([1])).sum() * gradient).backward()
    old_optimizer.step()
    _, optimizer = rf.distribute(table, optim.Adagrad(table.parameters(), lr=0.1))
    with pytest.raises(ValueError, match=phrase):
        optimizer.load_state_dict(old_optimizer.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize(
    "misuse, phrase",
    [
        (lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1.0, norm_type=3), "inf-norm"),
        (lambda m: m[0].weight.grad.clamp_(0, 1), "clamped"),
        (lambda m: m[0].weight.grad.norm(dim=1), "merged on the servers"),
        (lambda m: m[0].weight.data.add_(m[0].weight.grad), "merged on the servers"),
        (lambda m: m[0].weight.register_hook(print), "on the servers"),
        (lambda m: m[0].weight.data.fill_(torch.nan), "only finite"),
        (lambda m: m.half(), "on the servers"),
        (rf.distribute, "already"),
        (lambda m: optim.SGD(m.parameters()).step(), "make the optimizer first"),
        (lambda m: m[0].weight.grad.mul_(torch.tensor([1, 0])), "by a number"),
        (
            lambda m: torch.autograd.grad(m(torch.tensor([1])), list(m.parameters())),
            "autograd.grad",
        ),
    ],
)
def test_nothing_passes_over_the_rows_silently(misuse, phrase):
    with pytest.raises(RuntimeError, match=phrase):
        misuse(trained()[0])


def test_what_would_be_ignored_is_refused(job):
    hooked = nn.Embedding(5, 2, sparse=True)
    initialised = rf.Embedding(2)
    hooked.weight.register_hook(lambda gradient: gradient * 2)
    nn.init.ones_(initialised.weight)
    for module, phrase in [(hooked, "has a hook"), (initialised, "std=")]:
        with pytest.raises(ValueError, match=phrase):
            rf.distribute(module)
    model, optimizer = trained()
    optimizer.add_param_group({"params": [stray := nn.Parameter(torch.ones(3))]})
    stray.sum().backward()
    with pytest.raises(ValueError, match=r"shape \[3\] that is in no distributed model"):
        optimizer.step()
    with job.no_sync():
        model(torch.tensor([1])).backward()
    with pytest.raises(ValueError, match="one weight covers them all"):
        job.weight(2)
    optimizer.zero_grad()


def test_a_lone_rank_with_weight_0_adds_to_no_gradient(job):
    model, optimizer = trained()
    before = rf.full_state_dict(model)
    slope = model[1].weight.grad.clone()
    with job.weight(0):
        (model(torch.tensor([1, 3])).sum() * torch.nan).backward()
    optimizer.step()
    moved = {key: before[key] - value for key, value in rf.full_state_dict(model).items()}
    torch.testing.assert_close(moved["1.weight"], slope)
    touched = torch.tensor([[0], [1], [1], [0], [0]])
    torch.testing.assert_close(moved["0.weight"], touched * before["1.weight"])


@pytest.mark.launches
def test_a_compiled_model_trains_its_tables():
    model, optimizer = trained()
    optimizer.zero_grad()
    ids = torch.tensor([4])
    slope = model[1].weight.detach().clone()
    before = model[0](ids)
    torch.compile(model, backend="eager")(ids).backward()
    optimizer.step()
    torch.testing.assert_close(model[0](ids), before - slope)


def test_everyday_calls_on_a_model_still_work():
    model, optimizer = trained()
    before = rf.full_state_dict(model.to("cpu").float().cpu().train().requires_grad_(True))
    assert "Embedding(5, 2" in repr(model) and sum(p.numel() for p in model.parameters()) == 13
    assert model[0].weight.shape == (5, 2) and len(model[0].weight) == model[0].weight.size(0) == 5
    for parameter in model.parameters():
        assert parameter.grad.isfinite().all()
        parameter.grad /= 4
    optimizer.step()
    moved = before["0.weight"] - rf.full_state_dict(model)["0.weight"]
    torch.testing.assert_close(moved[1:3], before["1.weight"].expand(2, 2) / 4)


def test_a_row_gradient_that_is_not_finite_stops_the_step_before_any_change():
    model, optimizer = trained()
    before = rf.full_state_dict(model)
    model[0](torch.tensor([3])).backward(torch.tensor([[torch.nan, 0]]))
    assert not model[0].weight.grad.isfinite().any()
    with pytest.raises(FloatingPointError, match="0.weight"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    torch.testing.assert_close(rf.full_state_dict(model), before, atol=0, rtol=0)


def test_a_meta_table_of_terabytes_trains_and_a_tied_one_stays_dense(job):
    model = nn.ModuleDict({"tied": nn.Embedding(4, 2, sparse=True), "out": nn.Linear(2, 4)})
    model.out.weight = model.tied.weight
    model["huge"] = nn.Embedding(1 << 40, 64, sparse=True, padding_idx=7, device="meta")
    _, optimizer = rf.distribute(model, optim.Adagrad(model.parameters(), lr=0.5))
    ids = torch.tensor([7, (1 << 40) - 1])
    before = model.huge(ids)
    before.sum().backward()
    optimizer.step()
    assert not before[0].any() and 0.7 < before[1].std() < 1.3
    torch.testing.assert_close(model.huge(ids), before - torch.tensor([[0], [0.5]]))
    assert type(model.tied.weight) is nn.Parameter and not model.tied.sparse
    with pytest.raises(ValueError, match="weight is on the meta device"):
        rf.distribute(nn.Linear(2, 2, device="meta"))


def test_a_table_with_no_size_stores_only_what_was_updated():
    bags = rf.EmbeddingBag(2, mode="sum", min_count=2)
    ids = torch.tensor([[-(2**63), 2**63 - 1, 5]])
    with pytest.raises(ValueError, match="rf.distribute"):
        bags(ids)
    _, optimizer = rf.distribute(bags, optim.SGD(bags.parameters(), lr=1))
    before = bags(ids.T).detach()
    for seen in [ids, ids[:, :2]]:
        bags(seen).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    state = rf.full_state_dict(bags)
    assert torch.equal(state["ids"], ids[0, :2]) and torch.equal(state["weight"], before[:2] - 1)


def test_a_job_comes_only_from_init():
    with pytest.raises(ValueError, match=r"call rf\.init\(\)"):
        rf.Job()


def test_a_forked_child_cannot_call_and_its_exit_harms_nothing(job):
    model, optimizer = trained()
    if (child := os.fork()) == 0:
        try:
            model(torch.tensor([1]))
        except rowferry.Error as error:
            os._exit(0 if "fork of rank 0" in str(error) else 2)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    optimizer.step()
    job.barrier()
