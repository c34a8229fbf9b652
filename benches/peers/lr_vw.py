"""Logistic regression by Vowpal Wabbit on a log in Criteo's layout. Prints one JSON line.

The log is first rewritten as VW's text, untimed, and its last tenth is held out. The time is that
of one pass by VW's own driver, in which one thread parses and another learns.
"""

import argparse
import json
import math
import string
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score
from vowpalwabbit import Workspace

COUNT_COLUMNS = 13
# VW's default of 2^18 weights is too few for a million ids.
LEARN = ["-b", "22"]


def feature(column: int, cell: str) -> str:
    """A letter names the column, which gives VW the least to parse. Counts go into buckets."""
    if cell and column < COUNT_COLUMNS:
        count = float(cell)
        cell = str(int(math.copysign(math.log1p(abs(count)) ** 2, count)))
    return string.ascii_letters[column] + cell


def example(line: str) -> str:
    label, *cells = line.rstrip("\n").split("\t")
    features = " ".join(feature(column, cell) for column, cell in enumerate(cells))
    return f"{1 if label == '1' else -1} | {features}\n"


def seconds_of(*arguments: str | Path) -> float:
    start = time.perf_counter()
    Workspace(arg_list=["--quiet", "--loss_function=logistic", *map(str, arguments)]).finish()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    log = parser.parse_args().log
    text = log.with_suffix(".vw")
    if not text.exists():
        partial = log.with_suffix(".partial")
        partial.write_text("".join(map(example, log.read_text().splitlines())))
        partial.rename(text)
    examples = text.read_text().splitlines(keepends=True)
    rows = len(examples) - len(examples) // 10

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train").write_text("".join(examples[:rows]))
        (folder / "test").write_text("".join(examples[rows:]))
        seconds_of(*LEARN, "-d", folder / "train", "-f", folder / "model")
        seconds = seconds_of(*LEARN, "-d", folder / "train")
        seconds_of("-t", "-i", folder / "model", "-d", folder / "test", "-p", folder / "scores")
        scores = np.loadtxt(folder / "scores")

    labels = [line.startswith("1") for line in examples[rows:]]
    auc = roc_auc_score(labels, scores)
    print(json.dumps({"examples_per_second": rows / seconds, "auc": auc}))


if __name__ == "__main__":
    main()
