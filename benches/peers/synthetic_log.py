"""Writes a click log in Criteo's layout, for measuring speed and memory.

Ids are log-uniform, so a few are hot and most are rare. 300,000 rows hold 1.3 million of them.
"""

import argparse
from pathlib import Path

import numpy as np

COUNT_FIELDS = 13
CARDINALITIES = [10**8] * 8 + [10**5] * 4 + [5000] * 6 + [20] * 8


def write_log(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    ranks = np.stack([(size ** random.random(rows)).astype(np.int64) for size in CARDINALITIES], 1)
    ids = ranks * 2654435761 % 2**32
    counts = random.lognormal(2, 2, (rows, COUNT_FIELDS)).astype(np.int64)
    signal = np.sin(ids + np.arange(len(CARDINALITIES))).sum(1)
    clicked = random.random(rows) < 1 / (1 + np.exp(1.3 - 0.3 * signal))
    line = "\t".join(["%d"] * (1 + COUNT_FIELDS) + ["%08x"] * len(CARDINALITIES))
    np.savetxt(path, np.c_[clicked, counts, ids], line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("rows", type=int)
    arguments = parser.parse_args()
    write_log(arguments.out, arguments.rows)
