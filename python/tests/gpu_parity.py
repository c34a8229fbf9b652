"""Runs the cases as a rank with a GPU, and has rank 0 compare them with one plain process."""

import sys
from pathlib import Path

import torch
from parity import CASES, Distributed, SingleProcess, harness
from simulation import Simulator

import rowferry.torch as rf

if __name__ == "__main__":
    job = rf.init()
    is_simulated = "--simulated" in sys.argv
    if is_simulated:
        simulator = Simulator(job.rank)
    else:
        harness.DEVICE = job.device
        assert harness.DEVICE.type == "cuda", "this rank has no GPU"
        # Everything must be ordered against a stream that is not the default one too.
        torch.cuda.set_stream(torch.cuda.Stream())
    torch.distributed.all_reduce(ranks := torch.ones(1, device=harness.DEVICE))
    assert ranks == job.size
    world = Distributed(Path(sys.argv[1]))
    names = [name for name in CASES if "data_loader" not in name]
    results = [CASES[name](world) for name in names]
    if job.rank == 0:
        for name, result in zip(names, results, strict=True):
            expected = dict(CASES[name](SingleProcess(job.size)))
            torch.testing.assert_close(result, expected, atol=1e-5, rtol=0, check_device=False)
        count = ""
        if is_simulated:
            count = f", after {simulator.count('nccl_operations')} operations of NCCL"
        print(f"{len(names)} cases match{count}")
