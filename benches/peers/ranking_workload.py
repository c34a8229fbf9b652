"""The models, data and clock that ranking_torchrec.py and ranking_rowferry.py share.

  dlrm    26 tables of width 16, one id each, with DLRM's MLPs and dot products
  pooled  26 tables of width 64, 20 ids a bag, and one linear layer

Ids follow a Zipf(1.05) law, scattered over each table's rows. Batches are made in advance.
"""

import argparse
import json
import resource
import time
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

NUMBERS = 13
NAMES = [f"t{number}" for number in range(26)]
WARM_UP = 5
RATE = 0.02
INITIAL_SUM = 1e-6
# The width of a row, and the ids of a bag.
MODELS = {"dlrm": (16, 1), "pooled": (64, 20)}


class Batch(NamedTuple):
    numbers: Tensor
    # By table, example and place in the bag.
    ids: Tensor
    clicks: Tensor


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--rows", type=int, default=10_000_000, help="in all tables")
    parser.add_argument("--batch", type=int, default=4096, help="over all ranks")
    parser.add_argument("--steps", type=int, default=40, help="that are timed")
    return parser


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Dense(nn.Module):
    """All but the tables. `start` comes before the rows are needed, and `finish` takes them."""

    def __init__(self, model: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        width, _ = MODELS[model]
        self.is_dlrm = model == "dlrm"
        self.pairs = torch.triu_indices(len(NAMES) + 1, len(NAMES) + 1, offset=1)
        if self.is_dlrm:
            self.bottom = mlp(NUMBERS, 64, width)
            self.top = mlp(width + self.pairs.shape[1], 64, 1)
        else:
            self.head = nn.Linear(len(NAMES) * width, 1)

    def start(self, numbers: Tensor) -> Tensor:
        bottom: Tensor = self.bottom(numbers) if self.is_dlrm else numbers
        return bottom

    def finish(self, bottom: Tensor, rows: list[Tensor], keys: list[str] = NAMES) -> Tensor:
        """`rows` has one tensor for each of `keys`, or one for all."""
        logits: Tensor
        if self.is_dlrm:
            vectors = torch.cat([bottom, *rows], dim=1).unflatten(1, (len(NAMES) + 1, -1))
            left, right = torch.tensor([0, *(1 + keys.index(name) for name in NAMES)])[self.pairs]
            logits = self.top(torch.cat([bottom, (vectors @ vectors.mT)[:, left, right]], dim=1))
        else:
            weight = self.head.weight.view(len(NAMES), -1)[[NAMES.index(key) for key in keys]]
            joined = rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)
            logits = nn.functional.linear(joined, weight.view(1, -1), self.head.bias)
        return logits.squeeze(1)


class Workload:
    def __init__(self, arguments: argparse.Namespace) -> None:
        dist.init_process_group("gloo")
        self.width, self.bag = MODELS[arguments.model]
        self.rows = arguments.rows // len(NAMES)
        self.batch = arguments.batch // dist.get_world_size()
        self.steps = arguments.steps
        self.dense = Dense(arguments.model)
        self._start = 0.0

    def batches(self) -> list[Batch]:
        """One more than there are steps, for those who look ahead."""
        random = np.random.default_rng(dist.get_rank())
        law = np.cumsum(np.arange(1, self.rows + 1, dtype=np.float64) ** -1.05)
        batches = []
        for _ in range(WARM_UP + self.steps + 1):
            draws = random.random((len(NAMES), self.batch, self.bag)) * law[-1]
            ids = torch.from_numpy(np.searchsorted(law, draws) * 2_654_435_761 % self.rows)
            numbers = torch.from_numpy(random.standard_normal((self.batch, NUMBERS), np.float32))
            clicks = ((ids[0, :, 0] % 2 == 0) & (numbers[:, 0] > -1)).float()
            batches.append(Batch(numbers, ids, clicks))
        return batches

    def initial_rows(self) -> Iterable[Tensor]:
        """Each table's, in one tensor that is used again."""
        random = torch.Generator().manual_seed(0)
        drawn = torch.empty(self.rows, self.width)
        return (drawn.normal_(std=0.05, generator=random) for _ in NAMES)

    def timed_steps(self) -> Iterable[int]:
        for step in range(WARM_UP + self.steps):
            if step == WARM_UP:
                dist.barrier()
                self._start = time.perf_counter()
            yield step

    def report(self, loss: Tensor) -> None:
        """Stops the clock, and prints one JSON line. Memory is the sum of the ranks' peaks."""
        dist.barrier()
        step_ms = (time.perf_counter() - self._start) / self.steps * 1e3
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        sums = torch.tensor([peak, loss.item() / dist.get_world_size()], dtype=torch.float64)
        dist.all_reduce(sums)
        if dist.get_rank() == 0:
            peak_mib, mean_loss = sums.tolist()
            print(json.dumps({"step_ms": step_ms, "loss": mean_loss, "peak_mib": peak_mib}))
        dist.destroy_process_group()
