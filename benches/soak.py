"""Trains for a long time with eviction and checkpoints, and fails if its resource use grows.

A run of the full length writes its figures into docs/benchmarks.md. The log alternates between a
busy phase, whose new ids overflow --max-memory, and a quiet one, in which --max-age shrinks the
table. It is read again and again, but an id is long evicted when it returns, so it is new again.
"""

import argparse
import contextlib
import datetime
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low

import harness
import pages
import psutil

MINUTES = 30
INTERVALS = 6
SAMPLE_SECONDS = 0.5
STOP_TIMEOUT_SECONDS = 120
WORKERS = 2
BATCH = 1024
MAX_AGE = 100
MAX_MIB = 32
CHECKPOINT_EVERY = 1000
# A phase is a whole number of the shuffle's windows, so the two kinds do not mix.
PHASE_ROWS = 3 * 131_072
NEW_IDS_WHEN_BUSY = 4

# The last interval's median may be this many times the peak of the first one after the warm-up.
# Threads and files come and go with each checkpoint, and a busy machine shifts their medians.
ALLOWANCE = {"MiB": 1.05, "threads": 1, "files": 1}
# The three newest checkpoints, those that they build on, and the one being written.
MAX_FOLDER_MIB = 8 * MAX_MIB


@dataclass(frozen=True)
class Checkpoint:
    number: int
    step: int
    rows: int


@dataclass
class Interval:
    minutes: str
    samples: dict[str, dict[str, list[float]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )
    """For each process, the samples of each resource."""
    checkpoints: set[Checkpoint] = field(default_factory=set)
    folder_mib: float = 0


def write_log(folder: Path) -> tuple[Path, Path]:
    def line(row: int, new_ids: int) -> str:
        new = [str(row) if field < new_ids else "" for field in range(NEW_IDS_WHEN_BUSY)]
        # Any mix of clicks will do that depends on the site and is not all one.
        site = row % 101
        return f"{int(row * 2_654_435_761 % 211 < site)},{site},{row % 24},{','.join(new)}\n"

    header = f"click,site,hour,{','.join(f'visit{n}' for n in range(NEW_IDS_WHEN_BUSY))}\n"
    log = folder / "log.csv"
    test = folder / "test.csv"
    lines = [
        line(row, NEW_IDS_WHEN_BUSY if row < PHASE_ROWS else 1) for row in range(2 * PHASE_ROWS)
    ]
    log.write_text("".join([header, *lines]))
    test.write_text("".join([header, *lines[: 4 * BATCH]]))
    return log, test


def new_ids(step: int) -> int:
    """How many ids that were new to the table the log has brought by a step."""
    epochs, rows = divmod(step * BATCH, 2 * PHASE_ROWS)
    busy_rows = epochs * PHASE_ROWS + min(rows, PHASE_ROWS)
    return step * BATCH + busy_rows * (NEW_IDS_WHEN_BUSY - 1)


def checkpoints(model: Path) -> set[Checkpoint]:
    found = set()
    for folder in model.glob("checkpoint-*[0-9]"):
        with contextlib.suppress(FileNotFoundError):  # the job has just removed it
            contents = json.loads((folder / "manifest.json").read_text())["contents"]
            rows = sum(file["rows"] for table in contents["tables"] for file in table["files"])
            found.add(Checkpoint(contents["number"], contents["step"], rows))
    return found


def folder_mib(model: Path) -> float:
    size = 0
    with contextlib.suppress(FileNotFoundError):  # the job has just removed a file
        for path in model.rglob("*"):
            size += path.stat().st_size
    return size / 2**20


def monitor(job: subprocess.Popen[bytes], model: Path, start: float, minutes: float) -> Interval:
    interval = Interval(f"{start:.3g} to {start + minutes:.3g}")
    earlier = checkpoints(model)
    end = time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        time.sleep(SAMPLE_SECONDS)
        if job.poll() is not None:
            raise harness.Failed(f"the job ended by itself, with status {job.returncode}")
        for process in harness.process_tree(job.pid):
            with contextlib.suppress(psutil.NoSuchProcess):  # the next sample sees the job end
                # A worker that is only being started has no rank yet.
                rank = process.environ().get("ROWFERRY_RANK")
                if process.pid == job.pid or rank:
                    own = interval.samples[f"worker {rank}" if rank else "launcher"]
                    own["MiB"].append(round(process.memory_info().rss / 2**20, 1))
                    own["threads"].append(process.num_threads())
                    own["files"].append(process.num_fds())
        interval.folder_mib = max(interval.folder_mib, folder_mib(model))
        interval.checkpoints |= checkpoints(model) - earlier
    if not interval.checkpoints:
        raise harness.Failed(
            f"minutes {interval.minutes} had no checkpoint: the job is stuck or slow"
        )
    if len(interval.samples) != 1 + WORKERS or len(harness.process_tree(job.pid)) != 1 + WORKERS:
        raise harness.Failed(f"the job is not a launcher and {WORKERS} workers")
    return interval


def stop(job: subprocess.Popen[bytes], rowferry: Path, model: Path) -> None:
    """Asks the job to save and leave, and checks that it did."""
    tree = harness.process_tree(job.pid)
    job.terminate()
    try:
        status = job.wait(STOP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise harness.Failed(f"the job outlived SIGTERM by {STOP_TIMEOUT_SECONDS} s") from None
    if status != 128 + signal.SIGTERM or any(process.is_running() for process in tree):
        raise harness.Failed(f"the job did not end cleanly; its status was {status}")
    harness.run([rowferry, "inspect", model], watch_memory=False)  # verifies every checkpoint


def soak(rowferry: Path, minutes: float) -> list[Interval]:
    harness.SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=harness.SCRATCH) as folder:
        (log, test) = write_log(Path(folder))
        model = Path(folder, "model")
        flags = (
            f"--label click -n {WORKERS} --hidden 64,32 --batch {BATCH} --epochs 1000000 --no-valid"
            f" --max-age {MAX_AGE} --max-memory {MAX_MIB}MiB --when-full evict"
            f" --checkpoint-every {CHECKPOINT_EVERY}"
        )
        command: harness.Command = [rowferry, "train", log, "--test", test, "--out", model]
        log_file = harness.SCRATCH / "soak.log"
        harness.progress(f"the job's output goes to {log_file}")
        with (
            log_file.open("w") as out,
            subprocess.Popen([*command, *flags.split()], stdout=out, stderr=out) as job,
        ):
            try:
                intervals = []
                length = minutes / INTERVALS
                for index in range(INTERVALS):
                    intervals.append(monitor(job, model, index * length, length))
                    harness.progress(f"  {table_row(intervals[-1])}")
                stop(job, rowferry, model)
                return intervals
            finally:
                if job.poll() is None:
                    harness.kill_tree(job.pid)


def failed_checks(intervals: list[Interval]) -> list[str]:
    _warm_up, first, *_, last = intervals
    found = []
    for name, samples in last.samples.items():
        for resource, factor in ALLOWANCE.items():
            before = max(first.samples[name][resource])
            after = median_low(samples[resource])
            if after > before * factor:
                found.append(f"{name}: {resource} grew from at most {before:g} to {after:g}")
    if max(interval.folder_mib for interval in intervals) > MAX_FOLDER_MIB:
        found.append(f"the model's folder grew beyond {MAX_FOLDER_MIB} MiB")
    # A cap only replaces rows, and age alone would let a busy phase's rows pile up.
    rows = [saved.rows for interval in intervals for saved in interval.checkpoints]
    if max(rows) > 0.75 * MAX_AGE * BATCH * NEW_IDS_WHEN_BUSY:
        found.append("the cap evicted too few rows")
    if min(rows) > 0.75 * max(rows):
        found.append("age never shrank the table")
    return found


def table_row(interval: Interval) -> dict[str, str]:
    def cell(resource: str) -> str:
        per_process = (interval.samples[name][resource] for name in sorted(interval.samples))
        return " / ".join(f"{median_low(values):g} ({max(values):g})" for values in per_process)

    newest = max(interval.checkpoints, key=lambda saved: saved.number)
    rows = [saved.rows for saved in interval.checkpoints]
    return {
        "minutes": interval.minutes,
        **{resource: cell(resource) for resource in ALLOWANCE},
        "folder, MiB": f"{interval.folder_mib:.0f}",
        "checkpoints so far": f"{newest.number:,}",
        "million new ids so far": f"{new_ids(newest.step) / 1e6:,.0f}",
        "rows held": f"{min(rows):,} to {max(rows):,}",
    }


def publish(root: Path, section: str) -> None:
    pages.rewrite(root, pages.PAGE, {"figures": section}, "benches/soak.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=MINUTES, help=f"{MINUTES} by default")
    minutes = parser.parse_args().minutes
    if not minutes >= 1:
        parser.error("--minutes must be at least 1, so that every interval sees checkpoints")
    # The job would train for weeks, so it must end with this script.
    for number in [signal.SIGTERM, signal.SIGHUP]:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    trial = harness.SCRATCH / "quick"
    publish(trial, "")  # a page without its markers fails now, not after the run

    rowferry = harness.build_rowferry()
    version = harness.version(rowferry)
    intervals = soak(rowferry, minutes)
    found = failed_checks(intervals)
    section = "\n\n".join(
        [
            harness.markdown_table([table_row(interval) for interval in intervals]),
            f"**Failed:** {'; '.join(found)}." if found else "The run passed.",
            f"On {harness.hardware()}. {version}; {datetime.date.today()}.",
        ]
    )
    print(section, flush=True)
    publish(harness.ROOT if minutes >= MINUTES else trial, section)
    sys.exit(1 if found else 0)


if __name__ == "__main__":
    main()
