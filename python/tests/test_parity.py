"""Two and three ranks get the numbers of one plain PyTorch process, under every launcher."""

import shutil

import pytest
import torch
from parity import CASES, SingleProcess
from support import (
    FORKED_PYTHON,
    HERE,
    finish,
    free_port,
    mpirun,
    rowferry_run,
    run,
    start,
    torchrun,
)

pytestmark = pytest.mark.launches
SCRIPT = HERE / "parity_script.py"
# The last loads what two ranks have saved.
FEW = ["clipping", "uneven_step_counts", "forked_data_loader", "saved_and_loaded_at_another_size"]


def results(folder, size):
    return [torch.load(folder / f"{rank}-of-{size}.pt") for rank in range(size)]


def assert_matches(ranks, name):
    expected = CASES[name](SingleProcess(len(ranks)))
    torch.testing.assert_close(ranks[0][name], dict(expected), atol=1e-5, rtol=0)
    for other in ranks[1:]:
        assert all(torch.equal(value, ranks[0][name][key]) for key, value in other[name].items())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


@pytest.fixture(scope="module")
def jobs(folder):
    run(*rowferry_run(2), SCRIPT, folder)
    run(*rowferry_run(3, "--servers", "2", "--collective", "pserver"), SCRIPT, folder)
    return {size: results(folder, size) for size in (2, 3)}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", CASES)
def test_ranks_match_one_process(jobs, name, size):
    assert_matches(jobs[size], name)


@pytest.mark.parametrize("launcher", ["python", "mpirun over MPI", "torchrun on two nodes"])
@pytest.mark.slow
def test_under_other_launchers(launcher, tmp_path, folder, jobs):
    shutil.copytree(folder / "saved", tmp_path / "saved")
    size = 1 if launcher == "python" else 2
    if launcher == "python":
        run(FORKED_PYTHON, SCRIPT, tmp_path, *FEW)
    elif launcher == "mpirun over MPI":
        run("env", "ROWFERRY_COLLECTIVE=mpi", *mpirun(2), SCRIPT, tmp_path, *FEW)
    else:
        port = free_port()
        nodes = [torchrun(1, "--nnodes=2", f"--node-rank={node}", port=port) for node in (0, 1)]
        for node in [start(*node, SCRIPT, tmp_path, *FEW) for node in nodes]:
            finish(node)
    for name in FEW:
        assert_matches(results(tmp_path, size), name)
