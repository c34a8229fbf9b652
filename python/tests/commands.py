"""Runs the `rowferry` command, and reads what it prints."""

import csv
import io
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
from support import PYTHON, ROOT, run

EXAMPLE = ROOT / "examples/exported"


def rowferry(words, *more, fails=False):
    return run(PYTHON, "-m", "rowferry", *words.split(), *more, fails=fails)


def result(words):
    return json.loads(rowferry(words, "--json").stdout)


def predict(words, *more):
    text = io.StringIO(rowferry(f"predict {words}", *more).stdout)
    return (
        pd.read_csv(text, dtype=str, keep_default_na=False)
        .replace({"score": {"": "nan"}})
        .astype({"score": float})
    )


def exported_scores(folder, data):
    with mock.patch.object(sys, "path", [str(EXAMPLE), *sys.path]):
        model = runpy.run_path(str(EXAMPLE / "score.py"))["Exported"](Path(folder))
    with open(data, newline="", encoding="utf-8") as file:
        return [model.score(row) for row in csv.DictReader(file)]
