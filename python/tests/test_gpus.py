"""The package's path for CUDA tensors, on the simulated GPUs of tests/support/gpu_simulator.cpp.

torch has no part in the simulation: CPU tensors pose as CUDA ones. `gpu_parity.py` runs the same
cases on real GPUs.
"""

import json
import re

import pytest
from support import FORKED_PYTHON, HERE, PYTHON, ROOT, rowferry_run, run, script

pytestmark = pytest.mark.launches


@pytest.fixture(scope="module")
def on_gpus():
    library = run(ROOT / "tests/support/gpu_simulator.sh").stdout.strip()
    simulated = [f"ROWFERRY_{name}_LIBRARY={library}" for name in ["CUDA", "NCCL", "NVRTC"]]
    return ["env", "--unset=CUDA_VISIBLE_DEVICES", "SIMULATOR_HOST_IS_GPU=1", *simulated]


def simulated_script(folder, text):
    start = f"""
        import sys
        sys.path.insert(0, {str(HERE)!r})
        from simulation import Simulator
        from torch import nn
        job = rf.init()
        simulator = Simulator(job.rank)
    """
    return script(folder, start.rstrip(" ") + text)


@pytest.mark.slow
def test_simulated_gpus_match_one_process(on_gpus, tmp_path):
    done = run(*on_gpus, *rowferry_run(2), HERE / "gpu_parity.py", tmp_path, "--simulated")
    assert "on GPUs: allreduce over NCCL" in done.stderr
    assert re.search(r"\d\d cases match, after [1-9]\d\d+ operations of NCCL", done.stdout), done


def test_waits_and_copies_do_not_grow_with_the_tables(on_gpus, tmp_path):
    path = simulated_script(
        tmp_path,
        """
        import json
        KINDS = ["uploads", "downloads", "waits", "launches"]

        def count(tables, is_collected):
            modules = {
                f"t{n}": (nn.EmbeddingBag if n % 2 else nn.Embedding)(50, 4, sparse=True)
                for n in range(tables)
            }
            model = rf.EmbeddingCollection(modules)
            _, optimizer = rf.distribute(model, torch.optim.SGD(model.parameters(), 0.1))
            ids = {name: torch.randint(2, (100, 5)) for name in modules}
            before = [simulator.count(kind) for kind in KINDS]
            rows = model(ids) if is_collected else {n: it(ids[n]) for n, it in modules.items()}
            sum(rows[name].sum() for name in modules).backward()
            optimizer.step()
            return {kind: simulator.count(kind) - old for kind, old in zip(KINDS, before)}

        counts = [count(tables, way) for way in (True, False) for tables in (2, 26)]
        if job.rank == 0:
            print(json.dumps(counts))
        """,
    )
    said = run(*on_gpus, *rowferry_run(2), path).stdout
    few, many, *separate = json.loads(said.removeprefix("[0] "))
    # Up go the rows, and the lists of each row's terms. The hot ids take a second launch to merge.
    assert few == many == {"uploads": 2, "downloads": 1, "waits": 1, "launches": 3}
    assert separate == [
        {"uploads": tables + 1, "downloads": 1, "waits": 1, "launches": tables + 2}
        for tables in (2, 26)
    ]


def test_gradients_that_another_stream_is_still_writing_are_waited_for(on_gpus, tmp_path):
    path = simulated_script(
        tmp_path,
        """
        side = simulator.new_stream()
        kept = []

        def write_late(gradient):
            simulator.stream = side
            kept.append(gradient.clone())
            simulator.copy_late(gradient.fill_(torch.nan), kept[-1])

        def go_back(*_):
            simulator.stream = 0

        model = nn.Sequential(nn.Embedding(3, 1, sparse=True), nn.Linear(1, 1, bias=False))
        model.append(nn.Linear(1, 1, bias=False))
        for weight in model.parameters():
            nn.init.constant_(weight, 2.0)
        # Hooks run in order, so rowferry's sees this gradient as the side stream's.
        model[2].weight.register_post_accumulate_grad_hook(lambda weight: write_late(weight.grad))
        _, optimizer = rf.distribute(model, torch.optim.SGD(model.parameters(), 0.125))
        model[2].weight.register_post_accumulate_grad_hook(go_back)
        (model(torch.tensor([1])) * (job.rank + 1)).backward()
        optimizer.step()
        assert [float(model[n].weight.grad) for n in (1, 2)] == [6.0, 6.0]

        optimizer.zero_grad()
        rows = [model[0](torch.tensor([number])) for number in (0, 2)]
        rows[0].register_hook(write_late)
        rows[0].grad_fn.register_hook(go_back)
        torch.autograd.backward(rows, [torch.ones(1, 1), torch.ones(1, 1)])
        optimizer.step()
        assert model[0](torch.arange(3)).flatten().tolist() == [1.875, 1.25, 1.875]
        """,
    )
    run(*on_gpus, *rowferry_run(2), path)


def test_the_backend_takes_gpu_tensors_through_nccl(on_gpus):
    done = run(*on_gpus, *rowferry_run(3), HERE / "gpu_backend.py", "--simulated")
    assert done.stdout.count("the backend's collectives are right") == 3


@pytest.mark.slow
def test_the_nvrtc_of_cuda_13_0_finds_its_built_ins():
    wheels = ROOT / ".venv/torchrec/lib"
    [library] = wheels.glob("python3*/site-packages/nvidia/cu13/lib/libnvrtc.so.13")
    said = run("env", f"ROWFERRY_NVRTC_LIBRARY={library}", PYTHON, "-m", "rowferry", "doctor")
    assert "13.0, which compiles the kernels" in said.stdout


def test_the_multi_gpu_example_says_that_it_runs_on_the_cpu():
    example = ROOT / "examples/multi_gpu/multi_gpu.py"
    said = run("env", "CUDA_VISIBLE_DEVICES=", FORKED_PYTHON, example).stdout
    assert "no GPU, and runs on the CPU" in said and float(said.split()[-1]) < 0.05
