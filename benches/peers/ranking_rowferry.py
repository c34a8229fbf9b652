"""Trains a model of ranking_workload.py with rowferry, as one rank under torchrun.

  unchanged   a module for each table, and the loop as it was
  prefetch    the same, and job.prefetch
  collection  rf.EmbeddingCollection and job.batches
  floor       no tables and no communication: what the step would cost if rows were free

The tables are built on the meta device, as TorchRec's are, unless --in-memory is given. They are
then filled with TorchRec's initial values, unless --lazy is given.
"""

from typing import Any

import torch
from ranking_workload import INITIAL_SUM, NAMES, RATE, Batch, Workload, make_parser
from torch import Tensor, nn

import rowferry.torch as rf


def features(batch: Batch) -> dict[str, Tensor]:
    return dict(zip(NAMES, batch.ids.squeeze(2), strict=True))


class Model(nn.Module):
    def __init__(self, work: Workload, way: str, device: str) -> None:
        super().__init__()
        options: dict[str, Any] = {"sparse": True, "device": device}
        if work.bag > 1:
            options["mode"] = "sum"
        kind = nn.EmbeddingBag if work.bag > 1 else nn.Embedding
        names = [] if way == "floor" else NAMES
        tables = {name: kind(work.rows, work.width, **options) for name in names}
        self.tables = (
            rf.EmbeddingCollection(tables) if way == "collection" else nn.ModuleDict(tables)
        )
        self.free_rows = 0.05 * torch.randn(work.batch, len(NAMES) * work.width)
        self.dense = work.dense
        self.way = way

    def forward(self, batch: Batch) -> Tensor:
        bottom = self.dense.start(batch.numbers)
        if self.way == "collection":
            rows = [self.tables(features(batch)).values()]
        elif self.way == "floor":
            rows = [self.free_rows.detach().requires_grad_()]
        else:
            rows = [self.tables[name](ids) for name, ids in features(batch).items()]
        logits = self.dense.finish(bottom, rows)
        return nn.functional.binary_cross_entropy_with_logits(logits, batch.clicks)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("way", choices=["unchanged", "prefetch", "collection", "floor"])
    parser.add_argument("--in-memory", action="store_true", help="build all tables on each rank")
    parser.add_argument("--lazy", action="store_true", help="leave rows to their initialiser")
    arguments = parser.parse_args()
    way = arguments.way
    work = Workload(arguments)
    batches = work.batches()
    job = rf.init()
    model = Model(work, way, "cpu" if arguments.in_memory else "meta")
    optimizer = torch.optim.Adagrad(
        model.parameters(), lr=RATE, initial_accumulator_value=INITIAL_SUM
    )
    tables: list[Any] = list(model.tables.children())
    for table in tables if arguments.lazy else []:
        nn.init.normal_(table.weight, std=0.05)
    if tables:
        rf.distribute(model, optimizer)
    for table, rows in zip([] if arguments.lazy else tables, work.initial_rows(), strict=False):
        table.weight.data.copy_(rows)

    remaining = iter(batches)
    if way == "collection":
        remaining = iter(job.batches(batches, ids=lambda batch: {model.tables: features(batch)}))
    for step in work.timed_steps():
        loss = model(next(remaining))
        loss.backward()
        if way == "prefetch":
            job.prefetch(dict(zip(tables, features(batches[step + 1]).values(), strict=True)))
        optimizer.step()
        optimizer.zero_grad()
    if tables:
        # Reading a row waits for the last update.
        rf.table(tables[0]).lookup(torch.arange(64))
    work.report(loss)


if __name__ == "__main__":
    main()
