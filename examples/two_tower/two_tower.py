"""A two-tower retrieval model on tables with no size, which saves and resumes.

rowferry run -n 2 -- python examples/two_tower/two_tower.py --out towers
"""

import argparse

import torch
from torch import Tensor, nn

import rowferry.torch as rf

DIM = 16
TOPICS = 40
ITEMS_PER_TOPIC = 10


class TwoTower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.history = rf.EmbeddingBag(DIM, mode="mean", std=0.1)
        self.user = nn.Sequential(nn.Linear(DIM, 32), nn.ReLU(), nn.Linear(32, DIM))
        self.item = rf.Embedding(DIM, std=0.1)

    def forward(self, seen: Tensor, offsets: Tensor, items: Tensor) -> Tensor:
        """The score of each item for each user."""
        scores: Tensor = self.user(self.history(seen, offsets)) @ self.item(items).T
        return scores


def batch(seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each topic, a user who has seen some of its items, and the item that comes next."""
    random = torch.Generator().manual_seed(seed)

    def items_of(topics: Tensor) -> Tensor:
        picks = torch.randint(ITEMS_PER_TOPIC, topics.shape, generator=random)
        return (topics * ITEMS_PER_TOPIC + picks) * 0x2545F4914F6CDD1D  # any 64-bit id will do

    topics = torch.arange(TOPICS)
    lengths = torch.randint(1, 6, (TOPICS,), generator=random)
    seen = items_of(topics.repeat_interleave(lengths))
    return seen, lengths.cumsum(0) - lengths, items_of(topics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="a folder to save in, and to resume from")
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()

    job = rf.init()
    torch.manual_seed(0)
    model = TwoTower()
    optimizers = [
        rf.RowwiseAdagrad([model.history.weight, model.item.weight], lr=0.2),
        torch.optim.Adam(model.user.parameters(), lr=0.01),
    ]
    rf.distribute(model, optimizers)
    saved = arguments.out and rf.load(arguments.out, model, optimizers, missing_ok=True)
    first = saved["step"] if saved else 0

    right = torch.arange(TOPICS)
    for step in range(first + 1, arguments.steps + 1):
        loss = nn.functional.cross_entropy(model(*batch(step * job.size + job.rank)), right)
        loss.backward()
        rf.clip_grad_norm_(model, 5.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if arguments.out and (step % 50 == 0 or step == arguments.steps):
            rf.save(arguments.out, model, optimizers, extra={"step": step})

    if job.rank == 0:
        with torch.no_grad():
            hits = (model(*batch(0)).argmax(1) == right).float().mean()
        print(f"steps {first + 1} to {arguments.steps}: the right item is first for {hits:.0%}")


if __name__ == "__main__":
    main()
