"""Trains for a long time with eviction and checkpoints, and fails if the job's needs grow.

The log alternates between a busy stretch, whose new ids overflow --max-memory, and a quiet one,
in which --max-age shrinks the table. It is read again and again, but an id is long evicted by the
time it returns, so to the table it is new.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM
from statistics import median_low

import psutil

import harness
from comparison import Case, Comparison, Figures, Setting, Table

MINUTES, SLICES, SAMPLE_SECONDS, PATIENCE_SECONDS = 30, 6, 0.25, 60
WORKERS, BATCH, MAX_AGE, MAX_MIB, CHECKPOINT_EVERY = 2, 1024, 100, 32, 300
# A stretch is a whole number of the shuffle's windows, so the two kinds do not mix.
STRETCH_ROWS, NEW_IDS_WHEN_BUSY = 3 * 131_072, 4
JOB = "job"

# How far the last slice may be above the first after the warm-up: a factor, and an amount.
# Threads and files come and go with each checkpoint.
ALLOWANCE = {"MiB": (1.05, 0), "threads": (1, 1), "files": (1, 1), "folder, MiB": (1.25, 0)}


@dataclass(frozen=True)
class Checkpoint:
    number: int
    step: int
    rows: int


def write_log(folder: Path) -> tuple[Path, Path]:
    def line(row: int, new_ids: int) -> str:
        new = [str(row) if field < new_ids else "" for field in range(NEW_IDS_WHEN_BUSY)]
        # Any mix of clicks will do that depends on the site and is not all one.
        site = row % 101
        return f"{int(row * 2_654_435_761 % 211 < site)},{site},{row % 24},{','.join(new)}\n"

    header = f"click,site,hour,{','.join(f'visit{n}' for n in range(NEW_IDS_WHEN_BUSY))}\n"
    log, test = folder / "log.csv", folder / "test.csv"
    lines = [
        line(row, NEW_IDS_WHEN_BUSY if row < STRETCH_ROWS else 1) for row in range(2 * STRETCH_ROWS)
    ]
    log.write_text("".join([header, *lines]))
    test.write_text("".join([header, *lines[: 4 * BATCH]]))
    return log, test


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
    with contextlib.suppress(FileNotFoundError):  # a slice keeps its largest sample, not this one
        for path in model.rglob("*"):
            size += path.stat().st_size
    return size / 2**20


def watch(job: subprocess.Popen[bytes], model: Path, seconds: float) -> Case:
    """One slice: each process's medians, the folder's peak, and what the checkpoints hold."""
    samples: Case = defaultdict(lambda: defaultdict(list))
    earlier, seen, sizes = checkpoints(model), set(), []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(SAMPLE_SECONDS)
        if job.poll() is not None:
            raise harness.Failed(f"the job ended by itself, with status {job.returncode}")
        for process in harness.process_tree(job.pid):
            with contextlib.suppress(psutil.NoSuchProcess):  # the next look sees the job end
                rank = process.environ().get("ROWFERRY_RANK", f"process {process.pid}")
                own = samples["launcher" if process.pid == job.pid else f"worker {rank}"]
                own["MiB"].append(round(process.memory_info().rss / 2**20, 1))
                own["threads"].append(process.num_threads())
                own["files"].append(process.num_fds())
        sizes.append(folder_mib(model))
        seen |= checkpoints(model) - earlier
    if not seen:
        raise harness.Failed(f"no checkpoint in {seconds:.0f} s: the job is stuck, or needs longer")
    case: Case = {
        name: {field: [median_low(values)] for field, values in samples[name].items()}
        for name in sorted(samples)
    }
    case[JOB] = {
        "step": [max(saved.step for saved in seen)],
        "checkpoints": [max(saved.number for saved in seen)],
        "rows": [min(saved.rows for saved in seen), max(saved.rows for saved in seen)],
        "folder, MiB": [round(max(sizes), 1)],
    }
    return case


def stop(job: subprocess.Popen[bytes], rowferry: Path, model: Path) -> None:
    """Asks the job to save and leave, and checks that it did."""
    tree = harness.process_tree(job.pid)
    job.send_signal(SIGTERM)
    try:
        status = job.wait(PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        raise harness.Failed(f"the job outlived SIGTERM by {PATIENCE_SECONDS} s") from None
    if status != 128 + SIGTERM or any(process.is_running() for process in tree):
        raise harness.Failed(f"the job did not end cleanly; its status was {status}")
    harness.run([rowferry, "inspect", model], watch_memory=False)  # verifies every checkpoint


def soak(rowferry: Path, minutes: float) -> Figures:
    harness.SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=harness.SCRATCH) as folder:
        (log, test), model = write_log(Path(folder)), Path(folder, "model")
        flags = (
            f"--label click -n {WORKERS} --hidden 64,32 --batch {BATCH} --epochs 1000000"
            f" --max-age {MAX_AGE} --max-memory {MAX_MIB}MiB --when-full evict"
            f" --checkpoint-every {CHECKPOINT_EVERY}"
        )
        files: harness.Command = [log, "--test", test, "--out", model]
        said = harness.SCRATCH / "soak.log"
        harness.progress(f"the job's output goes to {said}")
        with (
            said.open("w") as out,
            subprocess.Popen(
                [rowferry, "train", *files, *flags.split()], stdout=out, stderr=out
            ) as job,
        ):
            try:
                figures, length = {}, minutes / SLICES
                for index in range(SLICES):
                    span = f"{index * length:.3g} to {(index + 1) * length:.3g}"
                    figures[span] = watch(job, model, 60 * length)
                    harness.progress(f"  minutes {span}: {figures[span]}")
                stop(job, rowferry, model)
                return figures
            finally:
                if job.poll() is None:
                    harness.kill_tree(job.pid)


def faults(figures: Figures) -> list[str]:
    _warm_up, first, *_, last = figures.values()
    if first.keys() != last.keys():
        return ["the job's processes changed"]
    found = [
        f"{name}: {field} grew from {first[name][field][0]:g} to {samples[field][0]:g}"
        for name, samples in last.items()
        for field, (factor, amount) in ALLOWANCE.items()
        if field in samples and samples[field][0] > first[name][field][0] * factor + amount
    ]
    # A cap only replaces rows, and age alone would let a busy stretch's rows pile up.
    fewest, most = zip(*(case[JOB]["rows"] for case in figures.values()), strict=True)
    if max(most) > 0.75 * MAX_AGE * BATCH * NEW_IDS_WHEN_BUSY:
        found.append("the cap evicted too few rows")
    if min(fewest[1:]) > 0.75 * max(most):
        found.append("age never shrank the table")
    return found


def new_ids(step: int) -> int:
    """How many ids that were new to the table the log has brought by a step."""
    epochs, rows = divmod(step * BATCH, 2 * STRETCH_ROWS)
    busy_rows = epochs * STRETCH_ROWS + min(rows, STRETCH_ROWS)
    return step * BATCH + busy_rows * (NEW_IDS_WHEN_BUSY - 1)


def tables(figures: Figures) -> list[Table]:
    def row(span: str, case: Case) -> dict[str, str]:
        job, processes = case[JOB], [samples for name, samples in case.items() if name != JOB]
        return {
            "minutes": span,
            **{
                field: " / ".join(f"{samples[field][0]:g}" for samples in processes)
                for field in ["MiB", "threads", "files"]
            },
            "folder, MiB": f"{job['folder, MiB'][0]:.0f}",
            "checkpoints so far": f"{job['checkpoints'][0]:,}",
            "million new ids so far": f"{new_ids(int(job['step'][0])) / 1e6:,.0f}",
            "rows held": "{:,} to {:,}".format(*job["rows"]),
        }

    return [[row(span, case) for span, case in figures.items()]]


def measure(setting: Setting) -> Figures:
    return soak(setting.rowferry, 1 if setting.is_quick else MINUTES)


COMPARISON = Comparison(
    name="soak", title="A long run", rounds=1, measure=measure, tables=tables, faults=faults
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=MINUTES, help=f"{MINUTES} by default")
    minutes = parser.parse_args().minutes
    if not minutes >= 0.5:
        parser.error("--minutes must be at least 0.5, so that every slice sees checkpoints")
    figures = soak(harness.build_rowferry(), minutes)
    print(*map(harness.markdown_table, tables(figures)))
    if found := faults(figures):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
