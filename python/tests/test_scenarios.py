"""What would let two ranks diverge is right or refused. `scenarios.py` has the scripts."""

import json
import re

import pytest
from scenarios import SCENARIOS
from support import FORKED_PYTHON, HERE, finish, start

pytestmark = pytest.mark.launches


@pytest.fixture(scope="module")
def endings():
    """Two jobs run at a time, since each mostly waits."""
    names = list(SCENARIOS)
    halves = [start(FORKED_PYTHON, HERE / "scenarios.py", *names[first::2]) for first in (0, 1)]
    first, second = (json.loads(finish(half).stdout.splitlines()[-1]) for half in halves)
    return first | second


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(endings, name):
    _, error = SCENARIOS[name]
    if error is None:
        assert endings[name] == ["fine", "fine"]
    else:
        pattern = f"InvalidError: .*{error}"
        assert any(re.match(pattern, end) for end in endings[name]), endings[name]
