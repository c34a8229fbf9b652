"""`rowferry train --out` and the commands that use its model, beside pandas and scikit-learn."""

import contextlib
import datetime
import decimal
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import exported_scores, predict, result, rowferry
from sklearn.metrics import log_loss, roc_auc_score
from support import ROOT, run

pytestmark = pytest.mark.launches
GOLDEN = ROOT / "tests/golden/model-v1"
FLAGS = (
    "--label click --numeric price --multi tags --drop request --weight weight --dim 4 --hidden 8,4"
)
# It ends with the weights of its last epoch.
PLAIN_TRAINING = f"train train.csv --test test.csv {FLAGS} -n 2 --batch 256 --no-valid"


def table(rows, seed=0):
    random = np.random.default_rng(seed)
    user = random.integers(0, 40, rows)
    price = random.choice([np.nan, -3e9, -2.5, 0, 7, 1e300], rows)
    return pd.DataFrame(
        {
            "request": [f"r{seed}-{row}" for row in range(rows)],
            "tags": random.choice(["", "a", "a|b", "b|é|c"], rows),
            "User": np.array(["007", "7", "12345e67", "", *(f"u{n}" for n in range(36))])[user],
            "item": random.zipf(1.5, rows),
            "price": price,
            "weight": random.choice([0, 0.5, 1, 3], rows),
            "click": random.random(rows) < 0.1 + 0.5 * (user % 2) + 0.2 * (price > 1),
        }
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    table(3000).to_csv(folder / "log.csv", index=False)
    table(3000)[:2700].to_csv(folder / "train.csv", index=False)
    table(3000)[2700:].to_csv(folder / "test.csv", index=False)
    with contextlib.chdir(folder):
        return folder, result(f"{PLAIN_TRAINING} --epochs 3 --out model")


@pytest.fixture(autouse=True)
def report(trained, tmp_path, monkeypatch):
    shutil.copytree(trained[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return trained[1]


def test_predict_and_eval_reproduce_the_scores_of_train(report):
    test = table(3000)[2700:]
    unlabelled = test.drop(columns=["click", "weight"]).rename(columns=str.upper).assign(extra=1)
    unlabelled.iloc[:, ::-1].to_csv("new.csv", sep=";")
    found = predict("model new.csv --keep request,user")
    assert (list(found.request), list(found.user)) == (list(test.request), list(test.User))
    rate = np.average(test.click, weights=test.weight)
    weighted = {"sample_weight": test.weight}
    expected = {
        "auc": roc_auc_score(test.click, found.score, **weighted),
        "logloss": log_loss(test.click, found.score, **weighted),
        "constant_logloss": log_loss(test.click, [rate] * 300, **weighted),
        "predicted_over_actual": np.average(found.score, weights=test.weight) / rate,
    }
    epochs = pd.read_json("model/metrics.jsonl", lines=True)
    assert expected["auc"] > 0.7 and list(epochs.step) == [11, 22, 33]
    for scores in [report, result("eval model test.csv"), epochs.iloc[-1]]:
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-6)


def test_a_weight_counts_like_copies_of_its_row():
    rows = table(200).assign(weight=lambda rows: 2 * rows.weight)
    rows.to_csv("weighted.csv", index=False)
    rows.loc[rows.index.repeat(rows.weight)].assign(weight=1).to_csv("copied.csv", index=False)
    flags = f"{FLAGS} --test test.csv --batch 5000 --epochs 4 --no-valid --dropout 0"
    weighted = result(f"train weighted.csv {flags} -n 3")
    copied = result(f"train copied.csv {flags}")
    assert weighted["logloss"] == pytest.approx(copied["logloss"], abs=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--model dcnv2 --norm layer",
        "--model fm --min-count 2",
        "--model lr --max-memory 64MB --when-full evict",
    ],
)
def test_the_exported_model_matches_predict_also_on_unseen_ids(flags):
    report = result(f"train log.csv {FLAGS} {flags} --seed 5 --out other")
    rows = table(200, seed=1).assign(item=lambda rows: rows.item + 1000 * (rows.index % 2))
    rows.to_csv("new.csv", index=False)
    ours = predict("other new.csv").score
    rowferry("export other exported")
    assert pq.read_metadata("exported/rows.parquet").num_rows == report["rows"]
    assert exported_scores("exported", "new.csv") == pytest.approx(list(ours), abs=1e-6)
    assert "another folder" in rowferry("export other exported", fails=True).stderr


def test_parquet_gives_the_model_of_csv_whatever_its_types_and_parts(tmp_path):
    rows = table(2500)
    count = rows.index % 7
    rows = rows.assign(
        huge=(2**64 - 1 - count.astype("uint64")),
        flag=count > 3,
        gappy=pd.array(count, "Int32").map(lambda n: n or None).astype(float),
        day=[datetime.date(2024, 2, 20 + n) for n in count],
        time=pd.to_datetime(count * 4321 + 1, unit="s"),
        zoned=pd.to_datetime(count * 4321, unit="s", utc=True),
        hour=[datetime.time(n, 2, 3) for n in count],
        scaled=10.0 ** (5 * count - 10),
        half=(count / 4).to_numpy(np.float16),
        money=[decimal.Decimal(25 * int(n) - 55).scaleb(-2) for n in count],
    )
    rows.to_csv("all.csv", index=False)
    rows = rows.assign(
        tags=[tags.split("|") if tags else [[], None][n % 2] for n, tags in enumerate(rows.tags)]
    )
    rows["request"] = [{"a": 1, "b": 2}] * len(rows)
    (tmp_path / "parts").mkdir()
    for name, part, codec in [
        ("2", rows[:1100], "snappy"),
        ("3", rows[1100:1101], "gzip"),
        ("10", rows[1101:], "zstd"),
    ]:
        part.set_index(part.index.to_numpy() ** 2).to_parquet(
            f"parts/{name}", compression=codec, row_group_size=1050
        )
    pq.write_table(pq.read_table("parts/2").slice(0, 0), "parts/4")
    from_csv = result(f"train all.csv {FLAGS} -n 2")
    assert (
        result(f"train parts {FLAGS.replace('--multi tags', '')} -n 2")["digest"]
        == from_csv["digest"]
    )

    assert "flatten it" in rowferry("train parts --label click", fails=True).stderr
    (tmp_path / "cut").write_bytes((tmp_path / "parts/2").read_bytes()[:-9])
    assert "Parquet data is cut short" in rowferry("train cut --label click", fails=True).stderr
    pq.write_table(pa.table({"click": [1, None], "a": [1, 2]}), "null")
    assert 'line 2, column 1 ("click")' in rowferry("train null --label click", fails=True).stderr


@pytest.mark.parametrize("layout", ["criteo", "columns", "libsvm"])
def test_files_with_no_header_are_scored_with_their_label_or_without(layout, tmp_path):
    rows = table(400)
    cells = {
        "criteo": lambda row: "\t".join([str(row.item)] * 13 + [row.User] * 26),
        "columns": lambda row: f"{row.item}\t{row.User}",
        "libsvm": lambda row: " ".join(f"{row.item + n}:0.5" for n in range(1 + row.item % 3)),
    }[layout]
    (tmp_path / "with").write_text(
        "".join(f"{row.click:d}\t{cells(row)}\n" for row in rows.itertuples())
    )
    (tmp_path / "without").write_text("".join(f"{cells(row)}\n" for row in rows.itertuples()))
    flags = "--columns y,item,user --label y" * (layout == "columns")
    report = result(f"train with --test with {flags} --model fm --out other")
    scores = predict("other without").score
    assert list(scores) == list(predict("other with").score)
    assert roc_auc_score(rows.click, scores) == pytest.approx(report["auc"])


def test_what_may_be_misread_in_scoring_is_said(tmp_path):
    (tmp_path / "rows").write_text("1;7;0,5\n0;8;250\n")
    train = "train rows --columns y,item,price --label y"
    result(f"{train} --positive 1 --numeric price --decimal-comma --out few")
    result(f"{train} --out plain")
    scores = list(predict("few rows").score)
    for text, flags in [
        ("a,b,c,d,item,price\n,,,,7,0.5\n,,,,8,250\n", "--decimal-comma=false"),
        ("7;0,5\n8;250\n", ""),
    ]:
        (tmp_path / "new").write_text(text)
        assert list(predict(f"few new {flags}").score) == scores
    (tmp_path / "new").write_text("7.0,x,\n")
    said = rowferry("predict plain new --keep item")
    assert said.stdout.split()[1].startswith("7.0,")
    assert "is taken to be absent" in said.stderr
    (tmp_path / "new").write_text("7,x,z\n")
    assert "--columns" in rowferry("predict plain new", fails=True).stderr
    assert (
        '--weight names "wieght"'
        in rowferry("eval model test.csv --weight wieght", fails=True).stderr
    )
    (tmp_path / "new").write_text("item,price,other\n7,1,yes\n8,1,no\n")
    assert result("eval few new --label other")["positive_rate"] == 0.5


def test_init_goes_on_from_a_model_with_its_columns_and_settings(report):
    # With one batch an epoch, the shuffle changes only the order of sums.
    train = "train train.csv --test test.csv --no-valid"
    flags = f"{FLAGS} --batch 3000 --dropout 0"
    whole = result(f"{train} {flags} --epochs 4")
    result(f"{train} {flags} --epochs 2 --out half")
    assert result(f"{train} --init half --epochs 2 -n 2")["logloss"] == pytest.approx(
        whole["logloss"], abs=1e-5
    )

    table(500, seed=2).assign(item=lambda rows: -rows.item).iloc[:, ::-1].to_csv("today.csv")
    today = result("train today.csv --init model --out today")
    assert today["rows"] == report["rows"] + table(500, seed=2).item.nunique()
    assert (
        result("eval model test.csv")["auc"]
        == report["auc"]
        != result("eval today test.csv")["auc"]
    )
    for flag, phrase in [
        ("--dim 8", "trained with 4"),
        ("--numeric item", "read it otherwise"),
        ("--out model", "earlier run"),
    ]:
        assert phrase in rowferry(f"train today.csv --init model {flag}", fails=True).stderr


def test_a_resumed_run_has_each_epoch_once():
    result(f"{PLAIN_TRAINING} --epochs 5 --out longer")
    # As after a kill: the lines are ahead of the checkpoint, and the last is cut short.
    Path("model/metrics.jsonl").write_text(Path("longer/metrics.jsonl").read_text()[:-20])
    result(f"{PLAIN_TRAINING} --epochs 4 --out model --resume")
    result(f"{PLAIN_TRAINING} --epochs 4 --out whole")
    resumed, whole = (
        pd.read_json(f"{out}/metrics.jsonl", lines=True) for out in ["model", "whole"]
    )
    assert (list(resumed.epoch), list(resumed.auc)) == ([1, 2, 3, 4], list(whole.auc))


def test_bad_rows_keep_their_line_and_kept_text_is_no_formula():
    notes = ["=1+1", "@A1", "-5", "+x", 'say "a,\nb"']
    table(5).assign(**{"=note": notes}, price=["1", "x", "2", "3", "4"]).to_csv(
        "new.csv", index=False
    )
    assert "--skip-bad-rows" in rowferry("predict model new.csv", fails=True).stderr
    found = predict("model new.csv --skip-bad-rows --keep =note")
    assert list(found["'=note"]) == ["'=1+1", "'@A1", "-5", "'+x", notes[4]]
    assert list(found.score.isna()) == [False, True, False, False, False]
    scores = result("eval model new.csv --skip-bad-rows")
    assert (scores["test_rows"], scores["skipped_rows"]) == (4, 1)


def test_what_is_no_model_or_does_not_fit_it_is_named(tmp_path):
    table(5).drop(columns="item").to_csv("new.csv")
    assert 'reads the column "item"' in rowferry("predict model new.csv", fails=True).stderr
    assert "holds no model" in rowferry("predict . test.csv", fails=True).stderr
    config = tmp_path / "model/model.json"
    config.write_text(config.read_text().replace('"version": 2', '"version": 3'))
    assert "upgrade" in rowferry("eval model test.csv", fails=True).stderr


def test_the_report_stands_alone_and_names_stay_text(tmp_path):
    name = "</td><script>alert(1)</script>"
    table(300).assign(**{name: range(300)}).to_csv("odd.csv", index=False)
    done = rowferry(f"train odd.csv {FLAGS} --epochs 2 --out odd")
    assert (
        "epoch 1: validation AUC" in done.stderr
        and re.search("quantities +price", done.stderr)
        and "is different in each" in done.stderr
    )
    parser = HTMLParser()
    tags = []
    texts = []
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "odd/report.html").read_text())
    assert tags.count("svg") == 3 and not {"script", "link", "src", "href"} & set(tags)
    assert f"item, {name}" in texts and done.stdout.split()[1].rstrip(",") in texts


def test_inspect_counts_what_training_then_stores():
    found = result(f"inspect log.csv {FLAGS}")
    report = result(f"train log.csv {FLAGS} --epochs 1")
    rows = table(3000)
    distinct = {field["name"]: field["distinct"] for field in found["fields"]}
    assert distinct == {"User": 40, "item": rows.item.nunique(), "price": 6, "tags": 5}
    assert (found["rows"], found["train_rows"]) == (report["rows"], 2700)


def test_a_model_of_version_1_gives_its_scores_and_resumes(tmp_path):
    expected = pd.read_csv(GOLDEN / "rows.csv").expected
    assert list(predict("", GOLDEN, GOLDEN / "rows.csv").score) == pytest.approx(
        list(expected), abs=1e-6
    )
    shutil.copytree(GOLDEN, "old")
    pd.read_csv("old/rows.csv", dtype=str).iloc[:4, :4].to_csv("trained.csv", index=False)
    flags = "--label click --numeric price --multi tags --dim 2 --hidden 3 --batch 2"
    result(f"train trained.csv {flags} --epochs 6 --out old --resume")
    lines = (tmp_path / "old/metrics.jsonl").read_text().splitlines()
    assert lines[:-1] == (GOLDEN / "metrics.jsonl").read_text().splitlines()


@pytest.mark.parametrize("golden", ["model-v1", "model-v2"])
def test_a_golden_model_is_exported_and_trained_on_with_its_own_ids(golden):
    shutil.copytree(GOLDEN.with_name(golden), "old")
    expected = pytest.approx(list(pd.read_csv("old/rows.csv").expected), abs=1e-6)
    rowferry("export old exported")
    pd.read_csv("old/rows.csv", dtype=str)[:2].to_csv("more.csv", index=False)
    result("train more.csv --drop expected --init old --row-lr 1e-9 --dense-lr 1e-9 --out new")
    assert exported_scores("exported", "old/rows.csv") == expected
    assert list(predict("old old/rows.csv").score) == expected
    # The running moments of batch normalization move at any learning rate.
    drift = 1e-3 if golden == "model-v2" else 1e-6
    assert list(predict("new old/rows.csv").score) == pytest.approx(expected.expected, abs=drift)


def test_a_run_of_version_2_resumes():
    shutil.copytree(GOLDEN.with_name("model-v2"), "old")
    flags = "--label click --dim 2 --hidden 3 --batch 4 --norm batch --epochs 4"
    train = f"train old/log.csv --valid old/rows.csv --test old/rows.csv {flags}"
    assert result(f"{train} --out old --resume")["digest"] == result(train)["digest"]


def test_each_command_has_an_example_and_completes():
    commands = re.findall(r"^  ([a-z]+)  ", rowferry("--help").stdout, re.MULTILINE)
    assert "predict" in commands
    for command in set(commands) - {"help"}:
        assert f"rowferry {command}" in rowferry(f"{command} --help").stdout.split("\nExample")[1]
    typed = "COMP_WORDS=(rowferry predict --ke); COMP_CWORD=2"
    asking = f"{typed}; _rowferry rowferry --ke predict; echo $COMPREPLY"
    assert run("bash", "-c", rowferry("completions bash").stdout + asking).stdout == "--keep\n"
