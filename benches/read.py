"""Times reading a log in Criteo's layout on one core, and how training grows with the rows.

The readers take turns, and each figure is the median of the rounds.
"""

import argparse
import shutil
import sys
from statistics import median

import harness
from train import synthetic_log

ROWS = 300_000
PEER = """
import json, sys, time
from deepfm_torch import read_log
start = time.perf_counter()
rows = len(read_log(sys.argv[1])[1])
print(json.dumps({"rows_per_s": rows / (time.perf_counter() - start)}))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, rowferry = parser.parse_args().rounds, harness.build_rowferry()
    log, longer = synthetic_log(ROWS), harness.SCRATCH / "ten-times.tsv"
    with longer.open("wb") as out:
        for _ in range(10):
            with log.open("rb") as part:
                shutil.copyfileobj(part, out)
    harness.keep_to_cores(1)

    readers: dict[str, harness.Command] = {
        "pandas, as the PyTorch peer": [
            "env",
            "-C",
            harness.PEERS,
            sys.executable,
            "-c",
            PEER,
            log,
        ],
        "rowferry": [rowferry, "bench", "read", log, "--json"],
    }
    runs = harness.take_turns(readers, rounds, watch_memory=False)
    speeds = [
        {"reader": name, "rows/s": f"{harness.middle(own, 'rows_per_s'):,.0f}"}
        for name, own in runs.items()
    ]

    flags = ["--batch", "4096", "--hidden", "64,32", "--json"]
    # The last tenth is held out, so the shorter run is given all its rows and a tenth to test on.
    tenth = harness.SCRATCH / "tenth.tsv"
    tenth.write_text("".join(log.read_text().splitlines(keepends=True)[: ROWS // 10]))
    sizes: dict[int, harness.Command] = {
        ROWS: [log, "--test", tenth],
        10 * ROWS: [longer, "--test", log],
    }
    runs = harness.take_turns(
        {str(rows): [rowferry, "train", *files, *flags] for rows, files in sizes.items()}, rounds
    )
    growth = [
        {
            "rows": f"{int(rows):,}",
            "seconds": f"{int(rows) / harness.middle(own, 'examples_per_second'):.2f}",
            "peak MiB": f"{median(run.peak_bytes for run in own) / 2**20:.0f}",
        }
        for rows, own in runs.items()
    ]
    print(harness.hardware(), *map(harness.markdown_table, [speeds, growth]), sep="\n\n")


if __name__ == "__main__":
    main()
