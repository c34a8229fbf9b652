"""Jobs that are stopped by a signal, or started again by torchrun."""

import re
import signal

import pytest
from support import FORKED_PYTHON, PYTHON, ROOT, finish, free_port, rowferry_run, run, script, start

pytestmark = pytest.mark.launches


def test_torchrun_restarts_two_nodes_whose_counts_differ(tmp_path):
    path = script(
        tmp_path,
        f"""
        import os, pathlib, time
        rank = int(os.environ["RANK"])
        marks = pathlib.Path("{tmp_path}")
        attempt = len(list(marks.glob(f"started-{{rank}}-*")))
        (marks / f"started-{{rank}}-{{attempt}}").touch()
        job = rf.init(timeout=60, process_group=False)
        if attempt == 0 and rank == 1:
            # Rank 0 is by then waiting for this rank in a second rendezvous.
            time.sleep(1)
            os._exit(1)
        torch.distributed.init_process_group("rowferry")
        torch.distributed.all_reduce(total := job.allreduce(torch.ones(1)))
        print("attempt", attempt, "sum", int(total), os.environ["TORCHELASTIC_RESTART_COUNT"])
        """,
    )
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    flags = ["--nnodes=2", "--max-restarts=1", "--local-addr=127.0.0.1", *rendezvous]
    nodes = [start(FORKED_PYTHON, "-m", "torch.distributed.run", *flags, path) for _ in range(2)]
    said = sorted(finish(node).stdout for node in nodes)
    assert said == ["attempt 1 sum 4 0\n", "attempt 1 sum 4 1\n"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_manuals_recipe_saves_when_the_launcher_is_signalled(number, tmp_path):
    page = (ROOT / "docs/pytorch.md").read_text().split("### Saving on a signal")[1]
    recipe = re.search(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
    given = """
import itertools
job, model = rf.init(), torch.nn.Embedding(5, 1, sparse=True)
_, optimizer = rf.distribute(model, torch.optim.SGD(model.parameters(), lr=1))
loader = itertools.count()
def train_on(batch):
    model(torch.tensor(batch % 5)).backward()
    optimizer.step()
    if batch == 3:
        print("training", flush=True)
"""
    path = script(tmp_path, given + recipe + "print('stopped after', step)")
    job = start(*rowferry_run(2), path, cwd=tmp_path)
    assert "training" in job.stdout.readline()
    job.send_signal(number)
    done = finish(job, fails=True)
    first, second = map(int, re.findall(r"stopped after (\d+)", done.stdout))
    assert first == second and done.returncode == 128 + number
    saved = run(PYTHON, "-m", "rowferry", "inspect", tmp_path / "model").stdout
    assert f"step {first + 1}, full" in saved
