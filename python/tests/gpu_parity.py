"""Runs the cases as a rank with a GPU, and has rank 0 compare them with one plain process."""

import ctypes
import os
import sys
from pathlib import Path

import cases
import torch

import rowferry.torch as rf
from rowferry.torch import _cuda

if __name__ == "__main__":
    job, is_simulated = rf.init(), "--simulated" in sys.argv
    if is_simulated:
        _cuda.holds, _cuda.gpu_and_stream = lambda _: True, lambda _: (job.rank, 0)
    else:
        cases.DEVICE = job.device
        assert cases.DEVICE.type == "cuda", "this rank has no GPU"
        # Everything must be ordered against a stream that is not the default one too.
        torch.cuda.set_stream(torch.cuda.Stream())
    torch.distributed.all_reduce(ranks := torch.ones(1, device=cases.DEVICE))
    assert ranks == job.size
    world = cases.Together(Path(sys.argv[1]))
    names = [name for name in cases.CASES if "data_loader" not in name]
    results = [cases.CASES[name](world) for name in names]
    if job.rank == 0:
        for name, result in zip(names, results, strict=True):
            expected = dict(cases.CASES[name](cases.Alone(job.size)))
            torch.testing.assert_close(result, expected, atol=1e-5, rtol=0, check_device=False)
        stand_in = is_simulated and ctypes.CDLL(os.environ["ROWFERRY_CUDA_LIBRARY"])
        count = (
            f", after {stand_in.stand_in_nccl_operations()} operations of NCCL" if stand_in else ""
        )
        print(f"{len(names)} cases match{count}")
