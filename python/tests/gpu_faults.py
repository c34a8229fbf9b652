"""Has a collective fail on real GPUs, for scripts/run-gpu-checks. Rank 1 causes the fault."""

import os
import signal
import sys
import time

import torch

import rowferry.torch as rf

if __name__ == "__main__":
    job = rf.init()
    fault = sys.argv[1]
    data = job.allreduce(torch.ones(1 << 20, device=job.device))
    assert float(data[0]) == job.size
    if job.rank == 1:
        # The hosts agree on the call, and this GPU then keeps the other waiting for 30 seconds.
        torch.cuda._sleep(0 if fault == "mismatched" else 60_000_000_000)
    job.allreduce(data[job.rank :] if fault == "mismatched" else data)
    if job.rank == 1 and fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    torch.cuda.synchronize()
    print(f"rank {job.rank} got its GPU back after {time.monotonic() - start:.1f} s", flush=True)
    job.barrier()
