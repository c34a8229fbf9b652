"""The marked regions of docs/scaling.md."""

from collections.abc import Mapping

import harness

from .job import Upkeep
from .model import IDS, Cost, Model, Setup, Shape, table_bytes

PROJECTED = [(16, 10**7), (64, 10**8), (256, 10**9)]
LINK_BYTES_PER_SECOND = 25e9 / 8
COLUMNS = {
    "Worker MB": ("worker_bytes", 1e-6),
    "Calls": ("calls", 1),
    "Server MB": ("server_bytes", 1e-6),
    "Server ms": ("server_seconds", 1e3),
}


def number(value: float) -> str:
    """Three digits, or a dash for nothing."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,g}" if 0.001 <= rounded < 1000 else f"{rounded:,.0f}" if value >= 1 else "–"


def in_columns(cost: Cost) -> dict[str, float]:
    return {title: getattr(cost, name) * unit for title, (name, unit) in COLUMNS.items()}


def beside_model(found: float, predicted: float) -> str:
    error = round(100 * (predicted / found - 1)) if found and predicted else 0
    return f"{number(found)} ({error:+}%)" if error else number(found)


def measured(costs: Mapping[Shape, Cost], model: Model) -> str:
    rows = []
    for shape in (shape for shape in costs if shape.ids == IDS):
        found, predicted = in_columns(costs[shape]), in_columns(model.predict(shape))
        cells = {title: beside_model(found[title], predicted[title]) for title in COLUMNS}
        rows.append({"Set-up": shape.setup.value, "Workers": str(shape.workers)} | cells)
    return harness.markdown_table(rows)


def constants(costs: Mapping[Shape, Cost], model: Model) -> str:
    largest = max(costs, key=lambda shape: (shape.servers, shape.ids))
    found, predicted = costs[largest].distinct_ids, model.predict(largest).distinct_ids
    call, row, byte = model.seconds
    return (
        f"*h* = {model.call_bytes:.0f} bytes, *a* = {number(call * 1e6)} µs, "
        f"*b* = {number(row * 1e9)} ns and *c* = {number(byte * 1e9)} ns.\n"
        f"With {largest.rows:,} rows, *D* is {predicted:,.0f}; the workers counted {found:,.0f}."
    )


def projected(model: Model) -> str:
    rows = []
    for shape in (Shape(setup, *size) for setup in Setup for size in PROJECTED):
        cost = model.predict(shape)
        seconds = max(cost.worker_bytes, cost.server_bytes) / 2 / LINK_BYTES_PER_SECOND
        figures = in_columns(cost) | {
            "Wire ms": seconds * 1e3,
            "Table GB": table_bytes(shape) / 1e9,
        }
        rows.append(
            {"Set-up": shape.setup.value, "Workers": str(shape.workers), "Rows": f"{shape.rows:,}"}
            | {title: number(figure) for title, figure in figures.items()}
        )
    return harness.markdown_table(rows)


def upkeep(by_workers: Mapping[int, Upkeep]) -> str:
    def row(workers: int, found: Upkeep) -> dict[str, str]:
        figures = {
            "Connections": found.connections,
            "Joining, kB": [size / 1e3 for size in found.joining],
            "Idle, bytes/s": found.idle_per_second,
            "Waiting for a late rank, bytes/s": found.waiting_per_second,
        }
        cells = {title: " / ".join(map(number, pair)) for title, pair in figures.items()}
        return {"Workers": str(workers)} | cells

    return harness.markdown_table([row(*entry) for entry in by_workers.items()])
