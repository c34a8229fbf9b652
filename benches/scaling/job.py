"""Runs a job on the simulated hosts, and reads what it costs from the kernel and the servers."""

import contextlib
import ctypes
import http.client
import json
import os
import re
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TextIO

import harness

from . import network
from .model import EXPONENT, WEIGHTS, WIDTH, Cost, Setup, Shape

PORT = 7164
METRICS_PORT = 7165
DEADLINE_SECONDS = 120
WATCHED_SECONDS = 4
SOCKET = network.FOLDER / "requests"
TOKEN = network.FOLDER / "token"
TIMELINE = network.FOLDER / "timeline.json"
# Ranks that wait must yield their core, which Linux lets them do only within one session.
MPIRUN = (
    "mpirun.openmpi --leave-session-attached --mca mpi_yield_when_idle 1 --bind-to none "
    "--allow-run-as-root --mca pml ob1 --mca btl self,tcp --mca plm_rsh_no_tree_spawn 1 "
    f"--mca plm_rsh_agent {network.ENTER}"
).split()
ROUTES = {Setup.WHOLE_TABLE: "none", Setup.GATHERED_ROWS: "gathered"}


@dataclass(frozen=True)
class Overhead:
    """The costs outside of steps. Each has rank 0's value, then the mean of the other workers."""

    connections: Sequence[float]
    joining: Sequence[float]
    idle_per_second: Sequence[float]
    waiting_per_second: Sequence[float]


def host_names(kind: str, count: int) -> list[str]:
    return [f"{kind}{number}" for number in range(count)]


def rank_program(rowferry: Path) -> Path:
    return rowferry.parent / "examples" / "scale_rank"


def cpu_seconds(pid: int) -> float:
    """To the nanosecond, where /proc has hundredths of a second."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) != 0:
        raise harness.Failed(f"the server with process id {pid} has ended")
    return time.clock_gettime(clock.value)


def row_threads_seconds(pid: int) -> float:
    """The CPU time of the threads on which a worker makes its calls and serves its shard."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    busy = (it for it in threads if (it / "comm").read_text() in ("rf-io\n", "rf-compute\n"))
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in busy) / 1e9


def calls_answered(host: str, per_bundle: int) -> int:
    """The calls that came over the network. A server also counts those inside each bundle."""
    connection = http.client.HTTPConnection(host, METRICS_PORT, timeout=DEADLINE_SECONDS)
    with contextlib.closing(connection):
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    found = re.findall(r'^rowferry_call_seconds_count\{method="(\w+)"\} (\d+)$', page, re.MULTILINE)
    counts = {method: int(count) for method, count in found}
    return sum(counts.values()) - counts.get("Bundle", 0) * per_bundle


def increase(before: Sequence[float], after: Sequence[float], per: float) -> list[float]:
    return [(late - early) / per for early, late in zip(before, after, strict=True)]


class Job:
    """Workers, and `rowferry serve` processes on hosts of their own, idle between requests."""

    def __init__(self, shape: Shape, cleanup: contextlib.ExitStack) -> None:
        self.shape = shape
        self.cleanup = cleanup
        self.workers = host_names("worker", shape.hosts)
        self.servers = host_names("server", shape.servers)
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("ROWFERRY_")
        } | {"ROWFERRY_TIMEOUT": str(DEADLINE_SECONDS), "TMPDIR": str(network.FOLDER)}
        self.server_processes: list[subprocess.Popen[bytes]] = []
        self.worker_processes: list[subprocess.Popen[bytes]] = []
        self.ranks: list[tuple[int, int, TextIO]] = []
        """Each one's number, process id and socket."""
        self.joining: list[float] = []

    def start(
        self, host: str, command: harness.Command, **variables: str
    ) -> subprocess.Popen[bytes]:
        command = network.on(host, command)
        environment = self.environment | variables
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)
        return process

    def serve(self, rowferry: Path) -> None:
        TOKEN.write_text(secrets.token_hex(16))
        cores = sorted(os.sched_getaffinity(0))
        for number, host in enumerate(self.servers):
            # On one core, a server has no helper threads whose spinning would count as work.
            command = f"serve --listen {host}:{PORT} --metrics {host}:{METRICS_PORT} --log warn"
            pinned = ["taskset", "--cpu-list", str(cores[number % len(cores)]), str(rowferry)]
            self.server_processes.append(
                self.start(host, [*pinned, *command.split(), "--token-file", TOKEN])
            )
        for host in self.servers:
            self.await_port(host, METRICS_PORT)
        self.environment["ROWFERRY_CONNECT"] = ",".join(f"{host}:{PORT}" for host in self.servers)
        self.environment["ROWFERRY_SERVER_TOKEN"] = TOKEN.read_text()

    def attempts(self, awaited: str) -> Iterator[None]:
        """Yields once for each attempt, until a process ends or the deadline passes."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        while time.monotonic() < deadline:
            if any(
                process.poll() is not None
                for process in self.server_processes + self.worker_processes
            ):
                break
            yield
            time.sleep(0.01)
        raise harness.Failed(f"{self.shape}: {awaited} did not come up")

    def await_port(self, host: str, port: int) -> None:
        for _ in self.attempts(f"{host}:{port}"):
            with contextlib.suppress(ConnectionRefusedError):
                socket.create_connection((host, port), DEADLINE_SECONDS).close()
                return

    def launch(self, rowferry: Path) -> None:
        setup = self.shape.setup
        rows = self.shape.rows
        weights = WEIGHTS + (rows * WIDTH if setup is Setup.WHOLE_TABLE else 0)
        shards = 1
        if setup is Setup.ONE_SERVER:
            weights = 0
            shards = self.shape.workers
        arguments = [SOCKET, ROUTES.get(setup, "sharded"), weights, rows, WIDTH, EXPONENT, shards]
        program: harness.Command = [rank_program(rowferry), *map(str, arguments)]
        first = self.workers[0]
        if setup not in (Setup.ALL_SERVER, Setup.ONE_SERVER):
            hosts = ",".join(f"{host}:{self.shape.per_host}" for host in self.workers)
            mpirun = [*MPIRUN, "--host", hosts, *map(str, program)]
            self.worker_processes.append(self.start(first, mpirun, ROWFERRY_COLLECTIVE="mpi"))
            return
        self.environment |= {
            "ROWFERRY_COLLECTIVE": "pserver" if setup is Setup.ALL_SERVER else "auto",
            "ROWFERRY_SIZE": str(self.shape.workers),
            "ROWFERRY_RENDEZVOUS": f"{first}:{PORT}",
            "ROWFERRY_TOKEN": secrets.token_hex(16),
        }
        if setup is Setup.ONE_SERVER:
            # The server has the first core to itself.
            others = ",".join(map(str, sorted(os.sched_getaffinity(0))[1:]))
            program = ["taskset", "--cpu-list", others, *program]
        for rank in range(self.shape.workers):
            host = self.workers[rank // self.shape.per_host]
            self.worker_processes.append(
                self.start(host, list(map(str, program)), ROWFERRY_RANK=str(rank))
            )

    def join(self, rowferry: Path) -> None:
        SOCKET.unlink(missing_ok=True)
        before = network.traffic(self.workers)
        with socket.create_server(str(SOCKET), family=socket.AF_UNIX, backlog=1024) as listener:
            listener.setblocking(False)
            self.launch(rowferry)
            for _ in self.attempts("the workers"):
                with contextlib.suppress(BlockingIOError), listener.accept()[0] as connection:
                    connection.settimeout(DEADLINE_SECONDS)
                    stream = self.cleanup.enter_context(connection.makefile("rw"))
                    rank, pid = map(int, stream.readline().split())
                    self.ranks.append((rank, pid, stream))
                if len(self.ranks) == self.shape.workers:
                    break
        self.ranks.sort()
        self.joining = increase(before, network.traffic(self.workers), per=1)

    def request_steps(self, steps: int, ids: int, ranks: slice = slice(None)) -> None:
        for _, _, stream in self.ranks[ranks]:
            print(steps, ids, file=stream, flush=True)

    def await_steps(self) -> list[int]:
        """How many distinct ids each rank had."""
        answers = [stream.readline() for _, _, stream in self.ranks]
        if not all(answers):
            raise harness.Failed(f"{self.shape}: a rank ended early")
        return list(map(int, answers))

    def measure_steps(self, steps: int, ids: int, runs: int) -> Cost:
        """The cost of a step whose rows exist, in the run with the median server time."""
        self.request_steps(steps, ids)
        self.await_steps()
        costs = [self.repeat_steps(steps, ids) for _ in range(runs)]
        return sorted(costs, key=lambda cost: cost.server_seconds)[runs // 2]

    def repeat_steps(self, steps: int, ids: int) -> Cost:
        # Asking for the calls takes bytes and time, so it comes first and last.
        calls = self.calls_answered()
        before = self.counters()
        self.request_steps(steps, ids)
        distinct = self.await_steps()
        workers, servers, seconds = (
            increase(early, late, steps)
            for early, late in zip(before, self.counters(), strict=True)
        )
        answered = increase(calls, self.calls_answered(), steps)
        return Cost(
            distinct_ids=fmean(distinct) / steps,
            worker_bytes=fmean(workers),
            calls=sum(answered) / len(self.workers),
            server_bytes=max(servers, default=0),
            server_seconds=sum(seconds),
        )

    def calls_answered(self) -> list[int]:
        return [calls_answered(host, self.shape.per_host) for host in self.servers]

    def counters(self) -> list[Sequence[float]]:
        seconds = [cpu_seconds(server.pid) for server in self.server_processes[:1]]
        if self.shape.setup is Setup.IN_WORKERS:
            seconds = [fmean(row_threads_seconds(pid) for _, pid, _ in self.ranks)]
        return [network.traffic(self.workers), network.traffic(self.servers), seconds]

    def traffic_per_second(self) -> list[float]:
        before = network.traffic(self.workers)
        start = time.monotonic()
        time.sleep(WATCHED_SECONDS)
        return increase(before, network.traffic(self.workers), time.monotonic() - start)

    def measure_overhead(self) -> Overhead:
        """Needs three workers: rank 0, one that is late, and one that waits for it."""
        idle = self.traffic_per_second()
        self.request_steps(1, 1, slice(-1))
        time.sleep(0.5)
        waiting = self.traffic_per_second()[:-1]
        self.request_steps(1, 1, slice(-1, None))
        self.await_steps()
        connections: list[float] = [network.connections(pid) for _, pid, _ in self.ranks]
        figures = [connections, self.joining, idle, waiting]
        return Overhead(*([first, fmean(others)] for first, *others in figures))

    def finish(self) -> None:
        for _, _, stream in self.ranks:
            stream.close()
        if any(process.wait(DEADLINE_SECONDS) != 0 for process in self.worker_processes):
            raise harness.Failed(f"{self.shape}: the job failed as it ended")


@contextlib.contextmanager
def running(shape: Shape, rowferry: Path, **variables: str) -> Iterator[Job]:
    with contextlib.ExitStack() as cleanup:
        job = Job(shape, cleanup)
        job.environment |= variables
        job.serve(rowferry)
        job.join(rowferry)
        yield job
        job.finish()


def calls_in_timeline(shape: Shape, rowferry: Path, steps: int) -> float:
    """One host's calls over the network in a step, for shards that have no page of metrics."""
    with running(shape, rowferry, ROWFERRY_TIMELINE=str(TIMELINE)) as job:
        job.request_steps(steps, shape.ids)
        job.await_steps()
    names = (event.get("name", "") for event in json.loads(TIMELINE.read_text()))
    calls = sum(bool(re.match(r"(Bundle|Send) to shard \d+ at ", name)) for name in names)
    return calls / steps / shape.hosts
