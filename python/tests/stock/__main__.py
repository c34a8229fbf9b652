"""`python -m stock FOLDER plain|job MODULE.CASE…` saves what each case returns."""

import importlib
import sys

import torch

from .world import World

folder, kind, *cases = sys.argv[1:]
# RecBole reads the command line.
del sys.argv[1:]
world = World(folder, kind == "job")
for case in cases:
    module, name = case.split(".")
    results = getattr(importlib.import_module(f"stock.{module}"), name)(world)
    torch.save(results, world.folder / f"{case}.pt")
