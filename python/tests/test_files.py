"""Files as pandas and Arrow write them give the right model, and the same scores in any form."""

import datetime
import decimal
import json
import unicodedata
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from commands import exported_scores, predict, result, rowferry

pytestmark = pytest.mark.launches
FLAGS = "--label click --dim 4 --hidden 8"
TYPES = {
    "flag": "boolean",
    "user": "whole",
    "rate": "quantity",
    "day": "date",
    "time": "timestamp",
    "city": "text",
    "zip": "text",
    "tags": "list",
    "slots": "list",
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(rows=1500, seed=0):
    random = np.random.default_rng(seed)

    def pick(values):
        return [values[place] for place in random.integers(0, len(values), rows)]

    rate = random.random(rows).round(4)
    return pd.DataFrame(
        {
            "click": (random.random(rows) < rate).astype(int),
            "flag": pick([True, False]),
            "user": pd.array(pick([*range(20), None]), "Int64"),
            "rate": rate,
            "day": pick([datetime.date(2024, 3, day) for day in range(1, 9)]),
            "time": pd.to_datetime(pick([0, 1500, 7_200_000]), unit="ms"),
            "city": pick(["Köln", "São Paulo", "NA"]),
            "zip": pick(["00501", "07030", "02134"]),
            "tags": pick([["a", "New York"], ["x|y"], ["é", "None"], []]),
            "slots": pick([[1, 20], [3]]),
        }
    )


def test_one_table_gives_one_model_and_its_scores_from_every_writer():
    rows = table()
    rows.to_parquet("a.parquet", compression="brotli", write_page_checksum=True, row_group_size=99)
    rows.to_csv("pandas.csv", index=False)
    rows.to_json("lines.json", orient="records", lines=True, date_format="iso")
    rows.to_csv("excel.txt", index=False, sep="\t", encoding="utf-16")
    other = pd.read_parquet("a.parquet").assign(
        flag=rows.flag.astype(str).str.upper(),
        user=rows.user.astype(float),
        day=pd.to_datetime(rows.day).dt.strftime("%Y-%m-%dT%H:%M:%S"),
        time=rows.time.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata"),
        city=[unicodedata.normalize("NFD", city) for city in rows.city],
    )
    other.to_csv("numpy.csv", index=False, sep="|", na_rep="\\N")
    users = [None if user is pd.NA else decimal.Decimal(int(user)) for user in rows.user]
    wide = pa.Table.from_pandas(rows).set_column(2, "user", pa.array(users, pa.decimal256(60, 9)))
    pq.write_table(wide, "spark.parquet", use_deprecated_int96_timestamps=True)

    report = result(f"train a.parquet {FLAGS} --out model")
    assert {field["name"]: field["type"] for field in report["fields"]} == TYPES
    scores = list(predict("model a.parquet").score)
    for name in ["pandas.csv", "lines.json", "excel.txt", "numpy.csv", "spark.parquet"]:
        assert result(f"train {name} {FLAGS}")["digest"] == report["digest"], name
        assert list(predict(f"model {name}").score) == scores, name
    rowferry("export model exported")
    other.assign(
        day=pd.to_datetime(rows.day).dt.strftime("%d %b %Y"),
        slots=[tuple(slots) for slots in rows.slots],
    ).to_csv("other.csv", index=False)
    for name in ["pandas.csv", "other.csv"]:
        assert exported_scores("exported", name) == pytest.approx(scores, abs=1e-6), name


@pytest.mark.parametrize("scale", [lambda x: x / 1e9, lambda x: 40.5 + x / 3, np.exp])
def test_a_quantity_is_learnt_at_any_scale_beside_a_sentinel(scale):
    random = np.random.default_rng(0)
    x = random.random(10_000)
    is_unknown = random.random(len(x)) < 0.01
    click = random.random(len(x)) < 1 / (1 + np.exp(4 - 8 * np.where(is_unknown, 0.9, x)))
    pd.DataFrame({"click": click, "x": np.where(is_unknown, -999, scale(x))}).to_csv("a.csv")
    # The true probabilities score 0.90.
    assert result(f"train a.csv {FLAGS} --row-lr 0.1")["auc"] > 0.88


@pytest.mark.parametrize("factor", [100, -100])
def test_a_quantity_on_another_scale_is_refused_and_init_learns_it(factor):
    rows = table(6000)[["click", "rate"]]
    rows.to_csv("a.csv", index=False)
    rows.assign(rate=factor * rows.rate).to_csv("b.csv", index=False)
    first = result(f"train a.csv {FLAGS} --row-lr 0.1 --epochs 1 --out model")
    assert '--allow-unseen "rate"' in rowferry("predict model b.csv", fails=True).stderr
    later = result("train b.csv --init model --epochs 1 --out newer")
    assert later["fields"][0]["new"] > 0.95 and later["auc"] > first["auc"] - 0.02
    assert result("eval newer a.csv")["auc"] > first["auc"] - 0.02
    rowferry("export newer exported")
    scores = list(predict("newer b.csv").score)
    assert exported_scores("exported", "b.csv") == pytest.approx(scores, abs=1e-6)


def test_parquets_rarer_types_are_kept_and_its_checksums_checked():
    key = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")
    money = decimal.Decimal("-" + "9" * 50 + ".25")
    rows = pa.table(
        {
            "click": [1],
            "key": pa.array([key.bytes], pa.uuid()),
            "money": pa.array([money], pa.decimal256(60, 2)),
            "ends": pa.array([datetime.datetime(9999, 12, 31)], pa.timestamp("us")),
        }
    )
    options = {"use_deprecated_int96_timestamps": True, "write_page_checksum": True}
    pq.write_table(rows, "a", compression="none", write_statistics=False, **options)
    result(f"train a {FLAGS} --out model")
    kept = predict("model a --keep key,money,ends").iloc[0, :3]
    assert list(kept) == [str(key), str(money), "9999-12-31 00:00:00"]
    Path("a").write_bytes(Path("a").read_bytes().replace(key.bytes, bytes(16)))
    assert "checksum" in rowferry("predict model a", fails=True).stderr


def test_other_formats_are_refused_by_name():
    rows = table(20)[["click", "rate"]]
    pyarrow.orc.write_table(pa.Table.from_pandas(rows), "ORC")
    pyarrow.feather.write_feather(rows, "Arrow")
    for name in ["zip", "xz", "bz2"]:
        rows.to_csv(name, compression=name)
    for name in ["ORC", "Arrow", "zip", "xz", "bz2"]:
        said = rowferry(f"inspect {name} {FLAGS}", fails=True).stderr
        assert name in said.split("this is")[1]


def test_partitions_patterns_and_several_test_files():
    rows = table()
    rows = rows[[*rows.columns.drop("city"), "city"]].sort_values("city", kind="stable")
    rows.to_parquet("hive", partition_cols=["city"], index=False)
    rows.to_csv("a.csv", index=False)
    for day in (1, 2):
        table(100, day).to_csv(f"day{day}.csv")
    flat = result(f"train a.csv --test day1.csv day2.csv {FLAGS}")
    for words in ["hive --test day?.csv", "--test day*.csv hive/*/*.parquet"]:
        report = result(f"train {words} {FLAGS} -n 2")
        assert report["test_rows"] == 200
        assert report["logloss"] == pytest.approx(flat["logloss"], abs=1e-5)
    said = rowferry(f"train --test day1.csv day2.csv a.csv {FLAGS}", fails=True).stderr
    assert "put those before it" in said


def test_a_column_that_the_model_has_lost_is_refused_before_any_score():
    rows = table().assign(request=range(1500))
    rows.to_csv("a.csv", index=False)
    report = result(f"train a.csv {FLAGS} --out model")
    rates = {field["name"]: (field["unseen"], field["empty"]) for field in report["fields"]}
    empty = round(rows.user[1350:].isna().mean(), 4)
    assert (rates["zip"], rates["request"], rates["user"]) == ((0, 0), (1, 0), (0, empty))
    assert '"request" is different in each' in report["warnings"][0]
    stored = json.loads(Path("model/model.json").read_text())["columns"]["fields"]
    assert stored[1]["held_out"] == {"unseen": 0, "empty": empty}

    later = rows.assign(request=-rows.request, day=datetime.date(2025, 1, 1))
    lost = later.assign(zip=later.zip.astype(int))
    lost.to_csv("lost.csv", index=False)
    for command in ["predict", "eval"]:
        done = rowferry(f"{command} model lost.csv", fails=True)
        phrases = [f'"{rows.zip[0]}"', f'"{lost.zip[0]}"', '--allow-unseen "zip"']
        assert done.stdout == "" and all(phrase in done.stderr for phrase in phrases), done.stderr
    allowed = result("eval model lost.csv --allow-unseen ZIP")
    assert {field["name"]: field["unseen"] for field in allowed["fields"]}["zip"] == 1
    assert "the model reads" in rowferry("eval model a.csv --allow-unseen zap", fails=True).stderr
    for count, is_refused in [(999, False), (1000, True)]:
        later.assign(rate=None)[:count].to_csv("empty.csv", index=False)
        assert "here it is empty" in rowferry("predict model empty.csv", fails=is_refused).stderr

    assert (
        '100% of the values that column "zip"'
        in result(f"train a.csv --test lost.csv {FLAGS}")["warnings"][1]
    )
    done = rowferry("train lost.csv --init model --out newer --json")
    assert {field["name"]: field["new"] for field in json.loads(done.stdout)["fields"]}["zip"] == 1
    assert '"zip" has new values in 100.0%' in done.stderr
    assert len(predict("newer lost.csv")) == 1500
