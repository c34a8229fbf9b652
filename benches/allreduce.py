"""Times an f32 allreduce on two cores with rowferry, Open MPI, MPICH and Gloo.

The set-ups take turns, so that a slow spell of the machine hits them all. Each figure is the median
over the rounds of a run's median.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import harness

CORES = 2
OPEN_MPI, TUNED, GLOO = "Open MPI", "Open MPI, tuned", "Gloo"
SHARED, PRIVATE = "rowferry, its own buffers", "rowferry, the caller's buffers"
OVER_MPI, FALLBACK = "rowferry over Open MPI", "rowferry, fallback"

# Each set-up of ours, and the peers of which it must beat the better.
COMPARISONS = {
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

Times = dict[str, dict[int, float]]


def compile_peer(mpi: str) -> Path:
    program = harness.SCRATCH / f"allreduce_{mpi}"
    program.parent.mkdir(parents=True, exist_ok=True)
    harness.run([f"mpicc.{mpi}", "-O2", harness.PEERS / "allreduce_mpi.c", "-o", program, "-lm"])
    return program


def commands(rowferry: Path, ranks: int) -> dict[str, harness.Command]:
    crowded = ["--host", f"localhost:{CORES}", "--oversubscribe"] if ranks > CORES else []
    mpirun = ["mpirun.openmpi", *crowded, "-n", str(ranks)]
    peer = compile_peer("openmpi")
    bench: harness.Command = [rowferry, "bench", "allreduce", "--json"]
    setups: dict[str, harness.Command] = {
        PRIVATE: [*bench, "-n", str(ranks)],
        OPEN_MPI: [*mpirun, peer],
        TUNED: ["env", *TUNING, *mpirun, peer],
        OVER_MPI: [*mpirun, *bench, "--collective", "mpi"],
        FALLBACK: [*bench, "-n", str(ranks), "--collective", "pserver"],
        GLOO: [sys.executable, harness.PEERS / "allreduce_torch.py", "--ranks", str(ranks)],
        "memcpy on every rank": [*mpirun, peer, "memcpy"],
    }
    # MPICH never yields while it waits, so with more ranks than cores it would take hours.
    if ranks <= CORES:
        setups["MPICH"] = ["mpiexec.mpich", "-n", str(ranks), compile_peer("mpich")]
    return setups


def measure(setups: dict[str, harness.Command], rounds: int) -> Times:
    samples: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(1, rounds + 1):
        harness.progress(f"round {number}")
        for name, command in setups.items():
            for record in harness.run(command, ONE_HOST, watch_memory=False).records:
                if not record["correct"]:
                    sys.exit(f"{name} got a wrong sum at {record['bytes']} bytes")
                if record.get("buffers") != "shared":
                    samples[name][record["bytes"]].append(record["median_us"])
                elif name == PRIVATE:
                    samples[SHARED][record["bytes"]].append(record["median_us"])
    return {name: {size: median(us) for size, us in row.items()} for name, row in samples.items()}


def label(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"


def tables(times: Times, ranks: int) -> str:
    absolute = [
        {f"{ranks} ranks, µs": name}
        | {label(size): f"{us:,.{2 if us < 100 else 0}f}" for size, us in row.items()}
        for name, row in times.items()
    ]
    relative = [
        {"speed-up of": ours, "over the better of": "; ".join(peers)}
        | {
            label(size): f"{min(times[peer][size] for peer in peers) / us:.2f}x"
            for size, us in times[ours].items()
        }
        for ours, peers in COMPARISONS.items()
    ]
    return f"{harness.markdown_table(absolute)}\n\n{harness.markdown_table(relative)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4], help="job sizes")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each set-up")
    arguments = parser.parse_args()
    rowferry = harness.build_rowferry()
    harness.keep_to_cores(CORES)
    for ranks in arguments.ranks:
        print(tables(measure(commands(rowferry, ranks), arguments.rounds), ranks), flush=True)
    print(f"Rounds: {arguments.rounds}. {harness.hardware()}.")


if __name__ == "__main__":
    main()
