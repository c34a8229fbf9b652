"""Whole jobs: collectives, the examples, the command, and how a job ends."""

import re
import signal
import time

import pytest
from support import (
    FORKED_PYTHON,
    PYTHON,
    ROOT,
    finish,
    mpirun,
    rowferry_run,
    run,
    script,
    start,
    torchrun,
)

pytestmark = pytest.mark.launches


def test_collectives_the_plan_and_a_mismatch(tmp_path):
    path = script(
        tmp_path,
        """
        job = rf.init()
        rank = job.rank
        for dtype in [torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.complex64]:
            strided = (torch.arange(6).view(2, 3) + rank).to(dtype).T
            assert job.allreduce(strided) is strided
            assert strided.T.flatten().tolist() == [1, 3, 5, 7, 9, 11]
        assert job.allreduce(torch.tensor(rank + 2.0), op="mean") == 2.5
        assert job.allreduce(torch.tensor([rank + 2]), op="product") == 6
        assert job.broadcast(torch.tensor([rank == 1]), root=1).item() is True
        assert job.allgather(torch.full((2 * rank, 1), 7)).tolist() == [[7], [7]]
        assert job.allgather(torch.tensor(rank)).tolist() == [0, 1]

        def refusal(call):
            try:
                call()
            except ValueError as error:
                print("refused:", error, flush=True)

        refusal(lambda: rf.distribute(torch.nn.Linear(2, 3 + rank)))
        model = torch.nn.Sequential(torch.nn.Embedding(4, 2, sparse=True), torch.nn.Linear(2, 4))
        model[1].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5 - rank / 4, momentum=0.5)
        if rank == 0:
            optimizer.state[model[1].bias]["momentum_buffer"] = torch.ones(4)
        rf.distribute(model, optimizer)
        assert optimizer.state[model[1].bias]["momentum_buffer"].sum() == 4
        optimizer.param_groups[0]["lr"] += rank
        refusal(model(torch.tensor([1])).sum().backward)
        """,
    )
    done = run(*rowferry_run(2), path, fails=True)
    assert done.stdout.count("rank 0 has weight [3, 2] of torch.float32, where rank 1") == 2
    assert re.search(r"refused: .*equal lr \w+ \[0.5\].*\[1.5\]", done.stdout), done
    assert re.search(r"0.weight +stays dense, because a Linear shares it", done.stderr), done


@pytest.mark.parametrize("launcher", [rowferry_run, mpirun, torchrun])
def test_an_exception_on_one_rank_ends_the_job_and_shows_its_traceback(launcher, tmp_path):
    path = script(
        tmp_path,
        """
        import time
        job = rf.init()
        job.barrier()
        if job.rank == 1:
            print(time.time(), flush=True)
            raise KeyError("out of cheese")
        time.sleep(600)
        """,
    )
    done = run(*launcher(2, python=PYTHON), path, fails=True)
    assert time.time() - float(done.stdout.split()[-1]) < 10
    assert 'raise KeyError("out of cheese")' in done.stderr and "Traceback" in done.stderr


@pytest.mark.parametrize("route", ["shm", "mpi"])
def test_a_blocking_call_lets_threads_run_and_obeys_ctrl_c(route, tmp_path):
    path = script(
        tmp_path,
        f"""
        import os, threading, time
        job = rf.init()
        if job.rank == 0:
            # Only a thread that gets the GIL during the barrier can send this.
            threading.Timer(0.5, os.kill, [os.getpid(), {signal.SIGINT}]).start()
            job.barrier()
        time.sleep(600)
        """,
    )
    done = run(*rowferry_run(2, "--collective", route), path, fails=True)
    assert "job.barrier()" in done.stderr and done.stderr.endswith(": KeyboardInterrupt\n"), done


def test_a_lone_rank_trains_on_after_interrupts_that_were_caught(tmp_path):
    path = script(
        tmp_path,
        """
        import random, signal
        rf.init()
        table = torch.nn.Embedding(1 << 19, 16)
        _, optimizer = rf.distribute(table, torch.optim.SGD(table.parameters(), 1))
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def step(ids):
            optimizer.zero_grad()
            table(ids).sum().backward()
            torch.nn.utils.clip_grad_norm_(table.parameters(), 1e9)
            optimizer.step()

        step(torch.tensor([1]))
        random.seed(0)
        for attempt in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.001, 0.15))
                while True:
                    step(torch.arange(1, 1 << (19 if attempt % 2 else 4)))
            except KeyboardInterrupt:
                # In plain torch too, an interrupt at the edge of a no_grad can leave this off.
                torch.set_grad_enabled(True)
            before = table(torch.tensor([0, 1])).detach()
            step(torch.tensor([0]))
            assert torch.equal(table(torch.tensor([0, 1])), before - torch.tensor([[1], [0]]))
        """,
    )
    run(FORKED_PYTHON, path)


@pytest.mark.parametrize(
    "failure",
    ["sys.exit('bad config')", "try: 1 / 0\n            finally: job.finish()"],
)
def test_other_ways_to_fail_end_the_job_too(failure, tmp_path):
    path = script(
        tmp_path,
        f"""
        import sys, time
        job = rf.init()
        try:
            sys.exit(3)
        except SystemExit:
            job.barrier()
        if job.rank == 1:
            {failure}
        time.sleep(600)
        """,
    )
    final_message = run(*rowferry_run(2), path, fails=True).stderr.splitlines()[-1]
    assert re.search("rank 1 on .*: (SystemExit: bad config|ZeroDivisionError)", final_message)


def test_ranks_from_mp_spawn_form_one_job_and_an_exception_ends_it(tmp_path):
    path = script(
        tmp_path,
        f"""
        import time
        def main(rank):
            store = "file://{tmp_path}/store"
            torch.distributed.init_process_group("rowferry", store, rank=rank, world_size=2)
            total = rf.init().allreduce(torch.tensor(rank + 1))
            time.sleep(600 * (1 - rank))
            raise KeyError(f"the sum is {{total}}")

        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
        """,
    )
    assert "KeyError: 'the sum is 3'" in run(FORKED_PYTHON, path, fails=True).stderr


def test_a_rank_that_ends_early_is_named(tmp_path):
    path = script(
        tmp_path,
        """
        job = rf.init()
        model, _ = rf.distribute(torch.nn.Linear(2, 1))
        for _ in range(3 - job.rank):
            model(torch.ones(2)).backward()
        """,
    )
    assert "rank 1 finished after" in run(*rowferry_run(2), path, fails=True).stderr


@pytest.mark.slow
def test_the_dlrm_example_learns_alike_on_one_rank_and_on_two():
    example = ROOT / "examples/dlrm/dlrm.py"
    outputs = [run(FORKED_PYTHON, example).stdout, run(*rowferry_run(2), example).stdout]
    alone, together = ([float(x) for x in re.findall(r"loss (\S+)", out)] for out in outputs)
    assert together == pytest.approx(alone, abs=0.02) and alone[-1] < 0.5


@pytest.mark.slow
def test_the_two_tower_example_resumes_on_fewer_ranks(tmp_path):
    example = [ROOT / "examples/two_tower/two_tower.py", "--out", tmp_path]
    run(*rowferry_run(2), *example, "--steps", "100")
    said = re.fullmatch(r"steps 101 to 150: .* (\d+)%\n", run(FORKED_PYTHON, *example).stdout)
    assert int(said[1]) > 90


def test_the_command_trains_without_importing_torch_and_obeys_ctrl_c():
    command = [PYTHON, "-X", "importtime", "-m", "rowferry", "train", "--demo", "--model", "lr"]
    done = run(*command, "-n", "2", "--servers", "1")
    assert "AUC" in done.stdout and "torch" not in done.stderr
    endless = start(*command, "--epochs", "100000")
    next(line for line in endless.stderr if "plan for" in line)
    endless.send_signal(signal.SIGINT)
    assert finish(endless, fails=True).returncode == -signal.SIGINT
