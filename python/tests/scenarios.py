"""Runs each scenario as a job of two ranks, and prints how each rank ended.

The ranks are forks, so that torch is imported once. They get only the variables that Kubeflow sets,
and so every scenario is also a start through a store that rank 0 hosts.
"""

import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from unittest.mock import patch

import psutil
import torch
import torch._dynamo  # The first optimizer of each rank would import it.
import torch.distributed as dist
from support import free_port
from torch import nn, optim
from torch.utils.data import DataLoader, DistributedSampler

import rowferry
import rowferry.torch as rf

# Each scenario with the error that it must end in on some rank, or None.
SCENARIOS = {}
ONE = torch.ones(1)


def scenario(error=None):
    def add(function):
        SCENARIOS[function.__name__] = function, error
        return function

    return add


def small(make=lambda parameters: optim.SGD(parameters, lr=0.1)):
    job = rf.init()
    model = nn.Sequential(nn.Linear(1, 1))
    return job, *rf.distribute(model, make(model.parameters()))


@scenario("1.weight came into its model after rf.distribute")
def a_layer_that_is_attached_later():
    _, model, _ = small()
    model.append(nn.Linear(1, 1, bias=False))(ONE).backward()
    optim.SGD(model[1].parameters()).step()


@scenario()
def a_layer_that_is_attached_later_and_distributed():
    job, model, _ = small()
    model[0] = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model[0].weight, job.rank)
    _, optimizer = rf.distribute(model[0], optim.SGD(model[0].parameters(), lr=1))
    model(ONE + 2 * job.rank).backward()
    optimizer.step()
    assert model[0].weight.item() == -2


@scenario("every rank must step the same optimizers, in the same order")
def the_optimizers_of_two_tables_in_another_order():
    job = rf.init()
    ids = torch.tensor([0])
    model = nn.ModuleList(nn.Embedding(1, 1, sparse=True) for _ in range(2))
    _, optimizers = rf.distribute(model, [optim.SGD(table.parameters()) for table in model])
    (model[0](ids) + model[1](ids)).sum().backward()
    optimizers[job.rank].step()
    optimizers[1 - job.rank].step()


@scenario("1.weight came into its model after rf.distribute")
def a_model_that_is_wrapped_with_a_new_head():
    _, model, _ = small()
    whole = nn.Sequential(model, nn.Linear(1, 1, bias=False))
    whole(ONE).backward()
    optim.SGD(whole[1].parameters()).step()


@scenario("0.bias differs between the ranks after step 32")
def a_rank_that_writes_to_its_weights():
    job, model, optimizer = small()
    for step in range(32):
        model(ONE).backward()
        if (step, job.rank) == (20, 1):
            model[0].bias.data += 0.1
        optimizer.step()
        optimizer.zero_grad()


@scenario("weight has max_norm")
def a_dense_embedding_that_renormalises_its_rows():
    rf.init()
    rf.distribute(nn.Embedding(2, 1, max_norm=1.0))


@scenario()
def an_optimizer_whose_state_is_sharded():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    job = rf.init()
    model = nn.Linear(1, 1)
    rf.distribute(model.apply(lambda module: [nn.init.zeros_(p) for p in module.parameters()]))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.SGD, lr=1)
    for _ in range(2):
        optimizer.zero_grad()
        model(ONE + 2 * job.rank).backward()
        optimizer.step()
    assert (model.weight.item(), model.bias.item()) == (-4, -2)


@scenario("this state has nothing for the rows of weight")
def an_earlier_state_of_a_tables_optimizer():
    rf.init()
    # A sized table's state would be in it.
    table = rf.Embedding(1)
    _, optimizer = rf.distribute(table, optim.SparseAdam(table.parameters()))
    earlier = optimizer.state_dict()
    table(torch.tensor(0)).backward()
    optimizer.step()
    try:
        optimizer.load_state_dict(optimizer.state_dict())
    except rowferry.Error as error:
        raise AssertionError("its present state was refused") from error
    optimizer.load_state_dict(earlier)


def resident_mib():
    return psutil.Process().memory_info().rss >> 20


@scenario()
def a_table_goes_once_all_ranks_have_dropped_its_model():
    job = rf.init()
    model = nn.Sequential(nn.Embedding(1 << 20, 32), nn.BatchNorm1d(32))
    optimizer = optim.Adam(model.parameters())
    rf.distribute(model, optimizer)
    model(torch.arange(4)).sum().backward()
    job.prefetch({model[0]: torch.arange(4)})
    optimizer.step()
    expected = model[0](torch.arange(9)).detach()
    full = resident_mib()
    if job.rank == 0:
        del model
    # The ranks must agree on a step while only some have the first model.
    _, other, other_optimizer = small()
    other(ONE).backward()
    other_optimizer.step()
    if job.rank == 1:
        assert torch.equal(model[0](torch.arange(9)), expected)
        del model
    # Each shard has half of 384 MiB.
    deadline = time.monotonic() + 20
    while resident_mib() > full - 150:
        assert time.monotonic() < deadline, f"{resident_mib()} MiB of {full} are left"
        time.sleep(0.05)
    job.barrier()


@scenario("0.weight is distributed already, so DDP cannot wrap")
def ddp_around_a_distributed_model():
    nn.parallel.DistributedDataParallel(small()[1])


@scenario("writing to weight")
def a_write_to_a_table_on_one_rank():
    job = rf.init()
    table, _ = rf.distribute(nn.Embedding(2, 1), tables="all")
    if job.rank == 0:
        nn.init.ones_(table.weight)
    job.barrier()


@scenario('cannot go with reduce="sum"')
def weights_for_a_summed_loss():
    job = rf.init()
    rf.distribute(nn.Linear(1, 1), reduce="sum")
    job.weight(3)


@scenario('with reduce="sum", a tensor that is assigned')
def an_assigned_gradient_of_a_summed_loss():
    rf.init()
    model = nn.Linear(1, 1, bias=False)
    _, optimizer = rf.distribute(model, optim.SGD(model.parameters()), reduce="sum")
    (model.weight.grad,) = torch.autograd.grad(model(ONE), [model.weight])
    assert model.weight.grad == 1
    optimizer.step()


@scenario()
def a_large_buffer_is_sent_only_when_it_has_changed():
    job, model, optimizer = small()
    model.register_buffer("features", torch.full([1 << 19], float(job.rank)))
    collectives = job._state.collectives
    sent = []
    broadcast = collectives.broadcast
    collectives.broadcast = lambda *arguments: (sent.append(step), broadcast(*arguments))
    for step in range(5):
        if (step, job.rank) == (2, 1):
            model.features[12345] = 7
        if (step, job.rank) == (3, 1):
            model.features.data += 1
        model(ONE).backward()
        optimizer.step()
        assert not model.features.any()
    assert sent == [0, 2, 3]


@scenario()
def a_finished_job_leaves_no_default_group():
    rf.init().finish()
    assert not dist.is_initialized()


@scenario()
def a_signal_to_a_loaders_worker_does_not_end_it():
    job = rf.init()
    loader = DataLoader(range(20), num_workers=1, collate_fn=lambda _: os.getpid())
    for worker in (batches := iter(loader)):
        # A process other than its rank sends these.
        subprocess.run(["sh", "-c", f"kill -TERM {worker}; kill -INT {worker}"], check=False)
    assert batches._num_yielded == 20
    worker = next(batches := iter(loader))
    os.kill(worker, signal.SIGTERM)
    batches._workers[0].join(10)
    assert batches._workers[0].exitcode == 0
    job.barrier()


@scenario()
def another_model_is_left_alone():
    job, model, optimizer = small()
    for step in range(2):
        with job.no_sync():
            model(ONE).backward()
        if job.rank == step:
            own = nn.Parameter(torch.zeros(1))
            (3 * own).backward()
            optim.SGD([own], lr=1).step()
            assert own.item() == -3
        optimizer.step()


@scenario(r"after 1 equal steps.*after 0 equal steps")
def a_rank_that_skips_a_step():
    job, model, optimizer = small()
    model(ONE).backward()
    if job.rank == 0:
        optimizer.step()
    model(ONE).backward()


@scenario(r"after 0 equal steps.*after 1 equal steps")
def a_rank_that_skips_a_backward():
    job, model, optimizer = small()
    for step in range(2):
        if (job.rank, step) != (1, 0):
            model(ONE).backward()
        optimizer.step()


@scenario("after 1 equal steps")
def a_rank_that_zeroes_before_its_step():
    job, model, optimizer = small()
    for _ in range(2):
        model(ONE).backward()
        if job.rank == 1:
            optimizer.zero_grad()
        optimizer.step()


@scenario()
def a_rank_that_zeroes_within_a_window_does_so_for_rows_and_dense_weights_alike():
    job = rf.init()
    pair = [
        nn.Embedding(1, 1, sparse=sparse, _weight=torch.zeros(1, 1)) for sparse in (True, False)
    ]
    model = nn.ModuleList(pair)
    _, optimizer = rf.distribute(model, optim.SGD(model.parameters(), lr=1))
    for x in [[2, 1], [10, 1]][job.rank]:
        if job.rank == 1:
            optimizer.zero_grad()
        sum(x * module(torch.tensor(0)) for module in model).backward()
    optimizer.step()
    assert [module(torch.tensor(0)).item() for module in model] == [-4, -4]


@scenario("after 1 equal steps")
def a_late_optimizer_with_another_rate_on_each_rank():
    job, model, _ = small(lambda _: None)
    optimizer = optim.SGD(model.parameters(), lr=1 + job.rank)
    for _ in range(2):
        model(ONE).backward()
        optimizer.step()


@scenario(r"rank 1 took no step with the Adam .* pass that optimizer to job\.join")
def a_late_optimizer_that_a_rank_never_used():
    job, model, _ = small(lambda _: None)
    optimizer = optim.Adam(model.parameters())
    with job.join():
        if job.rank == 0:
            model(ONE).backward()
            optimizer.step()


@scenario()
def a_late_optimizer_that_join_is_given():
    job, model, _ = small(lambda _: None)
    optimizer = optim.Adam(model.parameters())
    with job.join(optimizer):
        if job.rank == 0:
            model(ONE).backward()
            optimizer.step()
    assert optimizer.state[model[0].bias]["step"] == 1
    with job.join():
        for _ in range(1 + job.rank):
            model(ONE).backward()
            optimizer.step()
    assert optimizer.state[model[0].bias]["step"] == 3


@scenario("cannot step during backward")
def a_step_during_backward():
    _, model, optimizer = small()
    model[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    model(ONE).backward()


@scenario("from 3.0 to 1.0 while gradients from no_sync wait")
def a_weight_that_ends_within_its_window():
    job, model, _ = small()
    with job.weight(3), job.no_sync():
        model(ONE).backward()
    model(ONE).backward()


@scenario("rank 0 has weight 0, which would drop the gradient of an allgather")
def gathering_from_a_rank_that_does_not_count():
    job, model, _ = small()
    job.weight(job.rank)
    job.allgather(model(ONE)).sum().backward()


@scenario()
def tensors_stay_readable_after_a_failed_sum():
    job, model, _ = small()
    model(ONE).backward()
    # Rank 1 leaves after the gradient presence, as its gradients are about to be summed.
    if job.rank == 1:
        rf._gradients.bucket.Bucket.start = lambda *_: job.barrier()
    try:
        model(ONE).backward()
    except rowferry.Error:
        for tensor in (one for one in gc.get_objects() if type(one) is torch.Tensor):
            tensor.clone()
    else:
        raise AssertionError("the sum did not fail")


@scenario()
def the_default_group_is_the_job():
    job = rf.init()
    assert list(DistributedSampler(range(4), shuffle=False)) == [job.rank, job.rank + 2]
    assert os.environ["LOCAL_RANK"] == str(job.rank)
    dist.all_gather_object(names := [None, None], f"rank {job.rank}")
    assert names == ["rank 0", "rank 1"]
    for group in [None, dist.new_group([0, 1]), dist.new_group(backend="gloo")]:
        dist.all_reduce(total := ONE + job.rank, group=group)
        assert total == 3
    dist.destroy_process_group()
    assert job.allreduce(ONE.clone()) == 2


@scenario("barrier.*backward after 0 equal steps")
def a_call_of_torchs_against_a_backward():
    job, model, _ = small()
    if job.rank == 0:
        dist.barrier()
    else:
        model(ONE).backward()


@scenario()
def a_script_makes_its_own_group_first():
    dist.init_process_group("gloo")
    assert rf.init().size == 2 and dist.get_backend() == "gloo"


@scenario()
def a_script_makes_its_own_group_later():
    rf.init(process_group=False)
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    dist.barrier()


@scenario()
def a_rank_that_is_slow_to_read_the_store():
    if os.environ["RANK"] == "1":
        time.sleep = lambda _, sleep=time.sleep: sleep(0.3)
    assert rf.init().size == 2


@scenario()
def groups_of_ranks_that_take_themselves_to_be_on_two_hosts():
    for module in [rf._process.rendezvous, rf._default_group]:
        patch.object(module, "network_id", lambda: os.environ["RANK"]).start()
    rf.init()
    dist.all_reduce(total := ONE.clone(), group=dist.new_group([0, 1]))
    assert total == 2


def listening_addresses():
    sockets = psutil.Process().net_connections()
    return {one.laddr.ip for one in sockets if one.status == "LISTEN"}


@scenario()
def nothing_new_listens_beyond_loopback():
    os.environ.update(LOCAL_WORLD_SIZE="2", ROWFERRY_COLLECTIVE="pserver")
    rf.init()
    assert listening_addresses() == {"127.0.0.1"}


@scenario()
def only_the_first_rank_listens_where_memory_is_shared():
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    job = rf.init()
    assert listening_addresses() == ({"127.0.0.1"} if job.rank == 0 else set())


@scenario()
def ctrl_c_on_a_rank_that_is_done_stops_the_other():
    job, model, optimizer = small()
    with job.join():
        while not job.should_stop() and job.rank == 0:
            model(ONE).backward()
            optimizer.step()
        if job.rank == 1:
            os.kill(os.getpid(), signal.SIGINT)
    assert job.should_stop()
    job.finish()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def as_rank(function, rank, port, results):
    place = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, ROWFERRY_TIMEOUT="20")
    try:
        function()
        results.put("fine")
    except (rowferry.Error, AssertionError) as error:
        results.put(f"{type(error).__name__}: {error}")
        rf.init().finish()


def run(function):
    fork = multiprocessing.get_context("fork")
    port = free_port()
    results = fork.SimpleQueue()
    ranks = [fork.Process(target=as_rank, args=(function, r, port, results)) for r in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(40)
        process.kill()
    silence = f"no word; the statuses are {[process.exitcode for process in ranks]}"
    return [silence if results.empty() else results.get() for _ in ranks]


if __name__ == "__main__":
    print(json.dumps({name: run(SCENARIOS[name][0]) for name in sys.argv[1:] or SCENARIOS}))
