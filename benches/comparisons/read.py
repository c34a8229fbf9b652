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
    Setting,
    Table,
    medians,
    python_package,
    reading,
    take_turns,
)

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


def readers(setting: Setting, log: Path) -> Case:
    commands: dict[str, harness.Command] = {
        "pandas": ["env", "-C", harness.PEERS, sys.executable, "-c", PEER, log],
        "rowferry": [setting.rowferry, "bench", "read", log, "--json"],
    }
    setups = {name: reading(on_one_core(words), "rows_per_s") for name, words in commands.items()}
    return take_turns(setups, setting.rounds)


def growth(setting: Setting, log: Path) -> Case:
    lines = log.read_bytes().splitlines(keepends=True)
    flags = ["--batch", str(train.BATCH), "--hidden", "64,32", "--json"]
    with tempfile.TemporaryDirectory(dir=harness.SCRATCH) as folder:
        longer, tenth = Path(folder, "ten-times.tsv"), Path(folder, "tenth.tsv")
        with longer.open("wb") as out:
            out.writelines(lines * 10)
        tenth.write_bytes(b"".join(lines[: len(lines) // 10]))
        setups = {
            str(rows): reading(
                on_one_core([setting.rowferry, "train", data, "--test", test, *flags]),
                train.SPEED,
                memory=True,
            )
            for rows, data, test in [(len(lines), log, tenth), (10 * len(lines), longer, log)]
        }
        return take_turns(setups, rounds=1)


def measure(setting: Setting) -> Figures:
    log = train.synthetic_log(setting)
    return {"readers": readers(setting, log), "growth": growth(setting, log)}


def headlines(figures: Figures) -> list[Headline]:
    speeds = medians(figures["readers"], "rows_per_s")
    return [Headline(COMPARISON.title, "pandas", [speeds["rowferry"] / speeds["pandas"]])]


def tables(figures: Figures) -> list[Table]:
    speeds, memory = (
        medians(figures["readers"], "rows_per_s"),
        medians(figures["growth"], "peak_mib"),
    )
    return [
        [{"reader": name, "rows/s": f"{speed:,.0f}"} for name, speed in speeds.items()],
        [
            {
                "rows trained on": f"{int(rows):,}",
                "seconds": f"{int(rows) / speed:.2f}",
                "peak MiB": f"{memory[rows]:.0f}",
            }
            for rows, speed in medians(figures["growth"], train.SPEED).items()
        ],
    ]


def peers() -> list[str]:
    python_package("torch", "PyTorch")  # the reader is part of the PyTorch peer
    return [python_package("pandas", "pandas")]


COMPARISON = Comparison(
    name="read",
    title="Reading a log in Criteo's layout, on one core",
    rounds=2,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
)
