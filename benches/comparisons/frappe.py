"""Trains on Frappe until the validation rows gain no more, with PyTorch and with rowferry."""

import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path

import harness
from comparison import (
    Comparison,
    Figures,
    Headline,
    Measurement,
    Settings,
    Table,
    Unavailable,
    medians,
    peer_script,
    python_package,
    run_interleaved,
)
from rounding import format_median

CASE = "frappe"
TORCH = "PyTorch, the recipe of BARS"
DEFAULTS = "rowferry, defaults"
FLAGS = "--hidden 128,64 --batch 4096 --l2 0.03 --dropout 0.2"
TUNED = f"rowferry, `{FLAGS}`"


def folder() -> Path:
    if not (path := os.getenv("FRAPPE")):
        raise Unavailable("FRAPPE does not name the folder with its files")
    return Path(path)


def with_each_seed(command: harness.Command) -> Callable[[], Measurement]:
    """The peer reports the time of its training. rowferry's is that of the whole command."""
    seeds = itertools.count()

    def setup() -> Measurement:
        start = time.monotonic()
        found = harness.run([*command, "--seed", str(next(seeds))], watch_memory=False).records[-1]
        seconds = found.get("seconds", time.monotonic() - start)
        return {"auc": found["auc"], "epochs": found["epochs"], "seconds": seconds}

    return setup


def measure(settings: Settings) -> Figures:
    train, valid, test = (folder() / f"{name}.csv" for name in ["train", "valid", "test"])
    limit = ["--epochs", "1"] if settings.is_quick else []
    files: harness.Command = [train, "--valid", valid, "--test", test, "--label", "label"]
    ours = [settings.rowferry, "train", *files, *limit, "--json"]
    setups = {
        TORCH: with_each_seed([*peer_script("time_to_auc.py"), folder(), *limit]),
        DEFAULTS: with_each_seed(ours),
        TUNED: with_each_seed([*ours, *FLAGS.split()]),
    }
    return {CASE: run_interleaved(setups, settings.rounds)}


def headlines(figures: Figures) -> list[Headline]:
    seconds = medians(figures[CASE], "seconds")
    auc = medians(figures[CASE], "auc")
    return [
        Headline(
            "Training DeepFM to its best AUC on Frappe (rebuilt)",
            TORCH,
            [seconds[TORCH] / seconds[TUNED]],
            f"with an AUC of {auc[TUNED]:.4f} against {auc[TORCH]:.4f}",
            in_readme=True,
        )
    ]


def tables(figures: Figures) -> list[Table]:
    return [
        [
            {
                "set-up": name,
                "test AUC of each seed": ", ".join(f"{auc:.4f}" for auc in samples["auc"]),
                "epochs": f"{medians(figures[CASE], 'epochs')[name]:g}",
                "seconds": format_median(samples["seconds"]),
            }
            for name, samples in figures[CASE].items()
        ]
    ]


def peers() -> list[str]:
    folder()
    return [python_package("torch", "PyTorch")]


COMPARISON = Comparison(
    name="frappe",
    title="Frappe",
    rounds=3,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
)
