"""Times an f32 allreduce with rowferry, Open MPI, MPICH and Gloo."""

import re
import shutil
import subprocess
from functools import partial
from pathlib import Path
from statistics import median

import harness
from comparison import (
    CORES,
    Case,
    Comparison,
    Figures,
    Headline,
    Measurement,
    Settings,
    Table,
    Unavailable,
    peer_script,
    python_package,
    run_interleaved,
)
from rounding import format_median

RANKS = [2, 4]
SIZES = ["4 KiB", "64 KiB", "1 MiB", "16 MiB", "64 MiB"]
OPEN_MPI = "Open MPI"
TUNED = "Open MPI, tuned"
GLOO = "Gloo"
SHARED = "rowferry, its own buffers"
PRIVATE = "rowferry, the caller's buffers"
OVER_MPI = "rowferry over Open MPI"
FALLBACK = "rowferry, fallback"

# A segmented ring, and a C allocator that keeps MPI's scratch memory between calls.
TUNING = [
    "OMPI_MCA_coll_tuned_use_dynamic_rules=1",
    "OMPI_MCA_coll_tuned_allreduce_algorithm=5",
    "OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize=262144",
    "MALLOC_MMAP_THRESHOLD_=1073741824",
    "MALLOC_TRIM_THRESHOLD_=2147483648",
]

# All ranks are on this host, so no MPI needs a network.
ONE_HOST = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl": "self,vader",
    "UCX_TLS": "self,sm",
}


def mpi_version(title: str, launcher: str, compiler: str) -> str:
    if not (shutil.which(launcher) and shutil.which(compiler)):
        raise Unavailable(f"{title} is not installed as `{launcher}` and `{compiler}`")
    output = subprocess.check_output([launcher, "--version"], text=True, timeout=60)
    number = re.search(r"\d+(\.\d+)+", output)
    return f"{title} {number[0]}" if number else title


def peers() -> list[str]:
    return [
        mpi_version("Open MPI", "mpirun.openmpi", "mpicc.openmpi"),
        mpi_version("MPICH", "mpiexec.mpich", "mpicc.mpich"),
        python_package("torch", "PyTorch"),
    ]


def compile_peer(mpi: str) -> Path:
    program = harness.SCRATCH / f"allreduce_{mpi}"
    harness.run([f"mpicc.{mpi}", "-O2", harness.PEERS / "allreduce_mpi.c", "-o", program, "-lm"])
    return program


def microseconds(command: harness.Command, *, shared: bool = False) -> Measurement:
    """A run's median at each size, in the caller's buffers or else in rowferry's shared ones."""
    found = {}
    for record in harness.run(command, ONE_HOST, watch_memory=False).records:
        size = record["bytes"]
        if not record["correct"]:
            raise harness.Failed(f"{command} got a wrong sum at {size} bytes")
        if (record.get("buffers") == "shared") == shared:
            found[f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"] = record["median_us"]
    return found


def on_ranks(settings: Settings, ranks: int) -> Case:
    oversubscribe = ["--host", f"localhost:{CORES}", "--oversubscribe"] if ranks > CORES else []
    mpirun = ["mpirun.openmpi", *oversubscribe, "-n", str(ranks)]
    peer = compile_peer("openmpi")
    bench: harness.Command = [settings.rowferry, "bench", "allreduce", "--json"]
    commands: dict[str, harness.Command] = {
        SHARED: [*bench, "-n", str(ranks)],
        PRIVATE: [*bench, "-n", str(ranks)],
        OPEN_MPI: [*mpirun, peer],
        TUNED: ["env", *TUNING, *mpirun, peer],
        OVER_MPI: [*mpirun, *bench, "--collective", "mpi"],
        FALLBACK: [*bench, "-n", str(ranks), "--collective", "pserver"],
        GLOO: [*peer_script("allreduce_torch.py"), "--ranks", str(ranks)],
        "memcpy on every rank": [*mpirun, peer, "memcpy"],
    }
    # MPICH never yields while it waits, so with more ranks than cores it would take hours.
    if ranks <= CORES:
        commands["MPICH"] = ["mpiexec.mpich", "-n", str(ranks), compile_peer("mpich")]
    setups = {
        name: partial(microseconds, command, shared=name == SHARED)
        for name, command in commands.items()
    }
    return run_interleaved(setups, settings.rounds)


def measure(settings: Settings) -> Figures:
    return {f"{ranks} ranks": on_ranks(settings, ranks) for ranks in RANKS}


def speedup(case: Case, ours: str, rivals: list[str], size: str) -> float:
    return min(median(case[peer][size]) for peer in rivals) / median(case[ours][size])


def headlines(figures: Figures) -> list[Headline]:
    def speedups(ours: str, rivals: list[str]) -> list[float]:
        return [speedup(case, ours, rivals, size) for case in figures.values() for size in SIZES]

    best_mpi = "Open MPI, the faster of default and tuned"
    return [
        Headline(
            "Allreduce by shared memory, in rowferry's buffers",
            best_mpi,
            speedups(SHARED, [OPEN_MPI, TUNED]),
        ),
        Headline(
            "Allreduce by shared memory",
            best_mpi,
            speedups(PRIVATE, [OPEN_MPI, TUNED]),
            in_readme=True,
        ),
        Headline(
            "Allreduce through MPI",
            "Open MPI, called directly",
            speedups(OVER_MPI, [OPEN_MPI]),
            in_readme=True,
        ),
        Headline(
            "Allreduce over gRPC, the fallback without MPI",
            GLOO,
            speedups(FALLBACK, [GLOO]),
            in_readme=True,
        ),
    ]


def times_table(heading: str, case: Case) -> Table:
    return [
        {heading: name} | {size: format_median(samples[size]) for size in SIZES}
        for name, samples in case.items()
    ]


def tables(figures: Figures) -> list[Table]:
    return [times_table(f"{ranks}, µs", case) for ranks, case in figures.items()]


COMPARISON = Comparison(
    name="allreduce",
    title="allreduce",
    rounds=5,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
)
