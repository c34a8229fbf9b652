"""`rowferry score`: what it answers, and how it follows a folder."""

import json
import re
import shutil
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import ScoreServer, predict, result, rowferry
from support import PYTHON, ROOT, free_port, run

pytestmark = pytest.mark.launches
TRAIN = "train log.csv --label click --dim 4 --hidden 8 --batch 50"
ROW = {"user": "u1", "item": 3, "price": 3.5}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    random = np.random.default_rng(0)
    item = random.integers(0, 20, 2000)
    log = {"user": [f"u{n}" for n in random.integers(0, 1500, 2000)], "item": item}
    log |= {"price": random.random(2000) * 9, "click": random.random(2000) < 0.2 + item / 40}
    pd.DataFrame(log).to_csv(folder / "log.csv", index=False)
    result(f"{TRAIN.replace('log.csv', f'{folder}/log.csv')} --epochs 1 --out {folder}/model")
    return folder


@pytest.fixture(autouse=True)
def beside_a_model(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def wait_until(is_done):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def step_of(server):
    return json.loads(server.call("GET", "/health")[1])["step"]


def checkpoints(folder):
    return sorted(Path(folder).glob("checkpoint-*"))


def manifest(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())["contents"]


def publish(checkpoint, folder):
    Path(shutil.copytree(checkpoint, Path(folder, "copy"))).rename(Path(folder, checkpoint.name))


def scores_at(checkpoint):
    """What `predict` makes of a checkpoint, when it is the newest."""
    later = [path.name for path in checkpoints(checkpoint.parent) if path > checkpoint]
    shutil.rmtree("then", ignore_errors=True)
    shutil.copytree(checkpoint.parent, "then", ignore=lambda *_: later)
    found = predict("then log.csv --unfinished --allow-unseen user,item,price")
    return found.score.to_numpy(np.float32)


def test_shared_columns_spellings_and_metrics():
    with ScoreServer("model") as server:
        rows = [ROW | {"item": item} for item in [3, 4, 99, None]]
        expected = server.scores(rows)
        assert len(set(expected)) == 4
        own = [{"ITEM ": row["item"], "click": 1} for row in rows]
        assert np.array_equal(server.scores(own, shared={"price": "3.5", "user": "u1"}), expected)
        assert server.scores([ROW | {"item": float("nan")}]) == expected[3]
        assert server.post({"rows": [], "shared": None}) == (
            200,
            {"scores": [], "step": step_of(server)},
        )
        found = server.metrics()
    assert found["step"] == manifest(checkpoints("model")[-1])["step"]
    counts = ["rows_total", "seconds_count", 'requests_total{status="200"}']
    counts += [f'{kind}_total{{column="item"}}' for kind in ["unseen", "empty"]]
    assert [found[name] for name in counts] == [9, 4, 4, 2, 3]
    assert found['unseen_total{column="price"}'] == 0


def exchange(server, sent):
    with socket.create_connection(server.address, timeout=60) as client:
        client.sendall(sent)
        return client.makefile().read()


def test_bad_requests_get_a_clear_answer_and_the_server_goes_on():
    many = {"rows": [{}] * 1000, "shared": ROW | {"user": "u" * 40_000}}
    cases = [
        ('{"rows": [', 400, "EOF while parsing"),
        (b'{"rows": "\xff"}', 400, "utf-8"),
        ("[" * 100_000, 400, "expected an object"),
        ("{}", 400, 'has no "rows"'),
        (ROW, 400, 'the body has "user"'),
        ({"rows": [ROW, [1]]}, 400, "an object with a value for each column"),
        ({"rows": [ROW, ROW | {"prize": 1}]}, 400, r'rows\[1\], column "prize".*"user", "item"'),
        ({"rows": [ROW, {"user": "u", "item": 1}]}, 400, r'rows\[1\], column "price".*null'),
        ({"rows": [ROW | {"price": "cheap"}]}, 400, r'rows\[0\], column "price".*"cheap"'),
        ({"rows": [ROW | {"user": {"id": 1}}]}, 400, 'column "user".*flat list'),
        ({"rows": [ROW | {"USER": 1}]}, 400, "twice"),
        ({"rows": [ROW], "shared": {"item": 1}}, 400, '"shared" has it too'),
        ({"rows": [ROW] * 16_385}, 413, "16384 rows"),
        (many, 413, "32 MiB"),
        (" " * (9 << 20), 413, "8 MiB"),
        (iter([b" " * (1 << 20)] * 9), 413, "8 MiB"),
    ]
    head = b"POST /v1/score HTTP/1.1\r\nContent-Length: 50\r\n"
    with ScoreServer("model --threads 1") as server, ThreadPoolExecutor() as threads:
        stalled = [threads.submit(exchange, server, sent) for sent in [head, head + b"\r\n{"]]
        for body, status, phrase in cases:
            body = json.dumps(body) if isinstance(body, dict) else body
            found, text = server.call("POST", "/v1/score", body)
            assert found == status and re.search(phrase, json.loads(text)["error"]), text
        assert server.call("GET", "/v1/score")[0] == 405 and server.call("GET", "/")[0] == 404
        assert exchange(server, b"nonsense\r\n\r\n").startswith("HTTP/1.1 400")
        for reply in stalled:
            assert reply.result().startswith("HTTP/1.1 408") and '{"error":' in reply.result()
        assert len(server.scores([ROW] * 16_384)) == 16_384


def test_the_token_tls_and_loopback_rules():
    assert "--token-file" in rowferry("score model --listen 0.0.0.0:0", fails=True).stderr
    Path("token").write_text("sesame\n")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=here"
    run(*f"{new} -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert".split())
    tls = {"context": ssl.create_default_context(cafile="cert")}
    with ScoreServer("model --token-file token --tls-cert cert --tls-key key") as server:
        for shown, status in [("", 401), ("Bearer sesam", 401), ("Bearer sesame", 200)]:
            headers = {"Authorization": shown}
            assert server.post({"rows": [ROW]}, headers=headers, **tls)[0] == status
            assert server.call("GET", "/metrics", headers=headers, **tls)[0] == status
        assert server.call("GET", "/health", **tls)[0] == 200
    swapped = "score model --listen 127.0.0.1:0 --tls-cert key --tls-key cert"
    assert "--tls-key" in rowferry(swapped, fails=True).stderr


@pytest.mark.parametrize("bounds", ["", "--max-age 7 --min-count 2 -n 2"])
def test_each_checkpoint_is_taken_up_whole_and_a_damaged_one_is_passed_over(bounds):
    result(f"{TRAIN} {bounds} --no-valid --checkpoint-every 3 --keep-checkpoints 99 --out run")
    saved = checkpoints("run")[3:12]
    expected = {manifest(one)["step"]: scores_at(one) for one in saved}
    later = [one.name for one in checkpoints("run")[4:]]
    shutil.copytree("run", "live", ignore=lambda *_: later)
    assert "--unfinished" in rowferry("score live --listen 127.0.0.1:0", fails=True).stderr
    body = json.dumps({"rows": pd.read_csv("log.csv", dtype=str).to_dict("records")})
    seen = set()

    def ask_until_the_last_step():
        while max(expected) not in seen:
            status, reply = server.post(body)
            assert status == 200
            assert np.array_equal(np.float32(reply["scores"]), expected[reply["step"]])
            seen.add(reply["step"])

    with ThreadPoolExecutor() as threads, ScoreServer("live --follow") as server:
        asking = threads.submit(ask_until_the_last_step)
        for one in saved[1:-1]:
            publish(one, "live")
            wait_until(lambda one=one: manifest(one)["step"] in seen or asking.done())
        rows = next(saved[-1].glob("table-*"))
        whole = rows.read_bytes()
        rows.write_bytes(whole[:-1] if bounds else whole[:-1] + bytes([whole[-1] ^ 1]))
        publish(saved[-1], "live")
        wait_until(lambda: any(rows.name in line for line in server.log))
        assert step_of(server) == manifest(saved[-2])["step"]
        Path("live", saved[-1].name, rows.name).write_bytes(whole)
        asking.result(timeout=60)
        wait_until(lambda: step_of(server) == max(expected))
        loads = server.metrics()
    increments = sum(manifest(one)["base"] is not None for one in saved[1:])
    assert loads['loads_total{outcome="increment"}'] == increments > 1
    assert loads['loads_total{outcome="passed_over"}'] == 1


def test_a_run_that_validates_is_followed_by_its_best_and_a_new_model_replaces_it():
    result(f"{TRAIN} --row-lr 0.5 --checkpoint-every 20 --keep-checkpoints 99 --out run")
    saved = checkpoints("run")
    best = Path("run", f"checkpoint-{manifest(saved[-2])['best']['number']:06}")
    assert best < saved[-2]
    shutil.copytree("run", "first", ignore=lambda *_: [saved[-1].name])
    Path("live").symlink_to("first")
    rows = pd.read_csv("log.csv", dtype=str)
    with ScoreServer("live --follow") as server:
        assert np.array_equal(server.scores(rows.to_dict("records")), scores_at(best))
        publish(saved[-1], "first")
        wait_until(lambda: step_of(server) == manifest(saved[-1])["step"])

        steps = result("train log.csv --label click --drop user --model fm --out second")["steps"]
        Path("live").unlink()
        wait_until(lambda: "still serving" in server.log[-1])
        assert len(server.scores([ROW])) == 1
        Path("live").symlink_to("second")
        wait_until(lambda: step_of(server) == steps)
        expected = predict("second log.csv").score.to_numpy(np.float32)
        assert np.array_equal(server.scores(rows.drop(columns="user").to_dict("records")), expected)


def test_a_model_beyond_its_cap_is_followed_with_the_same_scores():
    train = "train log.csv --label click --model fm --dim 255 --batch 50 --no-valid --out wide"
    result(f"{train} --epochs 1")
    rows = pd.read_csv("log.csv", dtype=str).to_dict("records")
    with ScoreServer("wide --follow --max-memory 300KB --spill-dir spill") as server:
        assert np.array_equal(server.scores(rows), scores_at(checkpoints("wide")[-1]))
        assert re.search(r"rowferry_spill_misses_total [1-9]", str(server.call("GET", "/metrics")))
        steps = result(f"{train} --epochs 2 --checkpoint-every 10 --resume")["steps"]
        wait_until(lambda: step_of(server) == steps)
        assert np.array_equal(server.scores(rows), scores_at(checkpoints("wide")[-1]))


def test_a_restored_backup_is_taken_up_and_a_half_copied_model_is_not():
    early = result(f"{TRAIN} --epochs 1 --out run")["steps"]
    shutil.copytree("run", "backup")
    result(f"{TRAIN} --epochs 3 --out run --resume")
    other = result(f"{TRAIN} --epochs 2 --seed 3 --checkpoint-every 5 --out other")["steps"]
    with ScoreServer("run --follow") as server:
        shutil.rmtree("run")
        shutil.copytree("backup", "run")
        wait_until(lambda: step_of(server) == early)
        expected = server.scores([ROW])
        for checkpoint in checkpoints("other"):
            publish(checkpoint, "run")
        wait_until(lambda: any("does not describe" in line for line in server.log))
        assert (step_of(server), server.scores([ROW])) == (early, expected)
        shutil.copy("other/model.json", "run")
        wait_until(lambda: step_of(server) == other)


def test_the_manuals_example_runs():
    page = (ROOT / "docs/serving.md").read_text()
    shell = re.search(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[1]
    shell = shell.replace("8080", str(free_port())).replace("rowferry ", f"{PYTHON} -m rowferry ")
    shutil.rmtree("model")
    said = run("bash", "-ec", f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{shell}").stdout
    before, after = (json.loads(line) for line in said.splitlines() if line.startswith("{"))
    assert before["step"] < after["step"] and before["scores"] != after["scores"]
    run(
        PYTHON,
        "-c",
        "".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)[:2]),
    )
