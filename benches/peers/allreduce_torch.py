"""Times an in-place f32 sum over torch.distributed, by the method of allreduce_mpi.c.

Prints one JSON line for each size.
"""

import argparse
import json
import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

MIB = 1 << 20
SIZES = [4096, 65536, MIB, 16 * MIB, 64 * MIB]
WARM_UP = 3


def measure(size: int, rank: int, ranks: int) -> dict[str, float]:
    calls = 1 if size >= MIB else 16
    samples = 15 if size >= 16 * MIB else 31
    pattern = (torch.arange(size // 4) & 7).float()
    data = torch.empty_like(pattern)
    seconds = []
    for _ in range(WARM_UP + samples):
        torch.add(pattern, rank + 1, out=data)
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(data)
        seconds.append((time.perf_counter() - start) / calls)
        dist.barrier()
    expected = (pattern + (ranks + 1) / 2) * float(ranks) ** calls
    correct = torch.tensor(int(torch.allclose(data, expected, rtol=1e-4)))
    dist.all_reduce(correct, dist.ReduceOp.MIN)
    slowest = torch.tensor(seconds[WARM_UP:], dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return {"bytes": size, "median_us": slowest.median().item() * 1e6, "correct": bool(correct)}


def run_rank(rank: int, ranks: int, backend: str, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=ranks)
    for size in SIZES:
        record = measure(size, rank, ranks)
        if rank == 0:
            print(json.dumps(record), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--backend", default="gloo")
    arguments = parser.parse_args()
    ranks = arguments.ranks
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        start_processes(run_rank, (ranks, arguments.backend, store), ranks, start_method="fork")
