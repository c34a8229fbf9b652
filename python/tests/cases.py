"""Training scripts that run unchanged in one plain PyTorch process and as the ranks of a job.

Each takes a world, which is `Alone` or `Together`, and returns tensors that must agree.
"""

import contextlib
import sys
from functools import partial
from pathlib import Path

import random_loops
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import rowferry.torch as rf

STEPS, BATCH = 10, 12
DEVICE = torch.device("cpu")


class Alone:
    """Plain PyTorch on the batches that `size` ranks would have, joined."""

    def __init__(self, size, folder=None):
        self.size, self.ranks, self.folder = size, range(size), folder

    def distribute(self, model, optimizer):
        pass

    def clip(self, model, most):
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        norm = torch.cat([gradient.to_dense().flatten() for gradient in gradients]).norm()
        for gradient in gradients:
            gradient.mul_(min(1.0, most / (float(norm) + 1e-6)))
        return norm

    def state(self, model):
        return model.state_dict()

    def gathered(self, parts):
        return torch.cat(parts)

    def anything(self, *_):
        return contextlib.nullcontext()

    no_sync = join = weight = prefetch = anything

    def save_and_reload(self, model, optimizer):
        pass


class Together:
    def __init__(self, folder):
        job, self.folder = rf.init(), folder
        self.size, self.ranks = job.size, [job.rank]
        self.no_sync, self.join, self.weight = job.no_sync, job.join, job.weight
        self.prefetch, self.clip, self.state = job.prefetch, rf.clip_grad_norm_, rf.full_state_dict

    def gathered(self, parts):
        return rf.init().allgather(*parts)

    def distribute(self, model, optimizer):
        if self.ranks != [0]:
            with torch.no_grad():
                for tensor in [*model.parameters(), *model.buffers()]:
                    tensor.add_(1)
        assert rf.distribute(model, optimizer) == (model, optimizer)

    def save_and_reload(self, model, optimizer):
        """The first job saves. A later one loads that in place of what it has, which is wrong."""
        if self.folder.joinpath("saved").exists():
            train(self, model, [optimizer], steps=[77])
            assert rf.load(self.folder / "saved", model, optimizer) == {"at": 5}
        else:
            rf.save(self.folder / "saved", model, optimizer, extra={"at": 5})


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.items = nn.Embedding(30, 4, sparse=True, padding_idx=3)
        self.tags = nn.EmbeddingBag(2000, 4, mode="mean", sparse=True)
        self.rare = nn.Embedding(9, 4, sparse=True)
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.side, self.never = nn.Linear(4, 4), nn.Linear(2, 2)
        self.register_buffer("shift", torch.full([4], 0.25))
        self.to(DEVICE)

    def forward(self, ids, more=0):
        return self.mlp(self.items(ids[:, 0] % 30) + self.tags(ids * 41) + self.shift + more)[:, 0]

    def tables(self):
        return [self.items.weight, self.tags.weight, self.rare.weight]

    def dense(self):
        return [*self.mlp.parameters(), *self.side.parameters(), *self.never.parameters()]


def batch(step, rank, size):
    random = torch.Generator().manual_seed(step)
    ids, targets = (
        torch.randint(40, (BATCH, 3), generator=random),
        torch.randn(BATCH, generator=random),
    )
    return ids[rank::size].to(DEVICE), targets[rank::size].to(DEVICE)


def plain_loss(model, ids, targets, rank, step):
    return (model(ids) - targets).square().mean()


def loss_of(world, model, step, loss=plain_loss):
    parts = [loss(model, *batch(step, rank, world.size), rank, step) for rank in world.ranks]
    return sum(parts) / len(parts)


def advance(optimizers, **options):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad(**options)


def train(world, model, optimizers, loss=plain_loss, steps=range(STEPS), **options):
    for step in steps:
        loss_of(world, model, step, loss).backward()
        advance(optimizers, **options)
    return world.state(model)


def adagrad(parameters):
    return optim.Adagrad(parameters, lr=0.1, lr_decay=0.05, initial_accumulator_value=0.01)


def one_optimizer(world, make=adagrad, model=None):
    model = model or Model()
    optimizer = make(model.parameters())
    world.distribute(model, optimizer)
    return model, optimizer


def two_optimizers(world):
    model = Model()
    optimizers = [optim.SparseAdam(model.tables(), 0.02, eps=1e-4), optim.Adam(model.dense(), 0.02)]
    world.distribute(model, optimizers)
    return model, optimizers


CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def random_loop(seed, world):
    return random_loops.run(world, seed, DEVICE)


# They come first, since the end of each `join` copies all models so far.
for seed in range(4):
    CASES[f"random_loops_{seed}"] = partial(random_loop, seed)


def by_rule(make, world):
    model, optimizer = one_optimizer(world, make)
    return train(world, model, [optimizer])


for name, make in {
    "sgd": partial(optim.SGD, lr=0.1),
    "sgd_maximizing": partial(optim.SGD, lr=0.01, maximize=True),
    "adagrad": adagrad,
    "rowwise_adagrad": partial(rf.RowwiseAdagrad, lr=0.05, lr_decay=0.1, eps=1e-4),
    "ftrl": partial(rf.FTRL, lr=0.5, l1=0.001, l2=0.01, beta=0.1),
}.items():
    CASES[name] = partial(by_rule, make)


@case
def sparse_adam(world):
    return train(world, *two_optimizers(world))


@case
def scheduler(world):
    model, optimizer = one_optimizer(world)
    schedule = optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)
    for step in range(STEPS):
        train(world, model, [optimizer], steps=[step])
        schedule.step()
    return world.state(model)


@case
def accumulation(world):
    model, optimizer = one_optimizer(world)
    for step in range(STEPS):
        for part in range(3):
            # Every mix of synced and unsynced parts, also with the last one unsynced.
            with world.no_sync() if step >> part & 1 else contextlib.nullcontext():
                (loss_of(world, model, 3 * step + part, sometimes_more) / 3).backward()
        advance([optimizer])
    return world.state(model)


@case
def clipping(world):
    (model, optimizers), norms = two_optimizers(world), []
    for step in range(STEPS):
        loss_of(world, model, step).backward()
        norms.append(world.clip(model, 0.5 if step % 3 else 50))
        if step == 4:
            model.zero_grad()
        if step in (4, 5):
            loss_of(world, model, 50).backward()
        if step == 7:
            optimizers[0].param_groups[0]["lr"] = 0.05
        advance(optimizers)
    assert sum(norm > 0.5 for norm in norms) > 5
    return {**world.state(model), "norms": torch.stack(norms)}


@case
def scaler_with_an_overflow_in_one_ranks_rows(world):
    def loss(model, ids, targets, rank, step):
        rare = model.rare(ids[:, 1] % 9)
        if (rank, step) in [(1, 3), (0, 6)]:
            rare.register_hook(lambda gradient: gradient * torch.inf)
        return (model(ids, rare) - targets).square().mean()

    model, optimizer = one_optimizer(world)
    scaler = torch.amp.GradScaler(DEVICE.type, growth_interval=2)
    for step in range(STEPS):
        scaler.scale(loss_of(world, model, step, loss)).backward()
        if DEVICE.type == "cuda":
            # The scale then reaches the host late.
            torch.cuda._sleep(50_000_000)
        if step > 4:
            scaler.unscale_(optimizer)
            world.clip(model, 0.7)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 65536 * 2**3 / 2**2
    return world.state(model)


@case
def a_table_used_twice(world):
    def loss(model, ids, targets, rank, step):
        return (model(ids, model.items(ids[:, 1:] % 30).sum(1)) - targets).square().mean()

    return train(world, *two_optimizers(world), loss)


def sometimes_more(model, ids, targets, rank, step):
    more = model.side(model.rare(ids[:, 1] % 9)) if rank == 1 and step % 3 != 1 else 0
    return (model(ids, more) - targets).square().mean()


@case
def a_table_and_a_layer_used_by_one_rank_in_some_steps(world):
    model, optimizers = two_optimizers(world)
    for step in range(STEPS):
        loss_of(world, model, step, sometimes_more).backward()
        is_unused = [p.grad is None for p in (model.never.bias, model.side.bias, model.rare.weight)]
        assert is_unused == [True, step % 3 == 1, step % 3 == 1]
        advance(optimizers)
    return world.state(model)


@case
def gradients_that_are_zeroed_in_place(world):
    return train(world, *two_optimizers(world), sometimes_more, set_to_none=False)


@case
def two_optimizers_in_turn(world):
    model = Model()
    first = adagrad([model.items.weight, *model.mlp[0].parameters()])
    second = optim.SGD([model.tags.weight, *model.mlp[2].parameters()], lr=0.05)
    world.distribute(model, [first, second])
    for step in range(2 * STEPS):
        # The other optimizer's gradients are not zeroed, and so add up over two steps.
        train(world, model, [(first, second)[step % 2]], steps=[step])
    return world.state(model)


@case
def two_models_in_one_backward(world):
    (left, first), (right, second) = one_optimizer(world), one_optimizer(world)

    def loss(_, ids, targets, rank, step):
        other = right(ids.flip(1)) if rank == step % 3 else 0
        return (left(ids) + other - targets).square().mean()

    state = train(world, left, [first, second], loss)
    return state | {f"right.{key}": value for key, value in world.state(right).items()}


@case
def uneven_batches(world):
    model, optimizer = one_optimizer(world)
    for step in range(STEPS):
        ids, targets = batch(step, 0, 1)
        cuts = [0, step, *[step + 1] * (world.size - 2), BATCH]
        own = slice(cuts[world.ranks[0]], cuts[world.ranks[-1] + 1])
        world.weight(len(ids[own]))
        plain_loss(model, ids[own], targets[own], 0, step).backward()
        advance([optimizer])
    world.weight(1)
    return world.state(model)


@case
def uneven_step_counts(world):
    model, optimizers = two_optimizers(world)
    schedule = optim.lr_scheduler.StepLR(optimizers[0], 4, gamma=0.5)
    for last_steps in [(4, 10, 7), (3, 0, 1)]:
        with world.join(schedule):
            for step in range(max(last_steps[rank] for rank in world.ranks)):
                ranks = [rank for rank in world.ranks if step < last_steps[rank]]
                parts = [plain_loss(model, *batch(step, r, world.size), r, step) for r in ranks]
                (sum(parts) / len(parts)).backward()
                if step % 2:
                    world.clip(model, 0.5)
                advance(optimizers)
                schedule.step()
    return world.state(model)


@case
def an_optimizer_that_distribute_never_saw(world):
    model = Model()
    first = adagrad(model.tables())
    world.distribute(model, first)
    late = optim.Adam(model.dense(), 0.02)
    for last_steps in [(2, 5, 3), (4, 1, 2)]:
        with world.join():
            for step in range(max(last_steps[rank] for rank in world.ranks)):
                ranks = [rank for rank in world.ranks if step < last_steps[rank]]
                parts = [plain_loss(model, *batch(step, r, world.size), r, step) for r in ranks]
                with world.no_sync():
                    (sum(parts) / len(parts)).backward()
                advance([late, first])
    return world.state(model)


@case
def gradients_that_are_assigned_or_made_in_an_unsynced_closure(world):
    model = Model()
    world.distribute(model, None)
    for table in model.tables():
        table.requires_grad_(False)
    used = list(model.mlp.parameters())
    optimizer = optim.SGD(used, 0.1, momentum=0.5)
    for step in range(STEPS):
        gradients = torch.autograd.grad(loss_of(world, model, step), used)
        for parameter, gradient in zip(used, gradients, strict=True):
            parameter.grad = gradient
        advance([optimizer])
        with world.no_sync():
            optimizer.step(lambda step=step: loss_of(world, model, 50 + step).backward())
    return world.state(model)


@case
def gradients_from_before_distribute_and_hooks_around_the_step(world):
    model = Model()
    optimizer = optim.SGD(model.parameters(), 0.1)
    loss_of(world, model, 50).backward()
    world.distribute(model, optimizer)

    def clip(*_):
        world.clip(model, 0.5)

    optimizer.register_step_pre_hook(clip)
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    for step in range(STEPS):
        optimizer.step()
        loss_of(world, model, step).backward()
    return world.state(model)


@case
def a_line_search(world):
    torch.manual_seed(0)
    model = nn.Linear(3, 1).double().to(DEVICE)
    make = partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    model, optimizer = one_optimizer(world, make, model)

    def loss(model, ids, targets, rank, step):
        return (model(ids.double() / 9)[:, 0] - targets).cosh().mean()

    def closure():
        optimizer.zero_grad()
        (value := loss_of(world, model, 0, loss)).backward()
        return value.detach()

    return {"loss": optimizer.step(closure), **world.state(model)}


@case
def ranks_that_skip_reentrantly_checkpointed_layers_in_turn(world):
    def loss(model, ids, targets, rank, step):
        x = model.rare(ids[:, 1] % 9)
        for layer in [model.side, nn.Tanh(), model.side][: (rank + step) % 4]:
            x = checkpoint(layer, x, use_reentrant=True)
        return (checkpoint(model, ids, x, use_reentrant=True) - targets).square().mean()

    model, optimizer = one_optimizer(world)
    return train(world, model, [optimizer], loss)


def uneven_parts(world, step):
    """The rows of a batch that each of this world's ranks has. Rank 0 has none in step 0."""
    cuts = [0, step, *[step + 1] * (world.size - 2), BATCH]
    return [slice(cuts[rank], cuts[rank + 1]) for rank in world.ranks]


@case
def negatives_from_all_ranks(world):
    model, optimizer = one_optimizer(world, partial(optim.SGD, lr=0.1))
    for step in range(STEPS):
        (ids, _), parts = batch(step, 0, 1), uneven_parts(world, step)
        own = torch.cat([torch.arange(BATCH, device=DEVICE)[part] for part in parts])
        items = world.gathered([model.side(model.items(ids[part, 0] % 30)) for part in parts])
        scores = model.rare(ids[own, 1] % 9) @ items.T
        with world.weight(len(own)):
            nn.functional.cross_entropy(scores, own).backward()
        advance([optimizer])
    return world.state(model)


class NormAndTanh(nn.SyncBatchNorm):
    def forward(self, input):
        return super().forward(input).tanh()


@case
def sync_batch_norm(world):
    model, is_plain = Model(), isinstance(world, Alone)
    model.mlp[1] = nn.Sequential(nn.BatchNorm1d(8), nn.Tanh()) if is_plain else NormAndTanh(8)
    model.norm = (nn.BatchNorm2d if is_plain else nn.SyncBatchNorm)(2, momentum=None, affine=False)
    model, optimizer = one_optimizer(world, partial(optim.SGD, lr=0.05), model.to(DEVICE))
    with world.join():
        for step in range(STEPS):
            parts = dict(zip(world.ranks, uneven_parts(world, step), strict=True))
            parts = [part for rank, part in parts.items() if rank > 0 or step < 7]
            if not parts:
                break
            ids, targets = (whole[parts[0].start : parts[-1].stop] for whole in batch(step, 0, 1))
            more = model.norm(model.rare(ids[:, 1] % 9).view(-1, 2, 2, 1) + 5).flatten(1)
            with world.weight(len(ids)):
                (model(ids, more) - targets).square().mean().backward()
            advance([optimizer])
    state = {key.replace("mlp.1.0.", "mlp.1."): v for key, v in world.state(model).items()}
    return {**state, "scores": model.eval()(batch(99, 0, 1)[0]).detach()}


@case
def buffers_follow_rank_0(world):
    model = Model()
    model.norm = nn.BatchNorm1d(4).to(DEVICE)
    model, optimizer = one_optimizer(world, model=model)

    def loss(model, ids, targets, rank, step):
        rows, norm = model.rare(ids[:, 1] % 9), model.norm
        if rank > 0 and isinstance(world, Alone):
            more = nn.functional.batch_norm(rows, None, None, norm.weight, norm.bias, training=True)
        else:
            more = norm(rows)
            norm.num_batches_tracked = norm.num_batches_tracked + rank
        return (model(ids, more) - targets).square().mean()

    return train(world, model, [optimizer], loss)


def from_plain_state(make, is_loaded_first, world):
    old = Model()
    old_optimizer = make(old.tables())
    train(Alone(1), old, [old_optimizer], steps=range(50, 54))
    model = Model()
    optimizer = make(model.tables())
    if is_loaded_first:
        optimizer.load_state_dict(old_optimizer.state_dict())
    world.distribute(model, optimizer)
    if not is_loaded_first:
        train(world, model, [optimizer], steps=[60])
        optimizer.load_state_dict(old_optimizer.state_dict())
    return train(world, model, [optimizer], steps=range(4))


for name, make, is_loaded_first in [
    ("adagrad", adagrad, False),
    ("sparse_adam", partial(optim.SparseAdam, lr=0.02, eps=1e-4), True),
    ("rowwise_adagrad", partial(rf.RowwiseAdagrad, lr=0.05, lr_decay=0.1, eps=1e-4), True),
    ("ftrl", partial(rf.FTRL, lr=0.5), False),
]:
    CASES[f"state_of_plain_{name}"] = partial(from_plain_state, make, is_loaded_first)


@case
def ftrl_with_a_warm_up_from_0(world):
    model = Model()
    optimizer = rf.FTRL(model.parameters(), lr=0.5)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step % 4 / 3)
    world.distribute(model, optimizer)
    for step in range(STEPS):
        before = {key: value.clone() for key, value in world.state(model).items()}
        loss_of(world, model, step).backward()
        world.clip(model, 0.5)
        advance([optimizer])
        if step % 4 == 0:
            torch.testing.assert_close(dict(world.state(model)), before, atol=0, rtol=0)
        schedule.step()
    return world.state(model)


@case
def evaluation_on_rank_0_alone(world):
    model, optimizer = one_optimizer(world)
    for step in range(STEPS):
        train(world, model, [optimizer], steps=[step])
        if 0 in world.ranks:
            with torch.no_grad():
                score = model(batch(99, 0, 1)[0])
            assert torch.equal(model.eval()(batch(99, 0, 1)[0]), score)
            model.train()
    return {**world.state(model), **({"rank 0's score": score} if 0 in world.ranks else {})}


@case
def prefetching_early_late_and_wrongly(world):
    model, optimizer = one_optimizer(world)

    def wish(step):
        ids, _ = batch(step, world.ranks[0], world.size)
        world.prefetch({model.items: ids[:, 0] % 30, model.tags: [ids * 41, ids]})

    for step in range(STEPS):
        wish([step, step + 1, step + 2, 1000][step % 4])
        loss_of(world, model, step).backward()
        wish(step + 1)
        if step % 3 == 0:
            world.clip(model, 0.5)
        advance([optimizer])
    return world.state(model)


@case
def closures_and_reentrant_checkpointing(world):
    def loss(model, ids, targets, rank, step):
        inner = checkpoint(model.side, model.side(model.rare(ids[:, 1] % 9)), use_reentrant=True)
        return (model(ids, inner) - targets).square().mean()

    model, optimizer = one_optimizer(world)
    for step in range(STEPS):
        optimizer.zero_grad()
        optimizer.step(lambda step=step: loss_of(world, model, step, loss).backward())
    return world.state(model)


@case
def shared_tied_and_frozen_weights(world):
    model = Model()
    model.again, model.out = nn.EmbeddingBag(30, 4, sparse=True), nn.Linear(4, 9)
    model.to(DEVICE)
    model.again.weight, model.out.weight = model.items.weight, model.rare.weight
    optimizer = adagrad([p for p in model.parameters() if p is not model.tags.weight])
    model.out.bias.requires_grad_(False)
    world.distribute(model, optimizer)

    def loss(model, ids, targets, rank, step):
        more = model.again(ids % 30) + model.out(model.rare(ids[:, 1] % 9))[:, :4] / 4
        return (model(ids, more) - targets).square().mean()

    train(world, model, [optimizer], loss, range(4))
    model.out.bias.requires_grad_(True)
    model.items.weight.requires_grad_(False)
    return train(world, model, [optimizer], loss, range(4, STEPS))


@case
def dense_weights_of_other_types_and_in_many_buckets(world):
    model = Model()
    model.side.double()
    model.wide = nn.ParameterList(torch.randn(700_000) for _ in range(3)).to(DEVICE)
    model, optimizer = one_optimizer(world, model=model)

    def loss(model, ids, targets, rank, step):
        more = model.side(model.rare(ids[:, 1] % 9).double()).float()
        wide = model.wide[(rank + step) % 3][ids[:, 2] * 17_000]
        return (model(ids, more) + wide - targets).square().mean()

    return train(world, model, [optimizer], loss)


@case
def layers_that_move_after_distribute_and_ids_that_stay(world):
    is_late = isinstance(world, Together)
    model = Model().cpu() if is_late else Model()
    model, optimizer = one_optimizer(world, model=model)
    model.to(DEVICE).side.double()
    for state in (optimizer.state[parameter] for parameter in model.side.parameters()):
        state["sum"] = state["sum"].double()
    assert model.items.weight.cpu() is not None and next(model.parameters()).device == DEVICE

    def loss(model, ids, targets, rank, step):
        ids = ids.cpu() if is_late else ids
        more = model.side(model.rare(ids[:, 1] % 9).double()).float()
        return (model(ids, more) - targets).square().mean()

    return train(world, model, [optimizer], loss)


@case
def weights_of_16_bits(world):
    model = Model()
    ones = torch.ones(41, device=DEVICE)
    model.narrow = nn.ParameterList([ones.half(), ones.bfloat16()])
    model, optimizer = one_optimizer(world, partial(optim.SGD, lr=0.125), model)
    for step in range(STEPS):
        # These gradients and their mean are whole numbers, so nothing is rounded.
        slope = sum(2 * rank - step for rank in world.ranks) / len(world.ranks)
        (
            loss_of(world, model, step) + sum(p.float().sum() * slope for p in model.narrow)
        ).backward()
        advance([optimizer])
    return world.state(model)


class Batches:
    def __init__(self, world):
        self.size, self.ranks, self.is_in_job = world.size, world.ranks, isinstance(world, Together)

    def __len__(self):
        return STEPS

    def __getitem__(self, step):
        if self.is_in_job:
            job = rf.init()
            assert ([job.rank], job.size) == (self.ranks, self.size)
            try:
                job.barrier()
                raise AssertionError("a DataLoader worker took part in a collective")
            except ValueError as error:
                assert f"child of rank {job.rank}" in str(error)
        return [batch(step, rank, self.size) for rank in self.ranks]


def by_loader(method, world):
    model, optimizer = one_optimizer(world)
    workers = {"num_workers": 1, "multiprocessing_context": method}
    options = workers if isinstance(world, Together) else {}
    for parts in DataLoader(Batches(world), batch_size=None, **options):
        (sum(plain_loss(model, *part, 0, 0) for part in parts) / len(parts)).backward()
        advance([optimizer])
    return world.state(model)


CASES["forked_data_loader"] = partial(by_loader, "fork")
CASES["spawned_data_loader"] = partial(by_loader, "spawn")


@case
def saved_and_loaded_at_another_size(world):
    model, optimizer = one_optimizer(world)
    train(world, model, [optimizer], steps=range(5))
    world.save_and_reload(model, optimizer)
    return train(world, model, [optimizer], steps=range(5, STEPS))


if __name__ == "__main__":
    world = Together(Path(sys.argv[1]))
    results = {name: CASES[name](world) for name in sys.argv[2:] or CASES}
    torch.save(results, world.folder / f"{world.ranks[0]}-of-{world.size}.pt")
