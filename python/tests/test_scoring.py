"""Every way to score a model gives the scores of `rowferry predict`."""

import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from commands import ScoreServer, onnx_scores, predict, result, rowferry
from support import PYTHON, ROOT, run

from rowferry import Error, Model

pytestmark = pytest.mark.launches
FLAGS = "--label click --numeric price --dim 5 --hidden 70,9 --epochs 2 --no-valid"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def log(rows, seed):
    random = np.random.default_rng(seed)
    item = random.zipf(1.2, rows) % 3000
    columns = {
        "User": random.choice(["007", "é", 'a "b"\\', None, *map(str, range(30))], rows),
        "item": item,
        "price": random.choice([np.nan, -2.5, 0, 0.1 + 0.2, 7, 1e300], rows),
        "tags": [list(map(str, random.choice(["a", "b c", "d,e"], n))) for n in item % 4],
        "new": random.random(rows) < 0.5,
        "day": [f"2026-03-{1 + n % 9:02}" for n in item],
        "click": random.random(rows) < 0.2 + 0.5 * (item % 2),
    }
    return pd.DataFrame(columns)


def records(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def save(frame, name):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in records(frame)))
    return name


def check_all_ways(model, file, rows):
    expected = predict(f"{model} {file}").score.to_numpy(np.float32)
    assert expected.std() > 0
    assert np.array_equal(Model(model).predict(file), expected)
    with ScoreServer(model) as server:
        assert np.array_equal(server.scores(rows), expected)
        # A score does not depend on the rows around it.
        for part in [slice(0, 1), slice(1, 8), slice(2, 300)]:
            assert np.array_equal(server.scores(rows[part]), expected[part])
    rowferry(f"export {model} onnx --format onnx")
    onnx.checker.check_model("onnx/model.onnx", full_check=True)
    assert onnx_scores("onnx", rows) == pytest.approx(expected, abs=1e-5)
    assert onnx_scores("onnx", []).shape == (0,)
    return expected


@pytest.mark.parametrize(
    "flags",
    [
        "--model lr --max-age 9 --checkpoint-every 30",
        "--model fm --min-count 2 -n 2 --seed 5",
        "--norm batch",
        "--norm none --max-memory 40KB --when-full evict --checkpoint-every 30",
        "--model dcnv2 --norm layer",
    ],
)
def test_each_kind_of_model(flags):
    result(f"train {save(log(3000, 0), 'log.jsonl')} {FLAGS} {flags} --out model")
    new = log(2500, 1)
    expected = check_all_ways("model", save(new, "new.jsonl"), records(new))
    assert np.array_equal(Model("model").predict(new), expected)


@pytest.mark.parametrize("golden", ["model-v1", "model-v2"])
def test_the_golden_models(golden):
    shutil.copytree(ROOT / "tests/golden" / golden, "model")
    rows = pd.read_csv("model/rows.csv", dtype=str, keep_default_na=False)
    found = check_all_ways("model", "model/rows.csv", records(rows.drop(columns="expected")))
    assert found == pytest.approx(list(map(float, rows.expected)), abs=1e-6)


def test_a_model_of_libsvm_files():
    random = np.random.default_rng(0)
    lines = [
        " ".join(
            f"{n}:{random.choice([1, -2, n / 7])}" for n in random.permutation(60)[:length] + 2
        )
        for length in [*random.integers(1, 5, 500), 30]
    ]
    Path("log").write_text("".join(f"{len(line) % 2} {line}\n" for line in lines))
    result("train log --out model --hidden 8")
    expected = check_all_ways("model", "log", [{"features": line} for line in lines])
    for make in (pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table):
        assert np.array_equal(
            Model("model").predict(make({"Features": lines * 3})), [*expected] * 3
        )


def test_cells_as_people_write_them():
    days = [
        *("2024-3-5", "2024.03.06", "Mar 7 2024", "8-Mar-24", "25/3/2024", "March 9, 2024"),
        *("2024-03-05 1:00:00", "2024/03/05 01:00:00.25", "2024-03-05 12:10 AM", "3/13/24 1:00 pm"),
        *("5 Mar 2024 01:00:00 +0100", "2024-03-05T01:02-03:30", "2024-03-05T01:03:00Z"),
    ]
    columns = {
        "when": days * 20,
        "price": [f"{n % 7},{n}" for n in range(260)],
        "zip": [["01234", "N1"][n % 9 == 0] for n in range(260)],
        "user": [str(2**60 + n % 3) for n in range(260)],
    }
    frame = pd.DataFrame(columns)
    frame.assign(click=frame.index % 3 // 2).to_csv("log.csv", sep=";", index=False)
    result("train log.csv --label click --decimal-comma --out model")
    expected = check_all_ways("model", "log.csv", records(frame))
    model = pickle.loads(pickle.dumps(Model("model")))
    assert np.array_equal(model.predict(frame), expected)
    with pytest.warns(UserWarning, match="'zip' has numbers"):
        model.predict(frame[1:9].astype({"zip": int}))
    with pytest.warns(UserWarning, match="'user' has floats"):
        model.predict(pl.from_pandas(frame[:9].astype({"user": float})))


def score_in_child(model, frame, queue):
    queue.put(model.predict(frame))


def test_frames_of_any_library_and_type():
    result(f"train {save(log(3000, 0), 'log.jsonl')} {FLAGS} --out model")
    model, new = Model("model"), log(200, 1)
    expected = predict(f"model {save(new, 'new.jsonl')}").score.to_numpy(np.float32)
    mixed = pd.Series([n if n % 2 else str(n) for n in new.item], dtype=object)
    frames = [
        new.iloc[:, ::-1].rename(columns=str.upper).assign(other=[object()] * 200),
        new.astype({"User": "category", "item": float, "day": "datetime64[s]"}),
        new.assign(item=mixed).set_index("User"),
        pa.table(new),
        pa.table(new).to_batches()[0],
        pl.from_pandas(new)
        .cast({"User": pl.Categorical})
        .with_columns(pl.col("day").str.to_date()),
        pl.from_pandas(new).lazy(),
    ]
    with ThreadPoolExecutor(4) as threads:
        for scores in threads.map(model.predict, frames):
            assert np.array_equal(scores, expected)
    forking = multiprocessing.get_context("fork")
    queue = forking.Queue()
    forking.Process(target=score_in_child, args=(model, new, queue), daemon=True).start()
    assert np.array_equal(queue.get(timeout=60), expected)
    assert model.predict(new[:0]).shape == (0,)
    # A row with nothing in it keeps its place.
    assert model.predict(new.reindex([0, -1, 1]))[[0, 2]].tolist() == expected[:2].tolist()

    for frame, phrase in [
        (new.drop(columns="item"), 'reads the column "item"'),
        (new.assign(price="cheap"), "the frame, line 1.*price.*cheap"),
        (log(2000, 1).assign(User="stranger"), 'allow_unseen="User"'),
        (records(new), "not a list"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            model.predict(frame)
    assert len(model.predict(log(2000, 1).assign(User="stranger"), allow_unseen="User")) == 2000
    with pytest.raises(Error, match="holds no model"):
        Model(".")
    alone = "import rowferry, sys; rowferry.Model('model'); assert 'torch' not in sys.modules"
    run(PYTHON, "-c", alone)
