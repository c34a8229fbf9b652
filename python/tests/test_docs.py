"""The Python in the README and the manual runs. `tests/paddle` covers the Paddle page's."""

import re

import pytest
from support import PYTHON, ROOT, run, script, torchrun

# What the pages take for granted.
GIVEN = """
import os
os.chdir(os.path.dirname(__file__))
model = torch.nn.Sequential(torch.nn.Embedding(4, 2, sparse=True), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler, step = torch.optim.lr_scheduler.StepLR(optimizer, 1), 0
"""
THEN = """
model(torch.tensor([1, 2])).sum().backward()
optimizer.step()
assert (job.rank, job.size, job.local_rank) == (0, 1, 0)
print(job.plan)
"""


def snippets(page):
    found = re.findall(
        r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    )
    assert found, f"{page} has no Python"
    return "".join(found)


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md"])
def test_a_pages_snippets_run_in_their_order(page, tmp_path):
    finished = run(*torchrun(1), script(tmp_path, GIVEN + snippets(page) + THEN))
    assert "2 values a row, for ids below 4" in finished.stdout


def test_the_data_pages_id_is_right():
    run(PYTHON, "-c", snippets("docs/data.md"))
