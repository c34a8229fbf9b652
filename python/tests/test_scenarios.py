"""What would let two ranks drift apart is right or refused. `scenarios.py` has the scripts."""

import json
import re

import pytest
from scenarios import SCENARIOS
from support import HERE, PYTHON, run


@pytest.fixture(scope="module")
def endings():
    return json.loads(run(PYTHON, HERE / "scenarios.py").stdout.splitlines()[-1])


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(endings, name):
    _, error = SCENARIOS[name]
    if error is None:
        assert endings[name] == ["fine", "fine"]
    else:
        assert any(re.match(f"InvalidError: .*{error}", end) for end in endings[name]), endings[
            name
        ]
