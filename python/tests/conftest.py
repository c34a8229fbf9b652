import pytest

import rowferry.torch as rf


@pytest.fixture
def job():
    """A job of one, in the test runner's own process."""
    return rf.init()
