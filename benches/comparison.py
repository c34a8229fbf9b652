"""The interface of a comparison, and the helpers that the comparisons share."""

import importlib.metadata
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import harness

CORES = 2

Measurement = Mapping[str, float]
"""What one run of one set-up found, by field."""
Setups = Mapping[str, Callable[[], Measurement]]
Samples = dict[str, list[float]]
"""For each field, its value in each round."""
Case = dict[str, Samples]
"""The samples of the set-ups that took turns on one workload."""
Figures = dict[str, Case]
Table = list[dict[str, str]]


class Unavailable(Exception):
    """A peer cannot run on this machine. The message says why."""


@dataclass(frozen=True)
class Settings:
    rowferry: Path
    rounds: int
    is_quick: bool
    """Workloads are cut down to try the scripts, and the figures mean nothing."""

    def size(self, full: int) -> int:
        return full // 20 if self.is_quick else full


@dataclass(frozen=True)
class Headline:
    """A line of a table of speed-ups."""

    task: str
    against: str
    speedups: Sequence[float]
    """The peer's time over rowferry's, in each case that the line covers."""
    remark: str = ""
    in_readme: bool = False
    """The README and its chart show the closest rivals. docs/benchmarks.md shows the others."""


@dataclass(frozen=True)
class Comparison:
    name: str
    title: str
    rounds: int
    measure: Callable[[Settings], Figures]
    tables: Callable[[Figures], list[Table]]
    headlines: Callable[[Figures], list[Headline]]
    peers: Callable[[], list[str]] = list
    """Names the peers with their versions, or raises `Unavailable`."""
    needs_package: bool = False
    cores: int | None = CORES


def run_interleaved(setups: Setups, rounds: int) -> Case:
    """Runs the set-ups in turn, so that a slow period of the machine affects them all."""
    case: Case = {name: {} for name in setups}
    for number in range(1, rounds + 1):
        for name, setup in setups.items():
            measured = {field: float(f"{value:.5g}") for field, value in setup().items()}
            harness.progress(f"  round {number}: {name}: {measured}")
            for field, value in measured.items():
                case[name].setdefault(field, []).append(value)
    return case


def command_setup(
    command: harness.Command, *fields: str, memory: bool = False
) -> Callable[[], Measurement]:
    """A set-up that keeps some fields of a command's last record, and perhaps its peak memory."""

    def setup() -> Measurement:
        run = harness.run(command, watch_memory=memory)
        found = {field: run.records[-1][field] for field in fields}
        if memory:
            found["peak_mib"] = run.peak_bytes / 2**20
            found["largest_peak_mib"] = run.largest_peak_bytes / 2**20
        return found

    return setup


def medians(case: Case, field: str) -> dict[str, float]:
    return {name: median(samples[field]) for name, samples in case.items()}


def python_package(name: str, title: str) -> str:
    try:
        return f"{title} {importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        raise Unavailable(f"{title} is not installed") from None


def peer_script(name: str) -> list[str | Path]:
    return [sys.executable, harness.PEERS / name]


def torchrun(ranks: int, script: Path, python: str | Path = sys.executable) -> list[str | Path]:
    launcher = [python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    on_loopback = ["env", "GLOO_SOCKET_IFNAME=lo", "NCCL_SOCKET_IFNAME=lo"]
    return [*on_loopback, *launcher, f"--nproc-per-node={ranks}", script]
