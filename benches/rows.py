"""Times a step that pulls rows and pushes their gradients, with PyTorch and with rowferry.

The set-ups take turns, so that a slow spell of the machine hits them all. Each figure is the
median of the rounds. It needs about 8 GB of free memory.
"""

import argparse
import sys
from collections.abc import Callable

import harness
from harness import middle, take_turns

CORES = 2


def against_pytorch(ours: Callable[[str], harness.Command], rounds: int) -> str:
    peer: harness.Command = [sys.executable, harness.PEERS / "rows_torch.py"]
    places = [("a server, over TCP", "rpc", 1), ("the worker", "local", 0)]
    rows = []
    for dim in [16, 64]:
        for place, mode, servers in places:
            flags = f"--dim {dim} --servers {servers}"
            setups = {
                "PyTorch": [*peer, mode, "--dim", str(dim)],
                "PyTorch, 2 threads": [*peer, mode, "--dim", str(dim), "--threads", "2"],
                "rowferry": ours(flags),
                "rowferry, with a height": ours(f"{flags} --bounded"),
            }
            times = {
                name: middle(runs, "step_ms") for name, runs in take_turns(setups, rounds).items()
            }
            own, best = times["rowferry"], min(times["PyTorch"], times["PyTorch, 2 threads"])
            rows.append(
                {
                    "dim": str(dim),
                    "the table is in": place,
                    **{name: f"{time:.1f} ms" for name, time in times.items()},
                    "vs. PyTorch": f"{times['PyTorch'] / own:.2f}x",
                    "vs. the better": f"{best / own:.2f}x",
                }
            )
    return harness.markdown_table(rows)


def at_scale(ours: Callable[[str], harness.Command], rounds: int) -> str:
    setups = {
        "5 million rows": ours("--rows 5000000"),
        "50 million rows": ours("--rows 50000000"),
        "10 million rows, 8 workers": ours("-n 8"),
    }
    rows = []
    for name, runs in take_turns(setups, rounds).items():
        # Adagrad keeps one f32 beside each weight.
        payload = middle(runs, "rows") * middle(runs, "dim") * 8
        longest = max(run.records[-1]["longest_creating_step_ms"] for run in runs)
        rows.append(
            {
                "dim 16, one server": name,
                "step, ms": f"{middle(runs, 'step_ms'):.1f}",
                "million ids/s": f"{middle(runs, 'ids_per_s') / 1e6:.1f}",
                "million new rows/s": f"{middle(runs, 'created_rows_per_s') / 1e6:.1f}",
                "longest step while growing, ms": f"{longest:.0f}",
                "server's peak over rows and state": (
                    f"{max(run.largest_peak_bytes for run in runs) / payload:.2f}x"
                ),
            }
        )
    return harness.markdown_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs of each set-up")
    rounds = parser.parse_args().rounds
    rowferry = harness.build_rowferry()
    harness.keep_to_cores(CORES)

    def ours(flags: str) -> harness.Command:
        return [rowferry, "bench", "rows", "--json", *flags.split()]

    print(against_pytorch(ours, rounds), at_scale(ours, rounds), sep="\n\n")
    print(f"\nRounds: {rounds}. {harness.hardware()}.")


if __name__ == "__main__":
    main()
