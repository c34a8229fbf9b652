import signal

import pytest

import rowferry.torch as rf


@pytest.fixture
def job():
    """A job of one, in the test runner's own process."""
    return rf.init()


@pytest.fixture(autouse=True, scope="session")
def children_obey_ctrl_c():
    """A shell's background job ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
