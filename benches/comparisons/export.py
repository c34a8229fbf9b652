"""Exports a table of 4 GB in both formats, and watches the memory that it takes."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import harness
from comparison import (
    Comparison,
    Figures,
    Measurement,
    Settings,
    Table,
    peer_script,
    run_interleaved,
)
from rounding import format_median

CASE = "one table"
LOG_ROWS = 1_100_000


def exporting(settings: Settings, model: Path, format: str) -> Callable[[], Measurement]:
    def setup() -> Measurement:
        out = model.with_name(format)
        start = time.monotonic()
        run = harness.run([settings.rowferry, "export", model, out, f"--format={format}"])
        seconds = time.monotonic() - start
        written = sum(path.stat().st_size for path in out.iterdir())
        shutil.rmtree(out)
        return {"seconds": seconds, "gb": written / 1e9, "peak_mb": run.peak_bytes / 1e6}

    return setup


def measure(settings: Settings) -> Figures:
    with tempfile.TemporaryDirectory(dir=harness.SCRATCH) as folder:
        log, model = Path(folder, "log"), Path(folder, "model")
        harness.run([*peer_script("synthetic_log.py"), log, str(settings.size(LOG_ROWS))])
        flags = ["--model=fm", "--dim=256", "--epochs=1", "--holdout=0", "--no-valid"]
        harness.run([settings.rowferry, "train", log, *flags, "--out", model])
        setups = {format: exporting(settings, model, format) for format in ["parquet", "onnx"]}
        return {CASE: run_interleaved(setups, settings.rounds)}


def tables(figures: Figures) -> list[Table]:
    titles = {"GB written": "gb", "seconds": "seconds", "peak memory, MB": "peak_mb"}
    return [
        [
            {"`--format`": name}
            | {title: format_median(samples[key]) for title, key in titles.items()}
            for name, samples in figures[CASE].items()
        ]
    ]


COMPARISON = Comparison(
    name="export",
    title="export",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=lambda _: [],
)
