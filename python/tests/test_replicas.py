"""A script with two replicas outlives a server, and loses no step with a rank."""

import re

import pytest
from support import PYTHON, rowferry_run, run, script

pytestmark = pytest.mark.launches
TRAIN = """
    import os, signal, sys
    import psutil
    from torch import nn

    job = rf.init()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5000, 4, sparse=True), nn.Linear(4, 1))
    model, optimizer = rf.distribute(model, torch.optim.Adagrad(model.parameters(), lr=0.1))
    folder, harms = sys.argv[1], sys.argv[2:]
    first = (rf.load(folder, model, optimizer, missing_ok=True) or {"step": 0})["step"]
    print("from step", first, flush=True)
    with rf.rescue(folder, model, optimizer):
        for step in range(first, 30):
            ids = (torch.arange(50) * (step + 1) + job.rank) % 5000
            optimizer.zero_grad()
            model(ids).sub(1).square().mean().backward()
            if f"server@{step}" in harms and job.rank == 0:
                children = psutil.Process().parent().children()
                next(it for it in children if it.cmdline()[-1] == "shard").kill()
            if f"{job.rank}@{step}" in harms and step > first:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
    print("result", [value.double().sum().item() for value in rf.full_state_dict(model).values()])
"""


def test_a_script_ends_with_the_same_weights_and_repeats_no_step(tmp_path):
    path = script(tmp_path, TRAIN)
    unbroken = run(*rowferry_run(2), path, tmp_path / "unbroken").stdout
    launcher = rowferry_run(2, "--replicas", "2", "--max-restarts", "2", python=PYTHON)
    broken = run(*launcher, path, tmp_path / "broken", "server@3", "1@10", "0@20")
    assert re.findall(r"\[0\] from step (\d+)", broken.stdout) == ["0", "10", "20"]
    assert "goes on with one copy" in broken.stderr
    assert "This rank has saved step 20" in broken.stderr
    [expected] = re.findall(r"\[0\] result.*", unbroken)
    assert expected in broken.stdout
