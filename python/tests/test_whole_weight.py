"""A table's weight acts like the tensor that it replaced."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.nn import functional

import rowferry.torch as rf
from rowferry.torch._tables.table import Table

pytestmark = pytest.mark.usefixtures("job")
IDS = torch.tensor([1, 4, 4])


def twins(make=lambda parameters: optim.Adam(parameters, 0.05, eps=1e-3)):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(7, 3, padding_idx=0), nn.Linear(3, 1))
    nn.init.normal_(plain[0].weight)
    ours = copy.deepcopy(plain)
    return (plain, make(plain.parameters())), rf.distribute(
        ours, make(ours.parameters()), tables="all"
    )


def step(model, optimizer, extra=lambda weight: 0, before_step=lambda parameters: None):
    optimizer.zero_grad()
    loss = model(IDS).square().sum() + extra(model[0].weight)
    loss.backward()
    found = before_step(list(model.parameters()))
    optimizer.step()
    return loss.detach(), found


def assert_train_alike(pairs, **loop):
    plain, ours = ([step(*pair, **loop) for _ in range(4)] for pair in pairs)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(pairs[1][0].state_dict(), pairs[0][0].state_dict())


PENALTIES = [
    lambda w: w.square().sum(),
    lambda w: torch.sum(0.1 * torch.square(w)),
    lambda w: torch.sum(torch.abs(w) * 0.1) + (w**2).mean(),
    lambda w: (w * w).sum() / 2 + torch.sum(0.1 * w * w) + (w * -2).abs().sum(),
    lambda w: (w.abs().pow(2) / 3).sum(),
    lambda w: w.norm(),
    lambda w: w.norm(2) ** 2 + torch.norm(w, p=1),
    lambda w: torch.linalg.vector_norm(w.view(-1)) + torch.linalg.norm(w),
    lambda w: w.detach().square().sum() + w.data.norm(torch.inf),
    lambda w: w[IDS - 2].sum() + w.index_select(0, IDS).square().sum(),
]


@pytest.mark.parametrize("penalty", PENALTIES)
def test_penalties_and_picks_of_rows_fetch_nothing_whole(penalty, monkeypatch):
    pairs = twins()
    with monkeypatch.context() as patch:
        patch.delattr(Table, "read")
        found = [step(*pairs[1], penalty) for _ in range(4)]
    torch.testing.assert_close(found, [step(*pairs[0], penalty) for _ in range(4)])
    torch.testing.assert_close(pairs[1][0].state_dict(), pairs[0][0].state_dict())


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, weight: weight * 2)
    backward = staticmethod(lambda context, gradient: gradient * 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: functional.linear(torch.ones(2, 3), w).softmax(1)[0, 2],
        lambda w: torch.matmul(w[1], w.transpose(0, 1)).sum(),
        lambda w: w[2:5].square().sum() + w[:, 1].norm(),
        lambda w: (w * w.detach()).sum() + (w * 3).norm() + (w / 2)[IDS].sum(),
        lambda w: w.square().sum(1).sqrt()[1:].mean() + w.norm(dim=1).sum(),
        lambda w: torch.linalg.norm(w, 2) + w.norm(torch.inf) + w.norm(3),
        lambda w: (w.square() * torch.arange(3)).mul_(2).sum(),
        lambda w: w.abs().add_(1).sum() + w.sum(),
        lambda w: torch.cat([w, w]).double().logsumexp(0).sum().float(),
        lambda w: Doubled.apply(w[:]).sum(),
        lambda w: w.detach().requires_grad_().square().sum(),
        lambda w: w[w[:, 0] > 0].sum(),
    ],
)
def test_any_other_use_of_the_whole_weight_is_right(use):
    assert_train_alike(twins(), extra=use)


@pytest.mark.parametrize("penalty", [lambda w: 0, PENALTIES[2]])
@pytest.mark.parametrize(
    "clip",
    [
        lambda p: nn.utils.clip_grad_norm_(p, 0.5),
        lambda p: nn.utils.clip_grad_norm_(p, 0.5, foreach=True),
        lambda p: nn.utils.clip_grad_norm_(p, 0.5, norm_type=1, error_if_nonfinite=True),
        lambda p: nn.utils.clip_grad_norm_(p, 0.1, norm_type="inf"),
        lambda p: [nn.utils.clip_grad_norm_(one, 0.2) for one in p],
        lambda p: nn.utils.clip_grad_value_(p, 0.1),
        lambda p: [nn.utils.clip_grad_value_(p, 0.2), nn.utils.clip_grad_norm_(p, 0.3)],
        lambda p: [nn.utils.clip_grad_norm_(p, 1.0), nn.utils.clip_grad_value_(p, 0.1)],
        lambda p: [p[0].grad.data.norm(), p[0].grad.mul_(-2).norm(1)],
    ],
)
def test_torchs_clipping_and_norms_of_the_gradient(clip, penalty):
    pairs = twins(lambda parameters: optim.SGD(parameters, 0.1, momentum=0.5, weight_decay=0.1))
    assert_train_alike(pairs, extra=penalty, before_step=clip)


def assign(weight):
    weight.data = torch.arange(21.0).view(7, 3)


@torch.no_grad()
def set_rows(weight):
    weight[IDS[:2]] = torch.ones(2, 3)
    weight[6] *= 2
    weight[:, 1].clamp_(max=0)
    weight /= 2


@pytest.mark.parametrize(
    "write",
    [
        nn.init.xavier_normal_,
        nn.init.kaiming_uniform_,
        nn.init.trunc_normal_,
        nn.init.orthogonal_,
        lambda w: nn.init.normal_(w.data, std=0.1),
        lambda w: nn.init.constant_(w[2], 0.5),
        lambda w: w.data[3:5].zero_(),
        lambda w: w.data.t()[1].fill_(2),
        lambda w: w.data.copy_(functional.normalize(w.data)),
        lambda w: torch._foreach_mul_([w.detach()], 0.5),
        assign,
        set_rows,
    ],
)
def test_a_write_reaches_the_rows_and_keeps_the_optimizers_state(write):
    pairs = twins()
    for model, optimizer in pairs:
        step(model, optimizer)
        torch.manual_seed(1)
        write(model[0].weight)
    assert_train_alike(pairs)


def test_views_follow_the_table_and_results_do_not():
    outcomes = []
    for model, optimizer in twins():
        weight = model[0].weight
        kept = [
            model.state_dict()["0.weight"],
            weight.data[4],
            weight.detach().abs(),
            weight.data.clone(),
        ]
        step(model, optimizer)
        with torch.inference_mode():
            kept += [weight.t().reshape(-1), weight.to(torch.float64), weight.square().sum()]
        outcomes.append(
            [*kept, torch.tensor(weight.detach().numpy()), torch.tensor(weight.tolist())]
        )
    torch.testing.assert_close(outcomes[1], outcomes[0])


def test_copies_and_files_have_plain_tensors(tmp_path):
    (plain, plain_optimizer), (ours, optimizer) = twins()
    step(plain, plain_optimizer)
    step(ours, optimizer)
    torch.save(ours.state_dict(), file := io.BytesIO())
    safetensors.torch.save_file(ours.state_dict(), tmp_path / "weights")
    pickled = pickle.dumps(ours)
    models = [copy.deepcopy(ours), pickle.loads(pickled)]
    states = [
        torch.load(io.BytesIO(file.getvalue())),
        safetensors.torch.load_file(tmp_path / "weights"),
        copy.deepcopy(ours.state_dict()),
    ]
    step(ours, optimizer)
    assert b"rowferry" not in pickled
    for state in [*states, *(model.state_dict() for model in models)]:
        assert type(state["0.weight"]) is torch.Tensor
        torch.testing.assert_close(dict(state), dict(plain.state_dict()))
    for model in models:
        torch.testing.assert_close(model(IDS), plain(IDS))


def test_a_table_that_cannot_be_fetched_is_refused_with_the_way_out():
    model = nn.ModuleList([nn.Embedding(1 << 40, 8, sparse=True, device="meta"), rf.Embedding(8)])
    _, optimizer = rf.distribute(model, optim.AdamW(model.parameters()))
    for table in model:
        for use in [copy.deepcopy, nn.init.ones_, lambda w: w @ torch.ones(8)]:
            with pytest.raises(ValueError, match="cannot be fetched whole.*rf.table"):
                use(table.weight)
        table(IDS).sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match="too large for a pass"):
        model[0].weight.norm()
    assert torch.equal(model[0].weight[4], model[0](IDS)[1])
    torch.testing.assert_close(model[1].weight.square().sum(), model[1](IDS[:2]).square().sum())
    assert not optimizer.state_dict()["state"]


def test_a_gradient_that_would_be_wrong_is_refused():
    _, (model, optimizer) = twins()
    with pytest.raises(ValueError, match=r"pass weight\[:\]"):
        Doubled.apply(model[0].weight).sum().backward()
    step(model, optimizer, PENALTIES[0])
    with pytest.raises(ValueError, match="weights that have changed"):
        optimizer.step()
    step(model, optimizer, before_step=lambda p: nn.utils.clip_grad_value_(p, 1))
    with pytest.raises(ValueError, match="was clamped"):
        model(IDS).sum().backward()
    optimizer.zero_grad()
    with pytest.raises(ValueError, match="read-only"):
        model[0].weight.detach().numpy()[0] = 1


def test_assigning_to_data_leaves_earlier_views_their_values():
    found = []
    for model, optimizer in twins():
        weight = model[0].weight
        live = weight.data
        weight.data = live
        step(model, optimizer)
        first_rows = weight.detach()[:2]
        backup, weight.data = weight.data, torch.zeros(7, 3)
        shadowed = model[0](IDS)
        backup[1].mul_(2)
        kept = [first_rows.clone(), live.clone(), backup.norm()]
        weight.data = backup
        step(model, optimizer)
        found.append([shadowed, *kept, weight.detach().clone()])
    torch.testing.assert_close(*found)


def test_a_tensor_that_takes_over_a_tables_memory_says_so():
    (plain, _), (ours, _) = twins()
    assert ours.share_memory() is ours
    plain[0].weight.data = ours[0].weight.data
    with pytest.raises(RuntimeError, match=r"points into .*0.weight.*clone"):
        plain(IDS)
    with pytest.raises(RuntimeError, match="points into"):
        ours[0].weight.detach().share_memory_()


def test_collectives_take_a_tables_weight(job):
    (plain, _), (ours, _) = twins()
    torch.distributed.broadcast(ours[0].weight.data, 0)
    torch.distributed.all_reduce(ours[0].weight.data)
    torch.testing.assert_close(job.allgather(ours[0].weight.data), plain[0].weight.data)


def test_a_load_with_no_optimizer_brings_no_state_whether_or_not_it_is_a_table(tmp_path):
    _, (trained, optimizer) = twins()
    step(trained, optimizer, extra=torch.sum)
    rf.save(tmp_path, trained)
    (plain, plain_optimizer), (ours, optimizer) = twins()
    plain.load_state_dict(rf.full_state_dict(trained))
    rf.load(tmp_path, ours)
    step(plain, plain_optimizer)
    step(ours, optimizer)
    torch.testing.assert_close(rf.full_state_dict(ours), dict(plain.state_dict()))


def test_saving_a_model_with_a_dropped_table_names_it(tmp_path):
    _, (ours, optimizer) = twins()
    rf.table(ours[0]).drop()
    with pytest.raises(ValueError, match=r"0.weight was dropped; take its module out"):
        rf.save(tmp_path, ours, optimizer)
