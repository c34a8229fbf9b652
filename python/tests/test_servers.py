"""Jobs that come after one another on a running server."""

import contextlib
import json

import pytest
from support import FORKED_PYTHON, PYTHON, finish, rowferry_run, run, script, start

pytestmark = pytest.mark.launches


@contextlib.contextmanager
def serving(*flags):
    process = start(PYTHON, "-m", "rowferry", "serve", "--listen", "127.0.0.1:0", *flags)
    try:
        yield next(line for line in process.stderr if "listening on" in line).split()[-1]
    finally:
        process.terminate()
        finish(process)


@pytest.fixture
def server(tmp_path):
    with serving("--checkpoint-root", tmp_path) as address:
        yield address


@pytest.mark.slow
def test_a_load_mends_a_lost_shard_and_replaces_the_upload_of_a_start_that_failed(tmp_path, server):
    source = script(
        tmp_path,
        """
        import sys

        job, folder = rf.init(), sys.argv[1]
        model = torch.nn.Embedding.from_pretrained(torch.zeros(4, 1), False, sparse=True)
        _, optimizer = rf.distribute(model, torch.optim.SGD(model.parameters(), lr=1))
        rf.load(folder, model, optimizer, missing_ok="typo" not in folder)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.arange(4)).sum().backward()
            optimizer.step()
        rf.save(folder, model, optimizer)
        print(model(torch.arange(4)).sum().item())
        """,
    )
    run(FORKED_PYTHON, source, tmp_path / "model")
    for folders, total in [(["typo", "model"], -16), (["model"], -24)]:
        with serving("--checkpoint-root", tmp_path) as empty:
            launcher = rowferry_run(1, "--connect", f"{server},{empty}")
            for folder in folders:
                out = run(*launcher, source, tmp_path / folder, fails=folder == "typo").stdout
            assert float(out.split()[-1]) == total


def test_a_later_job_carries_on_and_no_upload_or_load_replaces_its_rows(tmp_path, server):
    source = script(
        tmp_path,
        """
        import json, sys
        import rowferry
        from torch import nn, optim

        job, start, ids = rf.init(), float(sys.argv[1]), torch.arange(3)

        def sized():
            return nn.Embedding.from_pretrained(torch.full((3, 1), start), False, sparse=True)

        # The first job leaves the last table as an upload that was cut short would.
        cut = sized() if start > 1 else nn.Embedding(3, 1, 1, sparse=True, device="meta")
        model = nn.ModuleList([sized(), rf.Embedding(1, std=0.0), cut])
        optimizer = optim.Adagrad(model[:2].parameters(), lr=1)
        rf.distribute(model, optimizer)
        if start > 1:
            plain = nn.Embedding(3, 1, sparse=True)
            old = optim.Adagrad([plain.weight, nn.Parameter(torch.zeros(1))], lr=1)
            plain(ids).sum().backward()
            old.step()
            state = old.state_dict()
            del state["state"][1]
            try:
                optimizer.load_state_dict(state)
            except rowferry.Error as error:
                print(json.dumps(str(error)))
        (model[0](ids[:1]) + model[1](ids[:1])).sum().mul(4 if start > 1 else 3).backward()
        optimizer.step()
        print(json.dumps([module(ids).flatten().tolist() for module in model]))
        print(json.dumps(job.plan))
        """,
    )

    def job(value):
        out = run(*rowferry_run(1, "--connect", server), source, value).stdout
        return [json.loads(line.removeprefix("[0] ")) for line in out.splitlines()]

    assert "carries on" not in job(1)[-1]
    refusal, rows, plan = job(50)
    assert "another run" in refusal and "carries on with the servers' 3 rows, after 1 steps" in plan
    # Adagrad moves by 3 / 3, and then by 4 / 5.
    expected = [[-0.8, 1, 1], [-1.8, 0, 0], [50, 0, 50]]
    assert rows == [pytest.approx(table) for table in expected]


def test_a_running_server_keeps_a_table_until_it_is_dropped(tmp_path, server):
    source = script(
        tmp_path,
        """
        job = rf.init()
        model = torch.nn.ModuleDict({name: torch.nn.Embedding(4, 1) for name in ["kept", "gone"]})
        rf.distribute(model, torch.optim.AdamW(model.parameters()), tables="all")
        rf.table(model.gone).drop()
        del model
        gc.collect()
        job.barrier()
        """,
    )
    run(*rowferry_run(2, "--connect", server), source)
    listed = run(PYTHON, "-m", "rowferry", "tables", "list", "--connect", server).stdout
    assert "kept.weight" in listed and "gone.weight" not in listed


def test_a_reader_gets_the_rows_of_running_servers_without_torch(tmp_path):
    (tmp_path / "token").write_text("sesame")
    source = script(
        tmp_path,
        """
        job, model = rf.init(), rf.Embedding(2, name="items", std=0.0)
        rf.distribute(model)
        rf.table(model).set(torch.tensor([7, -1]), torch.tensor([[1.0, 2], [3, 4]]))
        """,
    )
    reading = """
import numpy as np, os, pytest, rowferry, sys
reader = rowferry.Reader(sys.argv[1], token="sesame")
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
rows = reader.lookup("items", [[7, 2**64 - 1], [-1, 5]])
assert rows.tolist() == [[[1, 2], [3, 4]], [[3, 4], [0, 0]]]
assert reader.lookup("items", np.int32([-1])).tolist() == [[3, 4]]
assert reader.lookup("items", []).shape == (0, 2) and "torch" not in sys.modules
pytest.raises(ValueError, reader.lookup, "items", [7.5]).match("integers")
pytest.raises(ValueError, reader.lookup, "users", [7]).match("items")
pytest.raises(rowferry.Error, rowferry.Reader, sys.argv[1].split(",")).match("token")
"""
    token = ["--token-file", tmp_path / "token"]
    with serving(*token) as first, serving(*token) as second:
        run(*rowferry_run(1, "--connect", f"{first},{second}", *token), source)
        run(PYTHON, "-c", reading, f"{first},{second}")
