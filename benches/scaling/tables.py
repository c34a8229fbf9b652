"""The marked regions of docs/scaling.md."""

from collections.abc import Mapping

import harness
from rounding import significant

from .job import Overhead
from .model import IDS, Cost, Model, Setup, Shape, table_bytes

ONE_PER_HOST = [Setup.HYBRID, Setup.ALL_SERVER, Setup.GATHERED_ROWS, Setup.WHOLE_TABLE]
PROJECTED = [(16, 10**7), (64, 10**8), (256, 10**9)]
LINK_BYTES_PER_SECOND = 25e9 / 8
COLUMNS = {
    "Worker MB": ("worker_bytes", 1e-6),
    "Calls": ("calls", 1),
    "Server MB": ("server_bytes", 1e-6),
    "Server ms": ("server_seconds", 1e3),
}


def number(value: float, digits: int = 3) -> str:
    """Shows a dash for nothing."""
    if value < 0.001:
        return "–"
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,g}" if rounded < 1000 else f"{rounded:,.0f}"


def cell(title: str, value: float) -> str:
    """Bytes and calls repeat between runs. Times do not, so they get only two digits."""
    return number(value, 2 if title.endswith(" ms") else 3)


def in_columns(cost: Cost) -> dict[str, float]:
    return {title: getattr(cost, name) * unit for title, (name, unit) in COLUMNS.items()}


def with_model_error(title: str, found: float, predicted: float) -> str:
    error = round(100 * (predicted / found - 1)) if found and predicted else 0
    return f"{cell(title, found)} ({error:+}%)" if error else cell(title, found)


def measured(costs: Mapping[Shape, Cost], model: Model) -> str:
    rows = []
    for shape in costs:
        if shape.ids != IDS or shape.per_host > 1:
            continue
        found = in_columns(costs[shape])
        predicted = in_columns(model.predict(shape))
        cells = {
            title: with_model_error(title, found[title], predicted[title]) for title in COLUMNS
        }
        rows.append({"Set-up": shape.setup.value, "Workers": str(shape.workers)} | cells)
    return harness.markdown_table(rows)


def shared_hosts(costs: Mapping[Shape, Cost], model: Model) -> str:
    def row(shape: Shape, source: str, calls: float, milliseconds: str) -> dict[str, str]:
        return {
            "Set-up": shape.setup.value,
            "Hosts × workers": f"{shape.hosts} × {shape.per_host}",
            "Source": source,
            "Calls by a host": number(calls),
            "Calls to a shard": number(calls * shape.hosts / (shape.servers or shape.workers)),
            "Server ms": milliseconds,
        }

    rows = []
    for shape, cost in costs.items():
        if shape.ids == IDS and shape.per_host > 1:
            predicted = model.predict(shape).server_seconds * 1e3
            time = with_model_error("Server ms", cost.server_seconds * 1e3, predicted)
            rows.append(row(shape, "measured", cost.calls, time))
    shape = Shape(Setup.HYBRID, *PROJECTED[-1], per_host=8)
    cost = model.predict(shape)
    rows.append(row(shape, "projected", cost.calls, cell("Server ms", cost.server_seconds * 1e3)))
    return harness.markdown_table(rows)


def constants(costs: Mapping[Shape, Cost], model: Model) -> str:
    largest = max(costs, key=lambda shape: (shape.servers, shape.ids))
    found = costs[largest].distinct_ids
    predicted = model.predict(largest).distinct_ids
    call, request, row, byte = model.seconds
    return (
        f"*h* = {model.call_bytes:.0f} bytes, *a* = {significant(call * 1e6)} µs, "
        f"*q* = {significant(request * 1e6)} µs, "
        f"*b* = {significant(row * 1e9)} ns and *c* = {significant(byte * 1e9)} ns.\n"
        f"With {largest.rows:,} rows, *D* is {predicted:,.0f}; the workers counted {found:,.0f}."
    )


def projected(model: Model) -> str:
    rows = []
    for shape in (Shape(setup, *size) for setup in ONE_PER_HOST for size in PROJECTED):
        cost = model.predict(shape)
        seconds = max(cost.worker_bytes, cost.server_bytes) / 2 / LINK_BYTES_PER_SECOND
        figures = in_columns(cost) | {
            "Wire ms": seconds * 1e3,
            "Table GB": table_bytes(shape) / 1e9,
        }
        rows.append(
            {"Set-up": shape.setup.value, "Workers": str(shape.workers), "Rows": f"{shape.rows:,}"}
            | {title: cell(title, figure) for title, figure in figures.items()}
        )
    return harness.markdown_table(rows)


def overhead(by_workers: Mapping[int, Overhead]) -> str:
    def row(workers: int, found: Overhead) -> dict[str, str]:
        figures = {
            "Connections": found.connections,
            "Joining, kB": [size / 1e3 for size in found.joining],
            "Idle, bytes/s": found.idle_per_second,
            "Waiting for a late rank, bytes/s": found.waiting_per_second,
        }
        cells = {title: " / ".join(map(number, pair)) for title, pair in figures.items()}
        return {"Workers": str(workers)} | cells

    return harness.markdown_table([row(*entry) for entry in by_workers.items()])
