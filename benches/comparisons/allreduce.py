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
    Missing,
    Reading,
    Setting,
    Table,
    peer_script,
    python_package,
    take_turns,
)

RANKS = [2, 4]
SMALL, LARGE = ["4 KiB", "64 KiB", "1 MiB"], ["16 MiB", "64 MiB"]
SIZES = SMALL + LARGE
OPEN_MPI, TUNED, GLOO = "Open MPI", "Open MPI, tuned", "Gloo"
SHARED, PRIVATE = "rowferry, its own buffers", "rowferry, the caller's buffers"
OVER_MPI, FALLBACK = "rowferry over Open MPI", "rowferry, fallback"

# Each set-up of ours, and the peers of which it must beat the better.
RIVALS = {
    SHARED: [OPEN_MPI, TUNED],
    PRIVATE: [OPEN_MPI, TUNED],
    OVER_MPI: [OPEN_MPI],
    FALLBACK: [GLOO],
}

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
        raise Missing(f"{title} is not installed as `{launcher}` and `{compiler}`")
    said = subprocess.check_output([launcher, "--version"], text=True, timeout=60)
    number = re.search(r"\d+(\.\d+)+", said)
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


def microseconds(command: harness.Command, *, shared: bool = False) -> Reading:
    """A run's median at each size, in the caller's buffers or else in rowferry's shared ones."""
    found = {}
    for record in harness.run(command, ONE_HOST, watch_memory=False).records:
        size = record["bytes"]
        if not record["correct"]:
            raise harness.Failed(f"{command} got a wrong sum at {size} bytes")
        if (record.get("buffers") == "shared") == shared:
            found[f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"] = record["median_us"]
    return found


def on_ranks(setting: Setting, ranks: int) -> Case:
    crowded = ["--host", f"localhost:{CORES}", "--oversubscribe"] if ranks > CORES else []
    mpirun = ["mpirun.openmpi", *crowded, "-n", str(ranks)]
    peer = compile_peer("openmpi")
    bench: harness.Command = [setting.rowferry, "bench", "allreduce", "--json"]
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
    return take_turns(setups, setting.rounds)


def measure(setting: Setting) -> Figures:
    return {f"{ranks} ranks": on_ranks(setting, ranks) for ranks in RANKS}


def speedup(case: Case, ours: str, rivals: list[str], size: str) -> float:
    return min(median(case[peer][size]) for peer in rivals) / median(case[ours][size])


def headlines(figures: Figures) -> list[Headline]:
    better = "Open MPI: the better of default and tuned"
    return [
        Headline(
            f"{task}, {sizes[0]} to {sizes[-1]}",
            against,
            [
                speedup(case, ours, RIVALS[ours], size)
                for case in figures.values()
                for size in sizes
            ],
        )
        for task, against, ours, sizes in [
            ("Allreduce in rowferry's buffers", better, SHARED, SIZES),
            ("Allreduce in the caller's buffers", better, PRIVATE, SIZES),
            ("Allreduce through MPI", "that MPI, called directly", OVER_MPI, SMALL),
            ("Allreduce through MPI", "that MPI, called directly", OVER_MPI, LARGE),
            ("Allreduce by the fallback", GLOO, FALLBACK, SMALL),
            ("Allreduce by the fallback", GLOO, FALLBACK, LARGE),
        ]
    ]


def times_table(heading: str, case: Case) -> Table:
    def cell(us: float) -> str:
        return f"{us:,.{2 if us < 100 else 0}f}"

    return [
        {heading: name} | {size: cell(median(samples[size])) for size in SIZES}
        for name, samples in case.items()
    ]


def tables(figures: Figures) -> list[Table]:
    return [times_table(f"{ranks}, µs", case) for ranks, case in figures.items()]


COMPARISON = Comparison(
    name="allreduce",
    title="Allreduce",
    rounds=1,
    measure=measure,
    tables=tables,
    headlines=headlines,
    peers=peers,
)
