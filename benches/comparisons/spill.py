"""Trains a table of ten times its memory cap, beside the same in memory, fio and RocksDB."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import harness
from comparison import (
    Comparison,
    Figures,
    Headline,
    Measurement,
    Settings,
    Table,
    Unavailable,
    command_setup,
    medians,
    peer_script,
    python_package,
    run_interleaved,
)
from rounding import format_median

# With Adagrad's state, a row of width 64 has 512 bytes.
ROWS = 20_000_000
CAP = 1_000_000_000
# The steps before the timed ones fill the cache, so that those write as much as they read.
WORKLOADS = {
    "Zipf": ["--warm-up=60", "--steps=40"],
    "uniform": ["--uniform", "--warm-up=12", "--steps=12"],
}
MEMORY, SPILL, FIO, ROCKSDB = "in memory", "spilling", "fio", "RocksDB"
STORES = "stores"
SPILL_FIELDS = ["step_ms", "hit_rate", "misses_per_s", "file_bytes"]


def peers() -> list[str]:
    if not shutil.which("fio"):
        raise Unavailable("fio is not installed")
    fio = subprocess.check_output(["fio", "--version"], text=True, timeout=60).strip()
    return [fio, python_package("rocksdict", "RocksDB through rocksdict")]


def random_reads(folder: Path, size: int) -> Callable[[], Measurement]:
    def setup() -> Measurement:
        flags = "--name=reads --rw=randread --bs=512 --direct=1 --ioengine=libaio --iodepth=128"
        flags += " --numjobs=2 --group_reporting --time_based --runtime=5 --output-format=json"
        file = [f"--filename={folder / 'fio'}", f"--size={size}"]
        printed = subprocess.check_output(["fio", *flags.split(), *file], timeout=600)
        return {"reads_per_s": json.loads(printed)["jobs"][0]["read"]["iops"]}

    return setup


def saving_too(command: harness.Command, folder: Path) -> Callable[[], Measurement]:
    def setup() -> Measurement:
        with tempfile.TemporaryDirectory(dir=folder) as out:
            fields = [*SPILL_FIELDS, "save_s", "load_s"]
            return command_setup([*command, "--checkpoint", out], *fields, memory=True)()

    return setup


def measure(settings: Settings) -> Figures:
    figures = {}
    bench: harness.Command = [settings.rowferry, "bench", "rows", "--json"]
    with tempfile.TemporaryDirectory(dir=harness.SCRATCH) as name:
        folder = Path(name)
        rows, cap = settings.size(ROWS), settings.size(CAP)
        for workload, flags in WORKLOADS.items():
            in_memory = [*bench, "--dim=64", f"--rows={rows}", *flags]
            spilling = [*in_memory, f"--max-memory={cap}", "--spill-dir", folder]
            setups = {
                MEMORY: command_setup(in_memory, "step_ms", memory=True),
                SPILL: command_setup(spilling, *SPILL_FIELDS, memory=True),
                FIO: random_reads(folder, rows * 512),
            }
            if workload == "Zipf":
                setups[SPILL] = saving_too(spilling, folder)
            figures[workload] = run_interleaved(setups, settings.rounds)
        small = f"--dim=64 --rows={rows // 10} --max-memory={cap // 10} --warm-up=8 --steps=10"
        flags = [*small.split(), f"--spill-dir={folder}"]
        stores = {
            SPILL: command_setup([*bench, *flags], "step_ms"),
            ROCKSDB: command_setup([*peer_script("rows_rocksdb.py"), *flags], "step_ms"),
        }
        return figures | {STORES: run_interleaved(stores, settings.rounds)}


def tables(figures: Figures) -> list[Table]:
    steps = []
    for workload in WORKLOADS:
        case = figures[workload]
        spill = {field: median(values) for field, values in case[SPILL].items()}
        fio = median(case[FIO]["reads_per_s"])
        steps.append(
            {
                "ids": workload,
                "step in memory, ms": format_median(case[MEMORY]["step_ms"]),
                "spilling, ms": format_median(case[SPILL]["step_ms"]),
                "ratio": f"{spill['step_ms'] / median(case[MEMORY]['step_ms']):.1f}×",
                "hit rate": f"{spill['hit_rate']:.0%}",
                "misses/s": format_median(case[SPILL]["misses_per_s"]),
                "fio, reads/s": format_median(case[FIO]["reads_per_s"]),
                "share of fio": f"{spill['misses_per_s'] / fio:.0%}",
                "peak memory, GB": f"{spill['largest_peak_mib'] * 2**20 / 1e9:.2f}",
                "file, GB": f"{spill['file_bytes'] / 1e9:.1f}",
            }
        )
    saved = figures["Zipf"][SPILL]
    others = {
        "save, s": format_median(saved["save_s"]),
        "load, s": format_median(saved["load_s"]),
        "a tenth of the size: rowferry's step, ms": format_median(
            figures[STORES][SPILL]["step_ms"]
        ),
        "RocksDB's step, ms": format_median(figures[STORES][ROCKSDB]["step_ms"]),
    }
    return [steps, [others]]


def headlines(figures: Figures) -> list[Headline]:
    step = medians(figures[STORES], "step_ms")
    task = "Fetching and updating rows of ten times the memory"
    return [Headline(task, "RocksDB", [step[ROCKSDB] / step[SPILL]])]


COMPARISON = Comparison(
    name="spill",
    title="spilling",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
)
