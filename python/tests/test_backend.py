"""The `torch.distributed` backend gives what Gloo gives."""

import pytest
import torch
from support import HERE, mpirun, rowferry_run, run, script, torchrun

pytestmark = pytest.mark.launches


def test_collectives_and_ddp_match_gloo(tmp_path):
    run(*torchrun(3), HERE / "backend_script.py", tmp_path)
    for rank in range(3):
        ours, gloo = (torch.load(tmp_path / f"{name}-{rank}.pt") for name in ["rowferry", "gloo"])
        torch.testing.assert_close(ours, gloo)


@pytest.mark.parametrize("launcher", [rowferry_run, mpirun])
def test_the_backend_starts_under_other_launchers(launcher, tmp_path):
    path = script(
        tmp_path,
        """
        torch.distributed.init_process_group("rowferry")
        rank = torch.distributed.get_rank()
        torch.distributed.all_reduce(total := torch.tensor(rank + 1))
        assert (rf.init().rank, rf.init().allreduce(total)) == (rank, 6)
        """,
    )
    run(*launcher(2), path)
