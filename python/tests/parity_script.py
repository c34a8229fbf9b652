"""Runs the cases that are named, or all, as one rank, and saves their results in a folder."""

import sys
from pathlib import Path

import torch
from parity import CASES, Distributed

if __name__ == "__main__":
    world = Distributed(Path(sys.argv[1]))
    results = {name: CASES[name](world) for name in sys.argv[2:] or CASES}
    torch.save(results, world.folder / f"{world.ranks[0]}-of-{world.size}.pt")
