"""What `rowferry train` does by default: it validates, keeps the best, and learns every row."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import predict, result, rowferry
from sklearn.metrics import log_loss, roc_auc_score

pytestmark = pytest.mark.launches
SMALL = "--label click --dim 4 --hidden 16"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def log(rows, seed, base=-1.0, visits=None):
    """Clicks depend on the item and a little on the site. A visit is noise, and seldom repeats."""
    random = np.random.default_rng(seed)
    item, site = random.integers(0, 40, rows), random.integers(0, 5, rows)
    logit = base + 1.5 * np.sin(item) + 0.3 * (site - 2)
    table = pd.DataFrame({"click": random.random(rows) < 1 / (1 + np.exp(-logit))})
    return table.assign(item=item, site=site, visit=random.integers(0, visits or 3, rows))


def save(table, name):
    table.to_csv(name, index=False)
    return name


def test_a_model_that_overfits_goes_back_and_stops():
    data = save(log(12_000, 0, visits=9000), "log.csv")
    flags = f"{data} {SMALL} --row-lr 0.3 --test {save(log(30_000, 1, visits=9000), 'test.csv')}"
    one, forced, chosen = (
        result(f"train {flags} {more}")
        for more in ["--epochs 1", "--epochs 5 --no-valid", "--epochs 50"]
    )
    assert forced["logloss"] > one["logloss"] + 0.1 and chosen["logloss"] < one["logloss"] + 0.005
    assert chosen["validation"]["epoch"] < chosen["epochs"] < 8
    assert one["validation"] is forced["validation"] is None


def test_the_test_rows_choose_nothing_and_the_validation_rows_are_not_learnt():
    save(log(4000, 0, visits=3000), "log.csv")
    valid = log(1000, 1).assign(visit=-1)
    save(valid, "valid.csv")
    save(log(500, 2), "a.csv")
    save(log(500, 3).assign(click=lambda rows: ~rows.click), "b.csv")
    train = f"train log.csv {SMALL} --valid valid.csv --test"
    first, second = result(f"{train} a.csv --out model"), result(f"{train} b.csv")
    assert (first["digest"], first["validation"]) == (second["digest"], second["validation"])
    assert first["verdict"] is None and "no better than a guess" in second["verdict"]
    scores = predict("model valid.csv --allow-unseen visit").score
    best = first["validation"]
    assert best["logloss"] == pytest.approx(log_loss(valid.click, scores), abs=1e-6)
    assert (
        best["logloss"]
        == pd.read_json("model/metrics.jsonl", lines=True, precise_float=True).valid_logloss.min()
    )
    assert first["rows"] == pd.read_csv("log.csv").drop(columns="click").nunique().sum()


@pytest.mark.parametrize("model", ["lr", "fm", "deepfm", "dcnv2"])
def test_rare_clicks_are_predicted_at_their_rate(model):
    save(log(60_000, 0, base=-5.5), "log.csv")
    save(log(60_000, 1, base=-5.5), "test.csv")
    report = result(f"train log.csv --test test.csv {SMALL} --model {model}")
    assert 0.85 < report["predicted_over_actual"] < 1.15


@pytest.mark.parametrize("epochs", ["auto", "1"])
def test_ids_that_only_the_last_rows_have_are_learnt(epochs):
    today = log(10_000, 0)
    today.loc[9000:, "item"] += 1000
    save(today, "today.csv")
    save(log(3000, 1).assign(item=lambda rows: rows.item + 1000), "tomorrow.csv")
    train = f"train today.csv {SMALL} --epochs {epochs}"
    report = result(f"{train} --out model")
    assert report["auc"] < 0.65 and result("eval model tomorrow.csv")["auc"] > 0.72
    assert result(train)["digest"] == report["digest"]


@pytest.mark.parametrize("by", ["click", "site"])
def test_the_end_of_a_sorted_file_does_not_skew_the_model(by):
    rows = log(20_000, 0)
    save(rows, "mixed.csv")
    save(rows.sort_values(by, kind="stable"), "sorted.csv")
    save(log(20_000, 1), "new.csv")
    for name in ["mixed", "sorted"]:
        result(f"train {name}.csv {SMALL} --out {name}")
    mixed, ordered = (result(f"eval {name} new.csv") for name in ["mixed", "sorted"])
    # Sorted by label, the epochs see two thirds of the clicks.
    assert 0.7 < ordered["predicted_over_actual"] < 1.1 and ordered["auc"] > mixed["auc"] - 0.01


@pytest.mark.parametrize("first", [1, 2])
def test_a_resume_with_more_epochs_starts_from_before_the_last_passes(first):
    train = f"train {save(log(3000, 0, visits=900), 'log.csv')} {SMALL} -n 2 --keep-checkpoints 1"
    whole = result(f"{train} --epochs 6 --out whole")
    short = result(f"{train} --epochs {first} --out model --checkpoint-every 1")
    again = result(f"{train} --epochs {first} --out model --resume")
    assert (again["digest"], again["auc"]) == (short["digest"], short["auc"])
    longer = result(f"{train} --epochs 6 --out model --resume")
    assert (longer["digest"], longer["auc"]) == (whole["digest"], whole["auc"])
    assert longer["digest"] != short["digest"]


def test_a_run_resumes_from_each_of_its_checkpoints_with_the_same_bits():
    data = save(log(2000, 0, visits=1500), "log.csv")
    train = f"train {data} {SMALL} --batch 256 --row-lr 0.3 --keep-checkpoints 999"
    whole = result(f"{train} --checkpoint-every 7 --out whole")
    assert whole["validation"]["epoch"] < whole["epochs"]
    checkpoints = sorted(Path("whole").glob("checkpoint-*"))
    for count in range(1, len(checkpoints)):
        for checkpoint in checkpoints[:count]:
            shutil.copytree(checkpoint, Path(str(count), checkpoint.name))
        resumed = result(f"{train} --out {count} --resume")
        assert (resumed["digest"], resumed["auc"]) == (whole["digest"], whole["auc"]), count


def test_holdout_is_a_share_of_the_last_rows():
    save(log(1000, 0), "log.csv")
    train = f"train log.csv {SMALL} --epochs 1 --batch 100 --holdout"
    assert result(f"{train} 0.29")["test_rows"] == 290
    assert [result(f"{train} 0")[key] for key in ["test_rows", "steps"]] == [0, 10]
    assert "below 1" in rowferry(f"{train} 10", fails=True).stderr


def test_eval_scores_groups_and_slices_as_scikit_learn_does():
    result(f"train {save(log(3000, 0), 'log.csv')} {SMALL} --out model")
    rows = log(2000, 1).assign(user=lambda rows: rows.index * 7 % 450, line=lambda rows: rows.index)
    rows["score"] = predict(f"model {save(rows, 'new.csv')}").score

    def auc(group):
        return roc_auc_score(group.click, group.score)

    found = result("eval model new.csv --group-by USER --slice site")
    groups = [group for _, group in rows.groupby("user") if group.click.nunique() == 2]
    aucs = [*map(auc, groups)]
    assert found["group_by"] == {
        "column": "USER",
        "auc": pytest.approx(np.mean(aucs)),
        "weighted_auc": pytest.approx(np.average(aucs, weights=[*map(len, groups)])),
        "groups": len(groups),
        "groups_without_auc": 450 - len(groups),
    }
    assert {it["value"]: (it["test_rows"], it["auc"]) for it in found["slices"]} == {
        str(site): (len(group), pytest.approx(auc(group))) for site, group in rows.groupby("site")
    }
    assert "more than 1000 values" in rowferry("eval model new.csv --slice line", fails=True).stderr
    assert (
        '--group-by names "no"' in rowferry("eval model new.csv --group-by no", fails=True).stderr
    )


def test_the_report_leads_with_the_model():
    rows = log(8000, 0).assign(tags=lambda rows: [f"a|{n % 4}" for n in rows.index])
    report = result(f"train {save(rows, 'log.csv')} {SMALL} --out model")
    importance = {field["name"]: field["importance"] for field in report["fields"]}
    assert importance["item"] > 0.15 > importance["site"] > 0.01 > abs(importance["tags"])
    text = re.sub("<[^>]*>", "", Path("model/report.html").read_text())
    assert f"epoch {report['validation']['epoch']:g} of" in text and "than a guess" not in text
    assert text.index("Importance") < text.index("Time per step")
    assert json.loads(Path("model/model.json").read_text())["settings"] == report["settings"]

    rows["click"] = np.random.default_rng(1).permutation(rows.click)
    said = rowferry(f"train {save(rows, 'noise.csv')} {SMALL} --out noise").stdout
    assert "no better than a guess" in said
    assert "no better than a guess" in Path("noise/report.html").read_text()
