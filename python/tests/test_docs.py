"""The Python in the README and the manual runs. `tests/paddle` covers the Paddle page's."""

import re

import pytest
from support import FORKED_PYTHON, PYTHON, ROOT, free_port, run, script

pytestmark = pytest.mark.launches

# Enough for `init_process_group`, without the seconds that torchrun takes to start.
PLACE = """
import os
os.chdir(os.path.dirname(__file__))
os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="{port}")
"""
# What the pages take for granted.
GIVEN = """
model = torch.nn.Sequential(torch.nn.Embedding(4, 2, sparse=True), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler, step = torch.optim.lr_scheduler.StepLR(optimizer, 1), 0
loader, train_on = [torch.tensor([1])], model
"""
THEN = """
model(torch.tensor([1, 2])).sum().backward()
optimizer.step()
assert (job.rank, job.size, job.local_rank) == (0, 1, 0)
"""


def snippets(page):
    text = (ROOT / page).read_text()
    found = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    for diff in re.findall(r"^```diff\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        found += re.findall(r"^\+(.*\n)", diff, re.MULTILINE)
    assert found, f"{page} has no Python"
    return "".join(found)


def test_the_pytorch_snippets_run_in_their_order(tmp_path):
    pages = "".join(GIVEN + snippets(page) + THEN for page in ["README.md", "docs/pytorch.md"])
    # That line is for a script with no `rf.init()`, which has made a group here.
    own_group = "torch.distributed.init_process_group"
    pages = pages.replace(own_group, f"torch.distributed.destroy_process_group()\n{own_group}")
    path = script(tmp_path, PLACE.format(port=free_port()) + pages + "print(job.plan)")
    assert run(FORKED_PYTHON, path).stdout.count("is a table, because it has sparse=True") == 4


def test_the_columns_pages_id_is_right():
    run(PYTHON, "-c", snippets("docs/columns.md"))
