"""The `torch.distributed` backend gives what Gloo gives."""

import torch
from support import HERE, run, torchrun


def test_collectives_and_ddp_match_gloo(tmp_path):
    run(*torchrun(3), HERE / "backend_script.py", tmp_path)
    for rank in range(3):
        ours, gloo = (torch.load(tmp_path / f"{name}-{rank}.pt") for name in ["rowferry", "gloo"])
        torch.testing.assert_close(ours, gloo)
