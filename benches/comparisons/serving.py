"""Scores DeepFM over HTTP beside onnxruntime in process, and follows a folder under that load."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import harness
import psutil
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

LOG_ROWS = 300_000
BODIES = 64
SECONDS = 5
INCREMENTS = 100
FIELDS = "rows_per_s", "p50_ms", "p99_ms"
OURS = "`rowferry score`, from JSON over HTTP"
BY_IDS = "onnxruntime, the exported graph on ids"
BY_NUMBERS = "onnxruntime, a plain Gather on row numbers"
FOLLOWING = "following"


def on_core(place: int) -> list[str | Path]:
    return ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[place])]


def write_requests(lines: list[str], rows: int, path: Path) -> Path:
    def row(line: str) -> dict[str, Any]:
        cells = line.split("\t")
        counts = {f"I{n}": int(cell) for n, cell in enumerate(cells[1:14], 1)}
        return counts | {f"C{n}": cell for n, cell in enumerate(cells[14:], 1)}

    bodies = ([*map(row, lines[at * rows :][:rows])] for at in range(BODIES))
    path.write_text("".join(json.dumps({"rows": body}) + "\n" for body in bodies if body))
    return path


@contextlib.contextmanager
def serving(settings: Settings, *arguments: str | Path) -> Iterator[tuple[str, int]]:
    """Yields the address and the process of a server on one core."""
    command: harness.Command = [
        *on_core(0),
        settings.rowferry,
        "score",
        *arguments,
        "--listen=127.0.0.1:0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            said = server.stderr.readline()
            if "listening on" not in said:
                raise harness.Failed(said)
            yield said.split()[-1], server.pid
        finally:
            server.terminate()


def wrk(address: str, requests: Path, seconds: int) -> list[str | Path]:
    script = harness.PEERS / "score_wrk.lua"
    load = ["wrk", "-t1", "-c1", f"-d{seconds}s", f"--script={script}"]
    return [*on_core(1), *load, f"http://{address}/v1/score", "--", requests]


def over_http(address: str, requests: Path, rows: int) -> Callable[[], Measurement]:
    def setup() -> Measurement:
        found = harness.run(wrk(address, requests, SECONDS), watch_memory=False).records[-1]
        if found["failed"]:
            raise harness.Failed(f"{found['failed']} requests failed")
        return {"rows_per_s": rows * found["per_s"], **{key: found[key] for key in FIELDS[1:]}}

    return setup


def follow(settings: Settings, folder: Path, requests: Path) -> Measurement:
    """Moves a run's checkpoints into a folder one by one, as a save does."""
    run, live = folder / "run", folder / "live"
    saving = ["--checkpoint-every=1", "--keep-checkpoints=999", "--batch=2048", "--epochs=1"]
    train: harness.Command = [
        settings.rowferry,
        "train",
        folder / "log",
        "--init",
        folder / "model",
        *saving,
    ]
    harness.run([*train, "--out", run])
    first, *later = sorted(run.glob("checkpoint-*"))
    live.mkdir()
    shutil.copy(run / "model.json", live)
    first.rename(live / first.name)
    body = requests.read_text().partition("\n")[0]
    delays: dict[bool, list[float]] = {True: [], False: []}
    memory = []
    scores: dict[int, list[float]] = {}
    mixed = 0
    with serving(settings, live, "--follow") as (address, pid):
        load = subprocess.Popen(wrk(address, requests, 999), stdout=subprocess.PIPE, text=True)
        client = HTTPConnection(address, timeout=60)

        def served_step() -> int:
            nonlocal mixed
            client.request("POST", "/v1/score", body)
            reply = json.load(client.getresponse())
            mixed += scores.setdefault(reply["step"], reply["scores"]) != reply["scores"]
            return int(reply["step"])

        try:
            for checkpoint in later:
                manifest = json.loads((checkpoint / "manifest.json").read_bytes())["contents"]
                checkpoint.rename(live / checkpoint.name)
                start = time.monotonic()
                while served_step() != manifest["step"] and time.monotonic() < start + 60:
                    pass
                delays[manifest["base"] is not None].append(time.monotonic() - start)
                memory.append(psutil.Process(pid).memory_info().rss / 2**20)
                if len(delays[True]) == INCREMENTS:
                    break
        finally:
            load.send_signal(signal.SIGINT)
        found = json.loads(load.communicate(timeout=60)[0].splitlines()[-1])
    return {
        "increments": len(delays[True]),
        "increment_s": max(delays[True], default=0),
        "full": len(delays[False]),
        "full_s": max(delays[False], default=0),
        "first_mib": min(memory[:10]),
        "last_mib": min(memory[-10:]),
        "mixed": mixed,
        **{key: found[key] for key in ["requests", "failed", "p99_ms"]},
    }


def measure(settings: Settings) -> Figures:
    figures = {}
    with tempfile.TemporaryDirectory(dir=harness.SCRATCH) as name:
        folder = Path(name)
        log, model, export = (folder / name for name in ["log", "model", "export"])
        harness.run([*peer_script("synthetic_log.py"), log, str(settings.size(LOG_ROWS))])
        # The requests are of rows that the model has not learnt.
        lines = log.read_text().splitlines()
        log.write_text("\n".join(lines[len(lines) // 10 :]))
        train: harness.Command = [settings.rowferry, "train", log, "--hidden=400,400", "--epochs=1"]
        harness.run([*train, "--out", model])
        harness.run([settings.rowferry, "export", model, export, "--format=onnx"])
        for rows in [1, 256]:
            requests = write_requests(lines, rows, folder / "requests")
            peer = [*on_core(0), *peer_script("score_onnx.py"), export, requests]
            peer.append(f"--seconds={SECONDS}")
            with serving(settings, model) as (address, _):
                setups = {
                    BY_IDS: command_setup(peer, *FIELDS),
                    BY_NUMBERS: command_setup([*peer, "--row-numbers"], *FIELDS),
                    OURS: over_http(address, requests, rows),
                }
                figures[str(rows)] = run_interleaved(setups, settings.rounds)
        once = {"rowferry": lambda: follow(settings, folder, requests)}
        figures[FOLLOWING] = run_interleaved(once, 1)
    return figures


def headlines(figures: Figures) -> list[Headline]:
    rates = medians(figures["256"], "rows_per_s")
    task = "Scoring DeepFM over HTTP, 256 rows a request"
    return [
        Headline(task, against, [rates[OURS] / rates[peer]], in_readme=True)
        for peer, against in [
            (BY_IDS, "onnxruntime in process, on ready-made ids"),
            (BY_NUMBERS, "onnxruntime in process, on row numbers"),
        ]
    ]


def tables(figures: Figures) -> list[Table]:
    speed = [
        {
            "rows a request": rows,
            "set-up": name,
            "rows/s": format_median(samples["rows_per_s"]),
            "p50, ms": format_median(samples["p50_ms"]),
            "p99, ms": format_median(samples["p99_ms"]),
        }
        for rows in ["256", "1"]
        for name, samples in figures[rows].items()
    ]
    found = {key: value for key, [value] in figures[FOLLOWING]["rowferry"].items()}
    facts = {
        f"The slowest of {found['increments']:g} increments": f"{found['increment_s']:.2f} s",
        f"The slowest of {found['full']:g} full checkpoints": f"{found['full_s']:.2f} s",
        "Requests that failed": f"{found['failed']:g} of {found['requests']:,.0f}",
        "Answers that differed from another of their step": f"{found['mixed']:g}",
        "p99 meanwhile": f"{found['p99_ms']:.1f} ms",
        "Memory at the start and at the end": "{first_mib:.0f} and {last_mib:.0f} MiB".format(
            **found
        ),
    }
    return [speed, [{"With `--follow`": name, "found": value} for name, value in facts.items()]]


def peers() -> list[str]:
    if not shutil.which("wrk"):
        raise Unavailable("wrk is not installed")
    return [python_package("onnxruntime", "onnxruntime")]


COMPARISON = Comparison(
    name="serving",
    title="serving",
    rounds=3,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
)
