"""Times reading a log in Criteo's layout on one core, and how training grows with the rows."""

import os
import sys
import tempfile
from pathlib import Path

import harness
from comparison import (
    Case,
    Comparison,
    Figures,
    Headline,
    Settings,
    Table,
    command_setup,
    medians,
    python_package,
    run_interleaved,
)
from rounding import format_median

from comparisons import train

PEER = """
import json, sys, time
from deepfm_torch import read_log
start = time.perf_counter()
rows = len(read_log(sys.argv[1])[1])
print(json.dumps({"rows_per_s": rows / (time.perf_counter() - start)}))
"""


def on_one_core(command: harness.Command) -> harness.Command:
    return ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *command]


def readers(settings: Settings, log: Path) -> Case:
    commands: dict[str, harness.Command] = {
        "pandas": ["env", "-C", harness.PEERS, sys.executable, "-c", PEER, log],
        "rowferry": [settings.rowferry, "bench", "read", log, "--json"],
    }
    setups = {
        name: command_setup(on_one_core(command), "rows_per_s")
        for name, command in commands.items()
    }
    return run_interleaved(setups, settings.rounds)


def growth(settings: Settings, log: Path) -> Case:
    lines = log.read_bytes().splitlines(keepends=True)
    flags = ["--batch", str(train.BATCH), "--hidden", "64,32", "--json"]
    with tempfile.TemporaryDirectory(dir=harness.SCRATCH) as folder:
        longer = Path(folder, "ten-times.tsv")
        tenth = Path(folder, "tenth.tsv")
        with longer.open("wb") as out:
            out.writelines(lines * 10)
        tenth.write_bytes(b"".join(lines[: len(lines) // 10]))
        setups = {
            str(rows): command_setup(
                on_one_core([settings.rowferry, "train", data, "--test", test, *flags]),
                train.SPEED,
                memory=True,
            )
            for rows, data, test in [(len(lines), log, tenth), (10 * len(lines), longer, log)]
        }
        return run_interleaved(setups, rounds=1)


def measure(settings: Settings) -> Figures:
    log = train.synthetic_log(settings)
    return {"readers": readers(settings, log), "growth": growth(settings, log)}


def headlines(figures: Figures) -> list[Headline]:
    speeds = medians(figures["readers"], "rows_per_s")
    speedup = speeds["rowferry"] / speeds["pandas"]
    return [Headline("Reading a log in Criteo's layout, on one core", "pandas", [speedup])]


def tables(figures: Figures) -> list[Table]:
    speeds = [
        {"reader": name, "rows/s": format_median(samples["rows_per_s"])}
        for name, samples in figures["readers"].items()
    ]
    sizes = [
        {
            "rows trained on": f"{int(rows):,}",
            "seconds": format_median([int(rows) / speed for speed in samples[train.SPEED]]),
            "peak MiB": format_median(samples["peak_mib"]),
        }
        for rows, samples in figures["growth"].items()
    ]
    return [speeds, sizes]


def peers() -> list[str]:
    python_package("torch", "PyTorch")  # the reader is part of the PyTorch peer
    return [python_package("pandas", "pandas")]


COMPARISON = Comparison(
    name="read",
    title="reading",
    rounds=2,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
)
