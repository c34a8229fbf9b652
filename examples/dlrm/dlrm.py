"""DLRM with 26 tables, on generated clicks. Only the lines with `rf` or `job` know of other ranks.

rowferry run -n 2 -- python examples/dlrm/dlrm.py
"""

import argparse
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

import rowferry.torch as rf

NUMBERS = 13
TABLES = 26
DIM = 16


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class DLRM(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        tables = [nn.Embedding(rows, DIM, sparse=True) for _ in range(TABLES)]
        for table in tables:
            nn.init.normal_(table.weight, std=0.05)
        self.tables = nn.ModuleList(tables)
        self.pairs = torch.triu_indices(TABLES + 1, TABLES + 1, offset=1)
        self.bottom = mlp(NUMBERS, 64, DIM)
        self.top = mlp(DIM + self.pairs.shape[1], 64, 1)

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        bottom = self.bottom(numbers)
        rows = [table(column) for table, column in zip(self.tables, ids, strict=True)]
        vectors = torch.stack([bottom, *rows], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([bottom, products], dim=1))
        return logits.squeeze(1)


def batches(rows: int, count: int, rank: int, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """This rank's part of batches of 600, in which the first table's id decides the click."""
    random = torch.Generator().manual_seed(0)
    for _ in range(count):
        numbers = torch.randn(600, NUMBERS, generator=random)
        ids = (rows ** torch.rand(TABLES, 600, generator=random)).long() - 1
        clicks = ((ids[0] % 2 == 0) & (numbers[:, 0] > -1)).float()
        yield numbers[rank::size], ids[:, rank::size], clicks[rank::size]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="in each table")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()

    job = rf.init()
    torch.manual_seed(0)
    model = DLRM(arguments.rows)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=1e-6)
    model, optimizer = rf.distribute(model, optimizer)

    data = batches(arguments.rows, arguments.steps, job.rank, job.size)
    # This is optional, and fetches each batch's rows during the step before.
    ahead = job.batches(data, ids=lambda batch: dict(zip(model.tables, batch[1], strict=True)))
    for step, (numbers, ids, clicks) in enumerate(ahead, 1):
        loss = nn.functional.binary_cross_entropy_with_logits(model(numbers, ids), clicks)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            mean = job.allreduce(loss.detach(), op="mean")
            if job.rank == 0:
                print(f"step {step}: loss {mean:.4f}")


if __name__ == "__main__":
    main()
