"""Runs the `rowferry` command, and reads what it prints."""

import contextlib
import csv
import functools
import io
import json
import runpy
import sys
import threading
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pandas as pd
from support import PYTHON, ROOT, finish, run, start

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


def onnx_scores(folder, rows):
    """As the export's own recipe says."""
    config = json.loads(Path(folder, "config.json").read_bytes())
    feeds = runpy.run_path(f"{folder}/ids.py")["inputs"](rows, config)
    return onnxruntime.InferenceSession(f"{folder}/model.onnx").run(None, feeds)[0]


class ScoreServer:
    """`rowferry score`, for a `with`."""

    def __init__(self, words):
        listen = ["--listen", "127.0.0.1:0"]
        self.process = start(PYTHON, "-m", "rowferry", "score", *words.split(), *listen)
        self.log = []
        for line in self.process.stderr:
            self.log.append(line)
            if "listening on" in line:
                break
        assert "listening on" in self.log[-1], self.log
        self.address = "127.0.0.1", int(line.rsplit(":")[-1])
        self.reader = threading.Thread(target=lambda: self.log.extend(self.process.stderr))
        self.reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.reader.join(30)
        finish(self.process)

    def call(self, method, path, body=None, headers=(), context=None):
        kind = functools.partial(HTTPSConnection, context=context) if context else HTTPConnection
        with contextlib.closing(kind(*self.address, timeout=60)) as connection:
            connection.request(method, path, body, dict(headers))
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def post(self, body, **options):
        text = body if isinstance(body, str | bytes) else json.dumps(body)
        status, reply = self.call("POST", "/v1/score", text, **options)
        return status, json.loads(reply)

    def scores(self, rows, **more):
        status, reply = self.post({"rows": rows, **more})
        assert status == 200, reply
        return np.array(reply["scores"], np.float32)

    def metrics(self):
        lines = self.call("GET", "/metrics")[1].splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("rowferry_score_"): float(value) for name, value in pairs}
