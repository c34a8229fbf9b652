"""Times reading a log in Criteo's layout on one core and on many workers, and its growth."""

import gzip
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

WORKERS = 8
FORMS = {"plain": "one plain file", "gzip": "8 gzip files", "Parquet": "8 Parquet files"}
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


def sharing(settings: Settings, log: Path) -> Case:
    """All workers are on one core, because cores that slow each other down add CPU time."""
    import pandas as pd

    bench: harness.Command = [settings.rowferry, "bench", "read", "--json"]
    packed = gzip.compress(log.read_bytes(), 1)
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    table = pd.read_csv(log, sep="\t", names=names, dtype=dict.fromkeys(names[14:], str))
    with tempfile.TemporaryDirectory(dir=harness.SCRATCH) as folder:
        Path(folder, "plain").write_bytes(log.read_bytes() * WORKERS)
        for copy in range(WORKERS):
            Path(folder, f"gzip-{copy}").write_bytes(packed)
            table.to_parquet(Path(folder, f"Parquet-{copy}"))
        setups = {
            f"{form} {workers}": command_setup(
                on_one_core([*bench, f"{folder}/{form}*", f"-n{workers}"]),
                "cpu_s",
            )
            for form in FORMS
            for workers in (1, WORKERS)
        }
        return run_interleaved(setups, settings.rounds)


def growth(settings: Settings, log: Path) -> Case:
    lines = log.read_bytes().splitlines(keepends=True)
    flags = ["--batch", str(train.BATCH), "--hidden", "64,32", *train.PLAIN, "--json"]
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
    return {
        "readers": readers(settings, log),
        "sharing": sharing(settings, log),
        "growth": growth(settings, log),
    }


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
    seconds = figures["sharing"]
    shared = [
        {
            "CPU seconds": title,
            "1 worker": format_median(seconds[f"{form} 1"]["cpu_s"]),
            f"{WORKERS} workers": format_median(seconds[f"{form} {WORKERS}"]["cpu_s"]),
        }
        for form, title in FORMS.items()
    ]
    return [speeds, shared, sizes]


def peers() -> list[str]:
    python_package("torch", "PyTorch")  # the reader is part of the PyTorch peer
    return [python_package("pandas", "pandas")]


COMPARISON = Comparison(
    name="read",
    title="reading",
    rounds=5,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
)
