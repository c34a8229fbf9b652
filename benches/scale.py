"""Measures a step on 1 to 16 workers, fits the cost model, and writes both into docs/scaling.md.

Every host is a network namespace. This builds and uses the release profile, unless
ROWFERRY_BINARY names a `rowferry` that has `examples/scale_rank` in its folder.
"""

import argparse
import dataclasses
import datetime
import os
import shutil
import subprocess
from pathlib import Path

import harness
import pages
from scaling import job, network, tables
from scaling.model import IDS, Cost, Model, Setup, Shape

PAGE = Path("docs/scaling.md")
WORKERS = [1, 2, 4, 8, 16]
# The workers, and how many of them share a host.
SHARED_HOSTS = [(4, 2), (8, 2), (8, 4), (8, 8), (16, 4)]
ROWS = 10**9
FULL_LOAD = Shape(Setup.ONE_SERVER, 256, ROWS, per_host=8)
WHOLE_TABLE_ROWS = 10**5
# With so few ids, a call's time and bytes are nearly all overhead.
FEW_IDS = 16 * 26
# Bytes are steady at once; only the time of servers needs many steps.
STEPS_AND_RUNS = (30, 9)
STEPS_AND_RUNS_WITHOUT_SERVERS = (3, 1)


def build() -> Path:
    rowferry = harness.build_rowferry()
    example = "cargo build --release --example scale_rank"
    if not os.getenv("ROWFERRY_BINARY") and subprocess.call(example.split(), cwd=harness.ROOT) != 0:
        raise harness.Failed(f"{example} failed")
    if not job.rank_program(rowferry).exists():
        raise harness.Failed(f"{job.rank_program(rowferry)} is missing; build it with {example}")
    return rowferry


def measure(rowferry: Path) -> tuple[dict[Shape, Cost], dict[int, job.Overhead]]:
    costs = {}
    overhead = {}
    for setup in tables.ONE_PER_HOST:
        rows = WHOLE_TABLE_ROWS if setup is Setup.WHOLE_TABLE else ROWS
        for workers in WORKERS:
            shape = Shape(setup, workers, rows)
            harness.progress(str(shape))
            with job.running(shape, rowferry) as running:
                steps, runs = STEPS_AND_RUNS if shape.servers else STEPS_AND_RUNS_WITHOUT_SERVERS
                for ids in [IDS, FEW_IDS] if setup is Setup.HYBRID else [IDS]:
                    costs[Shape(setup, workers, rows, ids)] = running.measure_steps(
                        steps, ids, runs
                    )
                # These jobs have no MPI, whose start-up traffic would hide rowferry's.
                if setup is Setup.ALL_SERVER and workers >= 3:
                    overhead[workers] = running.measure_overhead()
    return costs | measure_shared_hosts(rowferry), overhead


def measure_shared_hosts(rowferry: Path) -> dict[Shape, Cost]:
    costs = {}
    steps, runs = STEPS_AND_RUNS
    for workers, per_host in SHARED_HOSTS:
        shape = Shape(Setup.HYBRID, workers, ROWS, per_host=per_host)
        harness.progress(str(shape))
        with job.running(shape, rowferry) as running:
            for ids in [IDS, FEW_IDS]:
                costs[dataclasses.replace(shape, ids=ids)] = running.measure_steps(steps, ids, runs)
    shape = dataclasses.replace(shape, setup=Setup.IN_WORKERS)
    harness.progress(str(shape))
    with job.running(shape, rowferry) as running:
        cost = running.measure_steps(steps, IDS, runs)
    calls = job.calls_in_timeline(shape, rowferry, steps)
    costs[shape] = dataclasses.replace(cost, calls=calls)
    harness.progress(str(FULL_LOAD))
    with job.running(FULL_LOAD, rowferry) as running:
        costs[FULL_LOAD] = running.measure_steps(steps, IDS, runs=5)
    return costs


def provenance(rowferry: Path) -> str:
    def version(program: str | Path) -> str:
        return subprocess.check_output([program, "--version"], text=True, timeout=60).split("\n")[0]

    profile = rowferry.parent.name
    open_mpi = version(job.MPIRUN[0]).split()[-1]
    return (
        f"Measured on {harness.hardware()}.\n"
        f"{version(rowferry)}, {profile} build; Open MPI {open_mpi}; {datetime.date.today()}."
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not shutil.which(job.MPIRUN[0]):
        raise harness.Failed(f"{job.MPIRUN[0]} is not on the PATH; install Open MPI")
    rowferry = build()
    os.environ["ROWFERRY_BINARY"] = str(rowferry)
    network.isolate()
    network.create(
        job.host_names("worker", FULL_LOAD.hosts) + job.host_names("server", max(WORKERS))
    )

    costs, overhead = measure(rowferry)
    # The largest jobs stay out of the fit, so that they can check it.
    model = Model.fit({shape: costs[shape] for shape in costs if shape.workers < max(WORKERS)})
    if min(model.seconds) <= 0:
        raise harness.Failed(
            "the servers' times were too noisy: the fit gives some work no cost, so "
            f"{PAGE} is left as it was; run again on an idle machine"
        )
    regions = {
        "steps": f"{tables.measured(costs, model)}\n\n{provenance(rowferry)}",
        "hosts": tables.shared_hosts(costs, model),
        "overhead": tables.overhead(overhead),
        "constants": tables.constants(costs, model),
        "projection": tables.projected(model),
    }
    print(*regions.values(), sep="\n\n")
    pages.rewrite(harness.ROOT, PAGE, regions, script="benches/scale.py")


if __name__ == "__main__":
    main()
