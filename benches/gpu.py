"""Times rowferry beside plain PyTorch on GPUs, in the same processes. Prints JSON lines.

Both benches/all.py and scripts/run-gpu-checks start it.

dlrm       one rank: a step of examples/dlrm with the MLPs on the GPU and the rows on the host,
           beside PyTorch with its tables on the host and with them in GPU memory
allreduce  under torchrun, one rank a GPU: an f32 sum, beside torch.distributed on NCCL
"""

import argparse
import json
import runpy
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import rowferry.torch as rf

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "dlrm" / "dlrm.py"))
ROUNDS = 5
CALLS = 20


def run_interleaved(device: torch.device, *calls: Callable[[], object]) -> list[float]:
    """Each call's median time in ms. The first round warms up."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + ROUNDS):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            if device.type == "cuda":
                torch.cuda.synchronize()
            own.append((time.perf_counter() - start) / CALLS * 1e3)
    return [median(own[1:]) for own in times]


def report(job: rf.Job, case: str, pytorch_ms: float, rowferry_ms: float) -> None:
    if job.rank == 0:
        times = {"pytorch_ms": round(pytorch_ms, 4), "rowferry_ms": round(rowferry_ms, 4)}
        print(json.dumps({"case": case, "device": job.device.type, **times}), flush=True)


class Collected(nn.Module):
    """The example's model, with its tables in a collection."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tables = rf.EmbeddingCollection({str(n): it for n, it in enumerate(model.tables)})
        self.bottom, self.top, self.pairs = model.bottom, model.top, model.pairs

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        bottom = self.bottom(numbers)
        rows = self.tables(by_name(ids)).values()
        vectors = torch.cat([bottom, rows], dim=1).unflatten(1, (len(ids) + 1, -1))
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([bottom, products], dim=1))
        return logits.squeeze(1)


def by_name(ids: Tensor) -> dict[str, Tensor]:
    return {str(number): column for number, column in enumerate(ids)}


def trainer(job: rf.Job, rows: int, batch: int, way: str) -> Callable[[], None]:
    torch.manual_seed(0)
    device = job.device
    model = EXAMPLE["DLRM"](rows)
    for part in [model] if way == "in GPU memory" else [model.bottom, model.top]:
        part.to(device)
    model.pairs = model.pairs.to(device)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.02, initial_accumulator_value=1e-6)
    # Log-uniform ranks are close to a Zipf law. The multiplier scatters them over the table.
    ranks = (rows ** torch.rand(64, len(model.tables), batch, dtype=torch.float64)).long()
    batches: Iterator[Tensor] = cycle(ranks * 2_654_435_761 % rows)
    if way == "rowferry":
        model, _ = rf.distribute(Collected(model), optimizer)
        model.to(device)
        batches = iter(job.batches(batches, ids=lambda ids: {model.tables: by_name(ids)}))
    elif way == "in GPU memory":
        batches = (ids.to(device) for ids in batches)
    else:
        for table in model.tables:
            table.register_forward_hook(lambda _module, _ids, found: found.to(device))
    numbers = torch.randn(batch, EXAMPLE["NUMBERS"], device=device)
    clicks = (numbers[:, 0] > 0).float()

    def step() -> None:
        logits = model(numbers, next(batches))
        nn.functional.binary_cross_entropy_with_logits(logits, clicks).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def dlrm(job: rf.Job, rows: int, batch: int) -> None:
    ways = ["on the host", "in GPU memory", "rowferry"]
    steps = [trainer(job, rows // EXAMPLE["TABLES"], batch, way) for way in ways]
    *theirs, ours = run_interleaved(job.device, *steps)
    for way, pytorch_ms in zip(ways, theirs, strict=False):
        report(job, f"DLRM step, PyTorch's tables {way}", pytorch_ms, ours)


def allreduce(job: rf.Job) -> None:
    dist.init_process_group("nccl", device_id=job.device)
    for mib in [1, 4, 16, 64, 256]:
        data = torch.zeros(mib << 18, device=job.device)
        pytorch_ms, rowferry_ms = run_interleaved(
            job.device, partial(dist.all_reduce, data), partial(job.allreduce, data)
        )
        report(job, f"allreduce of {mib} MiB", pytorch_ms, rowferry_ms)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["dlrm", "allreduce"])
    parser.add_argument("--rows", type=int, default=10_000_000, help="in all tables")
    parser.add_argument("--batch", type=int, default=8192)
    arguments = parser.parse_args()
    if arguments.what == "dlrm":
        dlrm(rf.init(), arguments.rows, arguments.batch)
    else:
        allreduce(rf.init(process_group=False))


if __name__ == "__main__":
    main()
