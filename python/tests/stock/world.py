"""What the cases share."""

from pathlib import Path

import torch
from torch import nn

import rowferry.torch as rf

RANKS = 2


class World:
    def __init__(self, folder, is_job):
        self.is_job = is_job
        self.rank, self.size = (rf.init().rank, rf.init().size) if is_job else (0, 1)
        self.own = slice(self.rank, None, self.size)
        self.shared = Path(folder, "job" if is_job else "plain")
        self.folder = self.shared / str(self.rank)
        self.folder.mkdir(parents=True, exist_ok=True)

    def with_joint_statistics(self, model):
        """As under DDP, batch norm matches one process only in this form."""
        return nn.SyncBatchNorm.convert_sync_batchnorm(model) if self.is_job else model

    def distribute(self, model, optimizer, **options):
        if self.is_job:
            rf.distribute(model, optimizer, tables="all", **options)
            self.check_has_tables(model)

    def check_has_tables(self, model):
        embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        assert embeddings and (not self.is_job or all(map(rf.table, embeddings)))


def embeddings_in(state, model):
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Embedding)]
    return {name: state[f"{name}.weight"].clone() for name in names}


def clicks(count, seed):
    """Users, items, histories of items, and two labels that depend on them."""
    random = torch.Generator().manual_seed(seed)
    users = torch.randint(1, 300, (count,), generator=random)
    items = torch.randint(1, 200, (count,), generator=random)
    histories = torch.randint(1, 200, (count, 4), generator=random)
    chances = torch.stack([users % 2 + items % 3, 3 - items % 4], 1) / 5 + 0.2
    return users, items, histories, torch.bernoulli(chances, generator=random)
