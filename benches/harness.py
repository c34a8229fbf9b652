"""What the benchmarks share: building, running and measuring commands, and reporting. For Linux."""

import contextlib
import itertools
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
PEERS = ROOT / "benches" / "peers"
SCRATCH = ROOT / "target" / "bench"

# What a process adds to its peak after the last look is missed, so look often. Finding the
# processes takes time from them, so that is done at only some looks.
POLL_SECONDS = 0.02
POLLS_PER_SEARCH = 10

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Run:
    records: list[dict[str, Any]]
    """The JSON objects on standard output, one a line."""
    peak_bytes: int
    """The sum, over the command's whole process tree, of each process's peak resident size."""
    largest_peak_bytes: int
    """The peak of the largest process alone."""


def build_rowferry() -> Path:
    """Builds the release binary and returns its path."""
    build = ["cargo", "build", "--release", "--message-format", "json-render-diagnostics"]
    result = subprocess.run(build, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        sys.exit("the release build failed")
    messages = map(json.loads, result.stdout.splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


def run(
    command: Command, environment: Mapping[str, str] | None = None, *, watch_memory: bool = True
) -> Run:
    """Runs a command that prints JSON lines. If it fails, exits with what it wrote to stderr."""
    peaks: dict[int, int] = {}
    with subprocess.Popen(
        command,
        env={**os.environ, **(environment or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        root = psutil.Process(process.pid)
        for poll in itertools.count():
            try:
                output, errors = process.communicate(timeout=POLL_SECONDS if watch_memory else None)
                break
            except subprocess.TimeoutExpired:
                if poll % POLLS_PER_SEARCH == 0:
                    tree = [root, *root.children(recursive=True)]
                peaks |= peak_resident_bytes(tree)
    if process.returncode != 0:
        sys.exit(f"{errors}\n{shlex.join(map(str, command))} exited with {process.returncode}")
    records = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return Run(records, sum(peaks.values()), max(peaks.values(), default=0))


def take_turns(
    setups: dict[str, Command], rounds: int, *, watch_memory: bool = True
) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in setups}
    for number in range(1, rounds + 1):
        for name, command in setups.items():
            runs[name].append(run(command, watch_memory=watch_memory))
            progress(f"  round {number}: {name}: {runs[name][-1].records[-1]}")
    return runs


def middle(runs: list[Run], field: str) -> float:
    return median(float(run.records[-1][field]) for run in runs)


def peak_resident_bytes(tree: Sequence[psutil.Process]) -> dict[int, int]:
    """The kernel's high-water mark so far for each live process in a tree, by process id."""
    peaks = {}
    for process in tree:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just exited
            status = Path(f"/proc/{process.pid}/status").read_text()
            if mark := re.search(r"VmHWM:\s*(\d+) kB", status):
                peaks[process.pid] = int(mark[1]) * 1024
    return peaks


def keep_to_cores(count: int) -> None:
    """Confines this process and all that it starts, so that no side gets more cores."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < count:
        sys.exit(f"this benchmark needs {count} cores, and has {len(allowed)}")
    os.sched_setaffinity(0, allowed[:count])


def hardware() -> str:
    """One line on the machine, as this process may use it."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    flags = cpuinfo.split()
    simd = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else platform.machine()
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return f"{cores} cores of {model[1] if model else 'a CPU'} ({simd}), {memory:.0f} GiB of memory"


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Lines up rows that have the same keys, which become the header."""
    header = list(rows[0])
    widths = [max(len(name), *(len(row[name]) for row in rows)) for name in header]

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(map(str.ljust, cells, widths)) + " |"

    body = [line([row[name] for name in header]) for row in rows]
    return "\n".join([line(header), line(["-" * width for width in widths]), *body])


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
