"""Reads the golden checkpoints by docs/checkpoints.md alone, with no code of rowferry's."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load
from xxhash import xxh3_64_intdigest as xxh3

GOLDEN = Path(__file__).parent / "golden" / "checkpoint-v1"


def manifest_of(number):
    text = (GOLDEN / f"checkpoint-{number:06}" / "manifest.json").read_text()
    sealed = json.loads(text)
    contents = text[text.index('"contents":') + len('"contents":') : -1]
    assert sealed["rowferry_checkpoint"] == 1 and xxh3(contents.encode()) == sealed["checksum"]
    return sealed["contents"]


def apply(number, entry, stores):
    data = (GOLDEN / f"checkpoint-{number:06}" / entry["name"]).read_bytes()
    assert len(data) == entry["bytes"]
    assert xxh3(data[: entry["head_bytes"]]) == entry["head_checksum"]
    tensors = load(data)
    for store, _, records, removed, checksum in tensors["groups"].tolist():
        name, columns = ["rows", "counts"][store], []
        for column in ["ids", "removed", "touched", "values"]:
            key, count = f"{name}.{column}", removed if column == "removed" else records
            taken, tensors[key] = np.split(tensors[key], [count])
            columns.append(taken)
        assert xxh3(b"".join(column.tobytes() for column in columns)) == checksum
        ids, gone, touched, values = (column.tolist() for column in columns)
        for row_id in gone:
            stores[name].pop(row_id, None)
        stores[name].update(zip(ids, zip(touched, values, strict=True), strict=True))


newest = manifest_of(2)
assert newest["base"] == {"id": manifest_of(1)["id"], "number": 1}
stores = {"rows": {}, "counts": {}}
for number in [1, 2]:
    for entry in manifest_of(number)["tables"][0]["files"]:
        apply(number, entry, stores)
row = [0.5, 0.5, 9.0, 9.0]
assert stores == {"rows": {1: (3, row), 2: (2, row), 2**64 - 1: (2, row)}, "counts": {9: (3, [1])}}

data = (GOLDEN / "checkpoint-000002" / "dense.safetensors").read_bytes()
assert xxh3(data) == newest["dense_checksum"]
dense = load(data)
assert dense["extra"].tobytes() == b"second"
assert (dense["head/weights"].tolist(), dense["head/squares"].tolist()) == ([-0.5] * 2, [9.0] * 2)

# Rows of ones took three steps of AdamW, with a gradient of 1 for id 0 and then twice for id 1.
# The expected weights are those of torch.optim.AdamW(lr=0.1, weight_decay=0.5).
tensors = load(
    (GOLDEN.parent / "torch-v2/checkpoint-000001/table-0.shard-0-of-1.safetensors").read_bytes()
)
weights = {}
for row_id, (w, _, m, _, v, _, stamp) in zip(
    tensors["rows.ids"].tolist(), tensors["rows.values"], strict=True
):
    for ww, wm, mw, mm, vv, size, c, eps in tensors["history"][int(stamp) + 1 :]:
        w, m, v = ww * w + wm * m, mw * w + mm * m, vv * v
        w -= size * m / (np.sqrt(v) * c + eps)
    weights[row_id] = w
assert np.allclose(
    [weights[row_id] for row_id in range(3)], [0.6516737, 0.7008358, 0.857375], atol=1e-6
)
