"""Trains one DeepFM on two cores with PyTorch and with rowferry, and compares speed and memory.

The set-ups take turns, so that a slow spell of the machine hits them all. Each figure is the
median of the rounds. rowferry's examples/s include reading and hashing the log; PyTorch's do not.
"""

import argparse
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median

import harness

CORES = 2
BATCH = 4096
TORCH_THREADS = f"PyTorch, {CORES} threads"
TORCH_DDP = f"PyTorch, {CORES} DDP ranks"
ROWFERRY = f"rowferry, {CORES} workers"


@dataclass(frozen=True)
class Result:
    speed: float
    auc: float
    peak_bytes: float


def synthetic_log(rows: int) -> Path:
    path = harness.SCRATCH / f"synthetic-{rows}.tsv"
    if not path.exists():
        harness.progress(f"writing {path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        harness.run([sys.executable, harness.PEERS / "synthetic_log.py", partial, str(rows)])
        partial.rename(path)
    return path


def commands(rowferry: Path, log: Path, hidden: str) -> dict[str, harness.Command]:
    job = [str(log), "--batch", str(BATCH), "--hidden", hidden]
    peer = harness.PEERS / "deepfm_torch.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    return {
        TORCH_THREADS: [sys.executable, peer, *job, "--threads", str(CORES)],
        TORCH_DDP: [*torchrun, "--nproc-per-node", str(CORES), peer, *job],
        ROWFERRY: [rowferry, "train", *job, "-n", str(CORES), "--json"],
    }


def measure(setups: dict[str, harness.Command], rounds: int) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in setups}
    for number in range(1, rounds + 1):
        for name, command in setups.items():
            run = harness.run(command, {"GLOO_SOCKET_IFNAME": "lo"})
            record = run.records[-1]
            result = Result(record["examples_per_second"], record["auc"], run.peak_bytes)
            harness.progress(f"  round {number}: {name}: {result.speed:,.0f} examples/s")
            results[name].append(result)
    return results


def table_rows(hidden: str, results: dict[str, list[Result]]) -> list[dict[str, str]]:
    speeds = {name: [result.speed for result in rounds] for name, rounds in results.items()}
    memory = {name: median(r.peak_bytes for r in rounds) for name, rounds in results.items()}
    better_torch = max(median(speeds[TORCH_THREADS]), median(speeds[TORCH_DDP]))
    return [
        {
            "hidden": hidden,
            "set-up": name,
            "examples/s": f"{median(speeds[name]):,.0f}",
            "range": f"{min(speeds[name]):,.0f}-{max(speeds[name]):,.0f}",
            "vs. better PyTorch": f"{median(speeds[name]) / better_torch:.2f}x",
            "AUC": f"{median(result.auc for result in rounds):.4f}",
            "peak MiB": f"{memory[name] / 2**20:,.0f}",
            "vs. one PyTorch process": f"{memory[name] / memory[TORCH_THREADS]:.2f}x",
        }
        for name, rounds in results.items()
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=300_000, help="rows of the synthetic log")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each set-up")
    parser.add_argument(
        "--hidden", nargs="+", default=["400,400", "64,32"], help="the perceptrons to compare"
    )
    arguments = parser.parse_args()
    if arguments.rows < BATCH or arguments.rounds < 1:
        parser.error(f"--rows must be at least {BATCH}, and --rounds at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    rowferry, log = harness.build_rowferry(), synthetic_log(arguments.rows)
    harness.keep_to_cores(CORES)
    rows = []
    for hidden in arguments.hidden:
        harness.progress(f"hidden {hidden}")
        rows += table_rows(hidden, measure(commands(rowferry, log, hidden), arguments.rounds))
    print(harness.markdown_table(rows))
    print(f"\n{arguments.rows:,} rows, batch {BATCH}, rounds: {arguments.rounds}.")
    print(f"PyTorch {version('torch')} on {harness.hardware()}.")


if __name__ == "__main__":
    main()
