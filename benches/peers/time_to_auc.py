"""Trains DeepFM in plain PyTorch by the BARS benchmark's recipe for Frappe. Prints one JSON line.

The folder has train.csv, valid.csv and test.csv, with a column `label` and otherwise ids. The time
covers training and validation, but not reading the files or numbering their values.
"""

import argparse
import copy
import json
import time
from itertools import pairwise
from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

DIM = 10
HIDDEN = [400, 400, 400]
DROPOUT = 0.2
L2 = 0.05
BATCH = 4096
MAX_EPOCHS = 100

Examples = tuple[Tensor, Tensor]


class DeepFM(nn.Module):
    def __init__(self, height: int, fields: int) -> None:
        super().__init__()
        self.table = nn.Embedding(height, 1 + DIM)
        nn.init.normal_(self.table.weight, std=1e-4)
        self.mlp = nn.Sequential()
        for inputs, outputs in pairwise([fields * DIM, *HIDDEN]):
            layers = nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()
            self.mlp.extend([*layers, nn.Dropout(DROPOUT)])
        self.mlp.append(nn.Linear(HIDDEN[-1], 1))
        for layer in self.mlp:
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, ids: Tensor) -> Tensor:
        linear, vectors = self.table(ids).split([1, DIM], 2)
        vectors = vectors.contiguous()
        pairs = 0.5 * (vectors.sum(1).square().sum(1) - (vectors * vectors).sum((1, 2)))
        logits: Tensor = linear.sum((1, 2)) + pairs + self.mlp(vectors.flatten(1)).squeeze(1)
        return logits


def read(folder: Path) -> tuple[list[Examples], int]:
    """The three parts, and the table's height. A field's unseen values share one row."""
    parts = [pd.read_csv(folder / f"{name}.csv") for name in ["train", "valid", "test"]]
    labels = [torch.tensor(part.pop("label").to_numpy() > 0).float() for part in parts]
    height = 0
    for name in parts[0].columns:
        values = pd.Index(parts[0][name].unique())
        for part in parts:
            part[name] = height + 1 + values.get_indexer(part[name])
        height += 1 + len(values)
    ids = [torch.tensor(part.to_numpy()).contiguous() for part in parts]
    return list(zip(ids, labels, strict=True)), height


@torch.no_grad()
def auc(model: DeepFM, examples: Examples) -> float:
    ids, labels = examples
    model.eval()
    return float(roc_auc_score(labels, torch.cat([model(batch) for batch in ids.split(BATCH)])))


def fit(model: DeepFM, train: Examples, valid: Examples, max_epochs: int) -> int:
    """An epoch with no gain cuts the rate, and a second ends it. Returns the epochs run."""
    ids, labels = train
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    best, weights, misses, epochs = 0.0, model.state_dict(), 0, 0
    while epochs < max_epochs and misses < 2:
        model.train()
        for batch in torch.randperm(len(labels)).split(BATCH):
            loss = nn.functional.binary_cross_entropy_with_logits(model(ids[batch]), labels[batch])
            (loss + L2 / 2 * model.table.weight.square().sum()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 10.0)
            optimizer.step()
            optimizer.zero_grad()
        epochs += 1
        if (found := auc(model, valid)) >= best + 1e-6:
            best, weights, misses = found, copy.deepcopy(model.state_dict()), 0
        else:
            misses += 1
            for group in optimizer.param_groups:
                group["lr"] = max(group["lr"] / 10, 1e-6)
    model.load_state_dict(weights)
    return epochs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=MAX_EPOCHS)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)  # L2 shrinks idle rows into denormals, which are slow.
    torch.set_num_threads(2)
    torch.manual_seed(arguments.seed)
    (train, valid, test), height = read(arguments.folder)
    model = DeepFM(height, train[0].shape[1])
    torch.optim.SGD(model.parameters())  # The first optimizer imports much of torch.
    start = time.perf_counter()
    epochs = fit(model, train, valid, arguments.epochs)
    seconds = time.perf_counter() - start
    print(json.dumps({"auc": auc(model, test), "epochs": epochs, "seconds": seconds}))


if __name__ == "__main__":
    main()
