"""Scores a CSV file with the output of `rowferry export`, in plain PyTorch and without rowferry.

python examples/exported/score.py EXPORT_DIR FILE.csv
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from ids import row_ids
from numpy.polynomial.polynomial import polyval
from safetensors.torch import load_file
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest as xxh3

LOG2 = [1.4419652, -0.70965916, 0.41758358, -0.19625364, 0.046378154]
QUANTILE = [0.8299083, 0.7029689, -0.7298848, 0.61237884, -0.18610154, 0.025828132, -0.0013762554]


def mix64(x: int) -> int:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def untrained_row(id_: int, seed: int, width: int) -> Tensor:
    """What rowferry reads for an id with no row: noise from N(0, 0.01²)."""
    key = mix64(mix64((id_ + 0x9E3779B97F4A7C15) % 2**64) ^ xxh3(b"embeddings", seed=seed))
    a = np.arange(width, dtype=np.uint32) * 0x9E3779B9 + key % 2**32
    b = (a ^ a >> 16) * 0x21F0AAAD
    c = ((b ^ b >> 15) + (key >> 32)) * 0x735A2D97
    x = ((c ^ c >> 15).view(np.int32) >> 7 | 1) / 2**24
    half, exponent = np.frexp((1 - x) * (1 + x))
    spread = np.sqrt(2 - exponent - (2 * half - 1) * polyval(2 * half - 1, LOG2))
    return torch.from_numpy(0.01 * x * polyval(spread, QUANTILE)).float()


class Exported:
    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        self.columns = config["columns"]
        self.settings = config["settings"]
        self.dense = load_file(folder / "dense.safetensors")
        table = pq.read_table(folder / "rows.parquet")
        self.places = {id_: place for place, id_ in enumerate(table["id"].to_pylist())}
        weights = table["weights"].combine_chunks().flatten().to_numpy()
        self.rows = torch.tensor(weights).view(len(table), -1)

    def row(self, id_: int) -> Tensor:
        if id_ in self.places:
            return self.rows[self.places[id_]]
        return untrained_row(id_, self.settings["seed"], self.rows.shape[1])

    def score(self, example: dict[str, str]) -> float:
        fields = row_ids(example, self.columns)
        rows = [torch.stack([*map(self.row, ids)]).mean(0) for ids in fields]
        linear = torch.stack(rows)[:, 0]
        vectors = torch.stack(rows)[:, 1:]
        values = vectors.flatten()
        if "cross.head" in self.dense:
            interactions = self.cross(values)
        else:
            interactions = 0.5 * (vectors.sum(0).square().sum() - vectors.square().sum())
        return float(torch.sigmoid(linear.sum() + interactions + self.deep(values)))

    def linear(self, name: str, values: Tensor) -> Tensor:
        return self.dense[f"{name}.weight"] @ values + self.dense[f"{name}.bias"]

    def cross(self, first: Tensor) -> Tensor:
        values = first
        for layer in range(self.settings["cross_layers"]):
            values = first * self.linear(f"cross.{layer}", values) + values
        return self.dense["cross.head"] @ values

    def deep(self, values: Tensor) -> Tensor:
        if "bias" in self.dense:
            return self.dense["bias"]
        hidden = self.settings["hidden"]
        for layer, width in enumerate(hidden):
            values = self.linear(f"mlp.{layer}", values)
            if self.settings["norm"] == "layer":
                gain, shift = (self.dense[f"mlp.{layer}.norm.{it}"] for it in ("weight", "bias"))
                values = nn.functional.layer_norm(values, [width], gain, shift)
            values = values.relu()
        return self.linear(f"mlp.{len(hidden)}", values)


def main(folder: str, data: str) -> None:
    model = Exported(Path(folder))
    with open(data, newline="", encoding="utf-8-sig") as file:
        print("score", *map(model.score, csv.DictReader(file, skipinitialspace=True)), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
