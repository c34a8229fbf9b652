"""The package's path for CUDA tensors, on the simulated GPUs of tests/support/gpu_simulator.cpp.

torch has no part in the simulation: CPU tensors pose as CUDA ones. `gpu_parity.py` runs the same
cases on real GPUs.
"""

import re

import pytest
from support import FORKED_PYTHON, HERE, ROOT, rowferry_run, run

pytestmark = pytest.mark.launches


@pytest.mark.slow
def test_simulated_gpus_match_one_process(tmp_path):
    library = run(ROOT / "tests/support/gpu_simulator.sh").stdout.strip()
    simulated = [f"ROWFERRY_{name}_LIBRARY={library}" for name in ["CUDA", "NCCL"]]
    settings = ["env", "--unset=CUDA_VISIBLE_DEVICES", "SIMULATOR_HOST_IS_GPU=1", *simulated]
    done = run(*settings, *rowferry_run(2), HERE / "gpu_parity.py", tmp_path, "--simulated")
    assert "on GPUs: allreduce over NCCL" in done.stderr
    assert re.search(r"\d\d cases match, after [1-9]\d\d+ operations of NCCL", done.stdout), done


def test_the_multi_gpu_example_says_that_it_runs_on_the_cpu():
    example = ROOT / "examples/multi_gpu/multi_gpu.py"
    said = run("env", "CUDA_VISIBLE_DEVICES=", FORKED_PYTHON, example).stdout
    assert "no GPU, and runs on the CPU" in said and float(said.split()[-1]) < 0.05
