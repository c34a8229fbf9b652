"""The workload, and the cost model that docs/scaling.md sets out."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

WEIGHTS = 330_000
WIDTH = 16
IDS = 1024 * 26
EXPONENT = 1.05
DENSE_BYTES = 4 * WEIGHTS
# An id and its row, and then the id and its gradient.
ROW_BYTES = 2 * (8 + 4 * WIDTH)

# These mirror the fallback route's slice sizes and the size of a collective's signature.
SMALLEST_SLICE = 64 << 10
LARGEST_SLICE = 512 << 10
SIGNATURE_BYTES = 128
# Weights, Adagrad's state and the index.
SHARDED_ROW_BYTES = 8 * WIDTH + 26


class Setup(enum.Enum):
    HYBRID = "hybrid"
    IN_WORKERS = "hybrid, shards in the workers"
    ONE_SERVER = "hybrid, just the first server"
    ALL_SERVER = "all-server"
    GATHERED_ROWS = "all-allreduce, rows gathered"
    WHOLE_TABLE = "all-allreduce, whole table"


@dataclass(frozen=True)
class Shape:
    setup: Setup
    workers: int
    rows: int
    ids: int = IDS
    per_host: int = 1

    def __str__(self) -> str:
        return f"{self.setup.value} on {self.hosts} × {self.per_host} workers"

    @property
    def hosts(self) -> int:
        return self.workers // self.per_host

    @property
    def servers(self) -> int:
        if self.setup is Setup.ONE_SERVER:
            return 1
        return self.workers if self.setup in (Setup.HYBRID, Setup.ALL_SERVER) else 0


@dataclass(frozen=True)
class Cost:
    """Of one step. Bytes are those sent plus those received."""

    distinct_ids: float
    worker_bytes: float
    calls: float
    """By one host."""
    server_bytes: float
    """Of the busiest server."""
    server_seconds: float
    """The CPU time of the first server, which has a part in every collective that servers do."""


def distinct_ids(shape: Shape) -> float:
    """The sum over all ids of the chance to be in a batch, taken over ranges of similar ids."""
    edges = np.unique(np.geomspace(1, shape.rows + 1, 4000).round())
    counts = np.diff(edges)
    weights = ((edges[:-1] + edges[1:] - 1) / 2) ** -EXPONENT
    chances = weights / (counts @ weights)
    return float(counts @ (1 - (1 - chances) ** shape.ids))


def dense_parts(shape: Shape) -> tuple[int, int]:
    """The chunks of an all-server job's dense gradient, and the servers that share each."""
    chunks = math.ceil(DENSE_BYTES / (LARGEST_SLICE * shape.servers))
    smallest = min(SMALLEST_SLICE, max((1 << 20) // shape.workers, 4 << 10))
    return chunks, min(shape.servers, math.ceil(DENSE_BYTES / smallest))


def server_work(shape: Shape) -> tuple[float, float, float, float]:
    """The calls, workers' requests, rows and dense bytes that the first server gets."""
    if shape.setup is Setup.ALL_SERVER:
        chunks, slices = dense_parts(shape)
        calls = shape.workers * (2 + chunks)
        return calls, calls, distinct_ids(shape), shape.workers * DENSE_BYTES / slices
    return (shape.hosts, shape.workers, distinct_ids(shape), 0) if shape.servers else (0, 0, 0, 0)


def table_bytes(shape: Shape) -> float:
    """The memory for the table on each host that holds any of it."""
    if shape.servers:
        return shape.rows * SHARDED_ROW_BYTES / shape.servers
    copies = 3 if shape.setup is Setup.WHOLE_TABLE else 2
    return shape.rows * 4 * WIDTH * copies


@dataclass(frozen=True)
class Model:
    call_bytes: float
    seconds: tuple[float, ...]
    """For each part of `server_work`."""

    @classmethod
    def fit(cls, measured: Mapping[Shape, Cost]) -> "Model":
        """By least squares on the relative error of time. Headers stand out in small batches."""
        served = {shape: cost for shape, cost in measured.items() if shape.servers}
        work = [
            np.array(server_work(shape)) / cost.server_seconds for shape, cost in served.items()
        ]
        seconds = np.linalg.lstsq(np.array(work), np.ones(len(work)))[0]
        headers = [
            (cost.server_bytes - cost.distinct_ids * ROW_BYTES) / cost.calls
            for shape, cost in served.items()
            if shape.ids < IDS and shape.per_host == 1
        ]
        return cls(float(np.median(headers)), tuple(map(float, seconds)))

    def predict(self, shape: Shape) -> Cost:
        """A worker's bytes hold only where it has a host to itself."""
        workers = shape.workers
        distinct = distinct_ids(shape)
        calls = shape.servers
        ring = 4 * (workers - 1) / workers
        signatures = 2 * (workers - 1) * SIGNATURE_BYTES
        match shape.setup:
            case Setup.HYBRID | Setup.IN_WORKERS | Setup.ONE_SERVER:
                payload = distinct * ROW_BYTES + ring * DENSE_BYTES + signatures
            case Setup.ALL_SERVER:
                payload = distinct * ROW_BYTES + 2 * DENSE_BYTES
                calls += 1 + math.prod(dense_parts(shape))
            case Setup.GATHERED_ROWS:
                payload = (workers - 1) * distinct * ROW_BYTES + ring * DENSE_BYTES + 3 * signatures
            case Setup.WHOLE_TABLE:
                payload = ring * (DENSE_BYTES + 4 * WIDTH * shape.rows) + signatures
        work = server_work(shape)
        return Cost(
            distinct_ids=distinct,
            worker_bytes=payload + calls * self.call_bytes,
            calls=calls,
            server_bytes=float(np.dot(work, [0, self.call_bytes, ROW_BYTES, 2])),
            server_seconds=float(np.dot(work, self.seconds)),
        )
