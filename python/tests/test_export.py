"""Reading a PyTorch model out: `rowferry export` on what `rf.save` wrote, and `rf.undistribute`."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from support import PYTHON, ROOT, run
from torch import nn, optim

import rowferry.torch as rf


def exported(folder, out):
    run(PYTHON, "-m", "rowferry", "export", folder, out)
    tables = {}
    for entry in json.loads((out / "tables.json").read_text())["tables"]:
        table = pq.read_table(out / entry["file"])
        ids = torch.tensor(table["id"].to_numpy().view("int64"))
        weights = torch.tensor(table["weights"].combine_chunks().flatten().to_numpy())
        tables[entry["name"]] = ids, weights.view(entry["rows"], entry["width"])
    return tables


@pytest.mark.launches
@pytest.mark.parametrize("kind", [optim.Adagrad, optim.AdamW])
def test_an_export_has_the_rows_of_the_last_increment(job, kind, tmp_path):
    torch.manual_seed(0)
    # Wide rows make several pages.
    model = nn.ModuleDict(
        {
            "sized": nn.Embedding(9000, 1000, sparse=True),
            "meta": nn.Embedding(70_000, 3, sparse=True, device="meta"),
            "vast": nn.Embedding(2**40, 2, sparse=True, device="meta"),
            "a/b": rf.Embedding(600, max_age=3, min_count=2),
            "head": nn.Linear(2, 1),
        }
    )
    _, optimizer = rf.distribute(model, kind(model.parameters(), lr=0.1))
    hashes = torch.randint(-(2**63), 2**63 - 1, (9000,))
    for step, count in enumerate([9000, 9000, 9000, 100, 100]):
        ids = torch.randperm(9000)[:count]
        optimizer.zero_grad()
        rows = [model[name](ids) for name in ["sized", "meta", "vast"]]
        sum(one.square().sum() for one in [*rows, model["a/b"](hashes[ids])]).backward()
        optimizer.step()
        if step == 3:
            rf.table(model["a/b"]).delete(hashes[:50])
        if step > 1:
            rf.save(tmp_path / "saved", model, optimizer, extra={"note": step})
    manifest = json.loads(max(tmp_path.glob("saved/*/manifest.json")).read_text())
    assert manifest["contents"]["base"]

    tables = exported(tmp_path / "saved", tmp_path / "out")
    for name, (ids, rows) in tables.items():
        table = rf.table(model[name.removesuffix(".weight")])
        assert torch.equal(rows, table.lookup(ids)), name
        if name in ("sized.weight", "meta.weight"):
            assert torch.equal(ids, torch.arange(len(model[name[:-7]].weight)))
        else:
            assert sorted(ids.tolist()) == sorted(torch.cat([i for i, _ in table.scan()]).tolist())
    rest = torch.load(tmp_path / "out/extra.pt")
    assert len(tables) == 4 and rest["extra"] == {"note": 4}
    assert torch.equal(rest["model"]["head.weight"], model["head"].weight)
    onnx = [tmp_path / "saved", tmp_path / "onnx", "--format", "onnx"]
    assert "rf.undistribute" in run(PYTHON, "-m", "rowferry", "export", *onnx, fails=True).stderr


@pytest.mark.launches
def test_a_golden_folder_of_the_rust_api_is_exported_and_damage_is_passed_over(tmp_path):
    shutil.copytree(ROOT / "tests/golden/checkpoint-v1", tmp_path / "saved")
    newest = exported(tmp_path / "saved", tmp_path / "newest")
    assert (tmp_path / "newest/dense.safetensors").exists()
    next(tmp_path.glob("saved/*2/table*")).write_bytes(b"")
    earlier = exported(tmp_path / "saved", tmp_path / "earlier")
    steps = [json.loads((tmp_path / f"{n}/tables.json").read_text()) for n in ["earlier", "newest"]]
    assert steps[0]["step"] < steps[1]["step"] and earlier.keys() == newest.keys()


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = rf.Embedding(5, std=1.0, seed=2**63 + 3, padding_idx=0)
        self.friend = rf.Embedding(5, std=1.0, seed=2**63 + 3, padding_idx=0)
        self.friend.weight = self.user.weight
        self.idle = rf.Embedding(2)
        tables = {
            "item": nn.Embedding(50, 4, sparse=True),
            "mean": rf.EmbeddingBag(3, name="words", padding_idx=0, std=0.5),
            "max": rf.EmbeddingBag(2, mode="max", padding_idx=0),
        }
        self.tables = rf.EmbeddingCollection(tables)
        self.head = nn.Sequential(nn.SyncBatchNorm(21), nn.Linear(21, 1))

    def forward(self, ids):
        rows = self.tables({"item": ids[:, 0] % 50, "mean": ids, "max": ids}).values()
        more = [self.user(ids[:, 0]), self.friend(ids[:, 1]), self.idle(ids[:, 2]).detach()]
        return self.head(torch.cat([rows, *more], 1))


@pytest.mark.launches
def test_an_undistributed_model_is_exported_and_runs_without_rowferry(job, tmp_path):
    torch.manual_seed(0)
    model = Ranker()
    _, optimizer = rf.distribute(model, optim.SGD(model.parameters(), lr=0.1))
    ids = torch.randint(-(2**63), 2**63 - 1, (400, 3)) * (torch.rand(400, 3) < 0.8)
    model(ids[:200]).square().mean().backward()
    optimizer.step()
    expected = model.eval()(ids).detach()

    plain = rf.undistribute(model)
    assert plain.user.weight is plain.friend.weight and type(plain.head[0]) is nn.SyncBatchNorm
    assert plain.state_dict().keys() == rf.full_state_dict(model).keys()
    torch.testing.assert_close(plain(ids), expected)
    program = torch.export.export(plain, (ids[:7],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save([ids, expected], tmp_path / "data.pt")
    check = """
import sys, torch
ids, expected = torch.load(sys.argv[1] + "/data.pt")
torch.testing.assert_close(torch.export.load(sys.argv[1] + "/model.pt2").module()(ids), expected)
assert "rowferry" not in sys.modules
"""
    run(PYTHON, "-c", check, tmp_path)
    assert torch.equal(model(ids), expected)
