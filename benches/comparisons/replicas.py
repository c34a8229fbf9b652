"""Trains with one replica and with two, and times the pause when a server is lost."""

import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import harness
import psutil
from comparison import (
    Comparison,
    Figures,
    Measurement,
    Settings,
    Table,
    command_setup,
    medians,
    run_interleaved,
)
from rounding import format_median

from .train import BATCH, SPEED, synthetic_log

IN_WORKERS = "shards in the workers"
ONE = "2 servers, 1 replica"
TWO = "2 servers, 2 replicas"
LAYOUTS = {IN_WORKERS: [], ONE: ["--servers=2"], TWO: ["--replicas=2"]}
PAUSES = "pauses"


def training(settings: Settings, workers: int, epochs: int) -> harness.Command:
    flags = f"--hidden=400,400 --batch={BATCH} --no-valid --holdout=0 --epochs={epochs} --json"
    return [settings.rowferry, "train", synthetic_log(settings), *flags.split(), f"-n{workers}"]


def longest_wait(timeline: Path) -> float:
    lines = timeline.read_text().splitlines()
    records = [json.loads(line.strip("[],")) for line in lines if line.strip("[],")]
    of_servers = ("a prefetch", "a row update")
    waits = (it for it in records if it.get("pid") == 1 and it["name"].endswith(of_servers))
    return float(max(wait["dur"] for wait in waits)) / 1e6


def losing(settings: Settings, harm: signal.Signals) -> Callable[[], Measurement]:
    def setup() -> Measurement:
        with tempfile.TemporaryDirectory(dir=harness.SCRATCH) as folder:
            timeline = Path(folder, "timeline.json")
            command = [*training(settings, 2, 1000), *LAYOUTS[TWO], "--timeline", timeline]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
                try:
                    lines = iter(job.stderr or [])
                    next(line for line in lines if line.startswith("epoch 1"))
                    processes = psutil.Process(job.pid).children()
                    next(it for it in processes if it.cmdline()[-1] == "shard").send_signal(harm)
                    start = time.monotonic()
                    next(line for line in lines if "safe again" in line)
                    unsafe = time.monotonic() - start
                    # The timeline is written twice a second.
                    time.sleep(1)
                finally:
                    job.terminate()
            return {"pause": longest_wait(timeline), "unsafe": unsafe}

    return setup


def measure(settings: Settings) -> Figures:
    figures = {}
    for workers in [1, 2]:
        setups = {
            name: command_setup([*training(settings, workers, 3), *flags], SPEED)
            for name, flags in LAYOUTS.items()
        }
        figures[str(workers)] = run_interleaved(setups, settings.rounds)
    losses = {harm.name: losing(settings, harm) for harm in [signal.SIGKILL, signal.SIGSTOP]}
    return figures | {PAUSES: run_interleaved(losses, settings.rounds)}


def tables(figures: Figures) -> list[Table]:
    speeds = [
        {
            "workers": workers,
            "set-up": name,
            "examples/s": format_median(samples[SPEED]),
            "share of 1 replica": f"{medians(case, SPEED)[name] / medians(case, SPEED)[ONE]:.0%}",
        }
        for workers, case in figures.items()
        if workers != PAUSES
        for name, samples in case.items()
    ]
    pauses = [
        {
            "a server gets": name,
            "pause, s": format_median(samples["pause"]),
            "safe again after, s": format_median(samples["unsafe"]),
        }
        for name, samples in figures[PAUSES].items()
    ]
    return [speeds, pauses]


COMPARISON = Comparison(
    name="replicas",
    title="replicas",
    rounds=3,
    measure=measure,
    tables=tables,
    headlines=lambda _: [],
)
