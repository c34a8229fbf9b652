"""What the benchmarks share: building, running and measuring commands, and reporting. For Linux."""

import contextlib
import itertools
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
PEERS = ROOT / "benches" / "peers"
SCRATCH = ROOT / "target" / "bench"

# Memory that a process gains after the last poll is missed, so poll often. Listing the processes
# takes CPU time from them, so only some polls do that.
POLL_SECONDS = 0.02
POLLS_PER_SEARCH = 10
DEADLINE_SECONDS = 300

Command = Sequence[str | Path]


class Failed(SystemExit):
    """A benchmark cannot go on. Uncaught, it ends the program with its message."""


@dataclass(frozen=True)
class Run:
    records: list[dict[str, Any]]
    """The JSON objects on standard output, one a line."""
    peak_bytes: int
    """The sum, over the command's whole process tree, of each process's peak resident size."""
    largest_peak_bytes: int
    """The peak of the largest process alone."""


def build_rowferry() -> Path:
    """Returns the binary that ROWFERRY_BINARY names, or else builds the release one."""
    if named := os.getenv("ROWFERRY_BINARY"):
        if not (ready := shutil.which(named)):
            raise Failed(f"ROWFERRY_BINARY is {named}, which is not a program; correct or unset it")
        return Path(ready).absolute()
    build = ["cargo", "build", "--release", "--message-format", "json-render-diagnostics"]
    result = subprocess.run(build, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        raise Failed("the release build failed")
    messages = map(json.loads, result.stdout.splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


def build_package() -> None:
    """Installs a release build of the Python package. The tests leave an unoptimized one."""
    develop = [sys.executable, "-m", "maturin", "develop", "--release", "--quiet"]
    environment = {**os.environ, "VIRTUAL_ENV": sys.prefix}
    if subprocess.call(develop, cwd=ROOT, env=environment, stdout=sys.stderr) != 0:
        raise Failed("the release build of the Python package failed")


def version(rowferry: Path) -> str:
    return subprocess.check_output([rowferry, "--version"], text=True, timeout=60).strip()


def run(
    command: Command, environment: Mapping[str, str] | None = None, *, watch_memory: bool = True
) -> Run:
    """Runs a command that prints JSON lines. If it fails, so does this, with its stderr."""
    peaks: dict[int, int] = {}
    command_line = shlex.join(map(str, command))
    deadline = time.monotonic() + DEADLINE_SECONDS
    with subprocess.Popen(
        command,
        env={**os.environ, **(environment or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        wait = POLL_SECONDS if watch_memory else DEADLINE_SECONDS
        for poll in itertools.count():
            try:
                output, errors = process.communicate(timeout=wait)
                break
            except subprocess.TimeoutExpired:
                if time.monotonic() >= deadline:
                    kill_tree(process.pid)
                    raise Failed(f"{command_line} did not end in {DEADLINE_SECONDS} s") from None
                if poll % POLLS_PER_SEARCH == 0:
                    tree = process_tree(process.pid)
                peaks |= peak_resident_bytes(tree)
    if process.returncode != 0:
        raise Failed(f"{errors}\n{command_line} exited with {process.returncode}")
    records = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return Run(records, sum(peaks.values()), max(peaks.values(), default=0))


def process_tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def kill_tree(pid: int) -> None:
    for process in process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def peak_resident_bytes(tree: Sequence[psutil.Process]) -> dict[int, int]:
    """The kernel's high-water mark so far for each live process in a tree, by process id."""
    peaks = {}
    for process in tree:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just exited
            status = Path(f"/proc/{process.pid}/status").read_text()
            if mark := re.search(r"VmHWM:\s*(\d+) kB", status):
                peaks[process.pid] = int(mark[1]) * 1024
    return peaks


def pin_to_cores(count: int) -> None:
    """Confines this process and all that it starts, so that no side gets more cores."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < count:
        raise Failed(f"this benchmark needs {count} cores, and has {len(allowed)}")
    os.sched_setaffinity(0, allowed[:count])


def hardware() -> str:
    """One line on the machine, as this process may use it."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    flags = cpuinfo.split()
    if "avx512f" in flags:
        simd = "AVX-512"
    elif "avx2" in flags:
        simd = "AVX2"
    else:
        simd = platform.machine()
    cores = len(os.sched_getaffinity(0))
    memory = psutil.virtual_memory().total / 2**30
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
