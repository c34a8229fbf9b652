"""Trains the DLRM of examples/dlrm as one rank under torchrun, and prints one JSON line.

  ddp        DistributedDataParallel over Gloo
  backend    the same, over the backend "rowferry"
  unchanged  rf.distribute, with the same loop
  prefetch   rf.distribute and job.prefetch

Under AdamW the embeddings are dense, as in a stock model, and otherwise their gradients are sparse.
Each table's ids follow a Zipf(1.05) law, scattered over its rows. Batches are made in advance.
"""

import argparse
import json
import runpy
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

import rowferry.torch as rf

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dlrm" / "dlrm.py"))
TABLES = EXAMPLE["TABLES"]
DIM = EXAMPLE["DIM"]
OPTIMIZERS = ["adagrad", "adamw", "fused-adamw", "sparse-adam"]


def batches(rows: int, batch: int, count: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    random = np.random.default_rng(dist.get_rank())
    cdf = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -1.05)
    ranks = np.searchsorted(cdf, random.random((count, TABLES, batch)) * cdf[-1])
    ids = torch.from_numpy(ranks * 2_654_435_761 % rows)
    numbers = torch.from_numpy(random.standard_normal((count, batch, 13), np.float32))
    clicks = ((ids[:, 0] % 2 == 0) & (numbers[..., 0] > -1)).float()
    return list(zip(numbers, ids, clicks, strict=True))


def make_optimizers(kind: str, model: Any) -> list[torch.optim.Optimizer]:
    if kind == "adagrad":
        return [torch.optim.Adagrad(model.parameters(), lr=0.02, initial_accumulator_value=1e-6)]
    if kind == "sparse-adam":
        dense = [*model.bottom.parameters(), *model.top.parameters()]
        return [torch.optim.SparseAdam(model.tables.parameters()), torch.optim.AdamW(dense)]
    for table in model.tables:
        table.sparse = False
    return [torch.optim.AdamW(model.parameters(), fused=kind == "fused-adamw" or None)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["ddp", "backend", "unchanged", "prefetch"])
    parser.add_argument("--rows", type=int, default=10_000_000, help="in all tables")
    parser.add_argument("--batch", type=int, default=4096, help="over all ranks")
    parser.add_argument("--steps", type=int, default=40, help="that are timed")
    parser.add_argument("--warm-up", type=int, default=5, help="steps before those")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adagrad")
    arguments = parser.parse_args()
    dist.init_process_group("rowferry" if arguments.mode == "backend" else "gloo")
    job = None if arguments.mode in ("ddp", "backend") else rf.init()
    rows = arguments.rows // TABLES
    data = batches(
        rows, arguments.batch // dist.get_world_size(), arguments.warm_up + arguments.steps + 1
    )

    # A first optimizer makes torch import much of itself, which is no memory for rows.
    torch.optim.SGD([nn.Parameter(torch.zeros(1))])
    empty = psutil.Process().memory_info().rss
    torch.manual_seed(0)
    forward = model = EXAMPLE["DLRM"](rows)
    optimizers = make_optimizers(arguments.optimizer, model)
    if job:
        rf.distribute(model, optimizers)
    else:
        forward = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    dist.barrier()
    grown = psutil.Process().memory_info().rss - empty

    for step, ((numbers, ids, clicks), (_, next_ids, _)) in enumerate(pairwise(data)):
        if step == arguments.warm_up:
            dist.barrier()
            start = time.perf_counter()
        loss = nn.functional.binary_cross_entropy_with_logits(forward(numbers, ids), clicks)
        loss.backward()
        if job and arguments.mode == "prefetch":
            job.prefetch(dict(zip(model.tables, next_ids, strict=True)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    # Reading a row waits for the last update.
    model.tables[0](torch.arange(64))
    dist.barrier()
    seconds = time.perf_counter() - start

    sums = torch.tensor([grown, loss.item()], dtype=torch.float64)
    dist.all_reduce(sums)
    if dist.get_rank() == 0:
        record = {
            "step_ms": seconds / arguments.steps * 1e3,
            "loss": float(sums[1]) / dist.get_world_size(),
            # Adagrad keeps one f32 beside each weight.
            "copies": float(sums[0]) / (rows * TABLES * DIM * 8),
        }
        print(json.dumps(record), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
