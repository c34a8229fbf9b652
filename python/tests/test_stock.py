"""On two ranks with `tables="all"`, other people's models match one process. `stock` has them."""

import pytest
import torch
from support import HERE, PYTHON, ROOT, rowferry_run, run

pytestmark = [pytest.mark.slow, pytest.mark.launches]
PACKAGES = ROOT / ".venv/stock"


@pytest.mark.parametrize(
    "cases",
    [
        "deepctr.deepfm deepctr.din",
        "rechub.dcn_v2 rechub.mmoe",
        "recbole_models.bpr recbole_models.sasrec",
        "trainers.lightning_trainer trainers.fabric trainers.accelerate",
    ],
)
def test_two_ranks_match_one_process(cases, tmp_path):
    assert PACKAGES.exists(), "run `scripts/install-test-tools slow`"
    variables = ["env", f"PYTHONPATH={PACKAGES}:{HERE}", "HF_HUB_OFFLINE=1"]
    run(*variables, PYTHON, "-m", "stock", tmp_path, "plain", *cases.split())
    run(*variables, *rowferry_run(2, python=PYTHON), "-m", "stock", tmp_path, "job", *cases.split())
    for case in cases.split():
        plain, *ranks = (
            torch.load(tmp_path / place / f"{case}.pt") for place in ["plain/0", "job/0", "job/1"]
        )
        torch.testing.assert_close(
            ranks[0], plain, atol=1e-5, rtol=0, msg=lambda why, case=case: f"{case}: {why}"
        )
        torch.testing.assert_close(ranks[1], ranks[0], atol=0, rtol=0)
