"""Times a DLRM and `dist.all_reduce` on two ranks, with Gloo and with rowferry.

The set-ups take turns, and each figure is the median of the rounds. It first installs a release
build of the Python package into its virtual environment, and needs about 5 GB of free memory.
"""

import argparse
import os
import subprocess
import sys
from statistics import median

import harness
from harness import middle, take_turns

CORES = 2
WAYS = {
    "DDP over Gloo": "ddp",
    "DDP over our backend": "backend",
    "rf.distribute, loop unchanged": "unchanged",
    "rf.distribute and job.prefetch": "prefetch",
}


def dlrm(rounds: int) -> str:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    script: harness.Command = [*torchrun, "--nproc-per-node=2", harness.PEERS / "dlrm_torch.py"]
    rows = []
    for batch in ["4096", "1024"]:
        setups: dict[str, harness.Command] = {
            name: [*script, way, "--batch", batch] for name, way in WAYS.items()
        }
        results = take_turns(setups, rounds, watch_memory=False)
        for name, runs in results.items():
            step, ddp = middle(runs, "step_ms"), middle(results["DDP over Gloo"], "step_ms")
            rows.append(
                {
                    "batch": batch,
                    "set-up": name,
                    "step, ms": f"{step:.1f}",
                    "speed-up": f"{ddp / step:.2f}x",
                    "last loss": f"{middle(runs, 'loss'):.4f}",
                    "copies of rows and state": f"{middle(runs, 'copies'):.2f}",
                }
            )
    return harness.markdown_table(rows)


def allreduce(rounds: int) -> str:
    script: harness.Command = [sys.executable, harness.PEERS / "allreduce_torch.py", "--backend"]
    setups: dict[str, harness.Command] = {name: [*script, name] for name in ["gloo", "rowferry"]}
    gloo, ours = take_turns(setups, rounds, watch_memory=False).values()
    if not all(record["correct"] for run in gloo + ours for record in run.records):
        sys.exit("a sum was wrong")
    rows = []
    for at, record in enumerate(gloo[0].records):
        theirs, own = (median(run.records[at]["median_us"] for run in r) for r in (gloo, ours))
        rows.append(
            {
                "KiB": f"{record['bytes'] >> 10:,}",
                "Gloo, µs": f"{theirs:,.0f}",
                "rowferry, µs": f"{own:,.0f}",
                "speed-up": f"{theirs / own:.1f}x",
            }
        )
    return harness.markdown_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs of each set-up")
    rounds = parser.parse_args().rounds
    develop = [sys.executable, "-m", "maturin", "develop", "--release", "--quiet"]
    os.environ.update(VIRTUAL_ENV=sys.prefix, GLOO_SOCKET_IFNAME="lo")
    subprocess.run(develop, cwd=harness.ROOT, stdout=sys.stderr, check=True)
    harness.keep_to_cores(CORES)
    print(dlrm(rounds), allreduce(rounds), sep="\n\n")
    print(f"\nRounds: {rounds}. {harness.hardware()}.")


if __name__ == "__main__":
    main()
