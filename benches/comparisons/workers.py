"""Compares two workers of one job with two runs that share nothing, each on a core of its own."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import harness
from comparison import (
    Case,
    Comparison,
    Figures,
    Measurement,
    Settings,
    Table,
    medians,
    run_interleaved,
)
from rounding import format_median

from .train import SPEED, plain_training

CASES = [
    "--hidden 400,400 --batch 256",
    "--hidden 64,32 --batch 256",
    "--hidden 400,400 --batch 4096",
    "--hidden 64,32 --batch 4096",
    "--model lr --batch 256",
]
ONE_CORE = "one core"
ONE_WORKER = "1 worker, 2 cores"
TWO_WORKERS = "2 workers"
INDEPENDENT = "two one-core runs"


def total_speed(*commands: harness.Command) -> Measurement:
    """Runs the commands at the same time."""
    with ThreadPoolExecutor() as pool:
        runs = pool.map(partial(harness.run, watch_memory=False), commands)
        return {SPEED: sum(run.records[-1][SPEED] for run in runs)}


def measure_case(settings: Settings, flags: str) -> Case:
    train: harness.Command = [*plain_training(settings), *flags.split()]
    pinned = [["taskset", "--cpu-list", str(core), *train] for core in os.sched_getaffinity(0)]
    setups = {
        ONE_CORE: partial(total_speed, pinned[0]),
        ONE_WORKER: partial(total_speed, train),
        TWO_WORKERS: partial(total_speed, [*train, "-n", "2"]),
        INDEPENDENT: partial(total_speed, *pinned),
    }
    return run_interleaved(setups, settings.rounds)


def measure(settings: Settings) -> Figures:
    return {flags: measure_case(settings, flags) for flags in CASES}


def tables(figures: Figures) -> list[Table]:
    def row(flags: str, case: Case) -> dict[str, str]:
        speeds = medians(case, SPEED)
        cells = {name: format_median(samples[SPEED]) for name, samples in case.items()}
        share = speeds[TWO_WORKERS] / speeds[INDEPENDENT]
        return {"examples/s": f"`{flags}`"} | cells | {"2 workers' share": f"{share:.0%}"}

    return [[row(flags, case) for flags, case in figures.items()]]


COMPARISON = Comparison(
    name="workers",
    title="a second worker",
    rounds=5,
    measure=measure,
    tables=tables,
    headlines=lambda _: [],
)
