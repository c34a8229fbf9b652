"""Tables that spill to a disk train to the same bits as in memory."""

import pytest
import torch
from support import rowferry_run, run, script

import rowferry.torch as rf

TRAIN = """
    import os, sys
    from torch import nn

    job = rf.init()
    torch.manual_seed(0)
    tables = [nn.Embedding(4000, 64, sparse=True), rf.Embedding(64), nn.Embedding(4000, 64)]
    model = nn.ModuleList(tables)
    optimizers = [
        torch.optim.Adagrad(model[0].parameters(), lr=0.1),
        torch.optim.SparseAdam(model[1].parameters(), lr=0.1),
        torch.optim.AdamW(model[2].parameters(), lr=0.1),
    ]
    folder = sys.argv[1]
    cap = {"max_memory": 1_000_000, "spill_dir": folder + "/spill"} if sys.argv[2:] else {}
    rf.distribute(model, optimizers, tables="all", **cap)
    batches = torch.randint(4000, (41, job.size, 200))[:, job.rank]
    for step, ids in enumerate(batches[:-1]):
        job.prefetch(dict.fromkeys(model, batches[step + 1]))
        sum(table(ids) for table in model).sub(1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step == 20:
            rf.save(folder + "/saved", model, optimizers)
            rf.load(folder + "/saved", model, optimizers)
    with torch.no_grad():
        rows = [table(torch.arange(4000)).double() for table in model]
    print("result", [values.square().sum().item() for values in rows])
    files = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    print("spill files", sum("/spill/" in os.path.realpath(file) for file in files))
"""


@pytest.mark.launches
def test_tables_under_one_cap_end_with_the_same_weights(tmp_path):
    path = script(tmp_path, TRAIN)
    plain = run(*rowferry_run(2), path, tmp_path / "plain").stdout
    capped = run(*rowferry_run(2), path, tmp_path / "capped", "spill").stdout
    results = [{line for line in out.splitlines() if "result" in line} for out in [plain, capped]]
    assert results[0] and results[0] == results[1]
    assert "spill files 0" in plain and "spill files 3" in capped


@pytest.mark.parametrize(
    "cap", [{"max_memory": 1000}, {"spill_dir": "spill"}, {"max_memory": "1GB", "spill_dir": "s"}]
)
def test_half_a_cap_is_refused(job, cap):
    with pytest.raises(ValueError, match="max_memory"):
        rf.distribute(torch.nn.Embedding(10, 2, sparse=True), **cap)
