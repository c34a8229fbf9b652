import contextlib
import gc
import os
import signal

import pytest
from support import fork_server


def pytest_configure(config):
    """Starts the fork server this early so that it imports torch while pytest does."""
    if "not launches" not in config.getoption("markexpr"):
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(fork_server())


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Garbage collections that walk over all of torch would add seconds to the run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        # triton would report frozen objects as leaks at exit.
        session.config.add_cleanup(gc.unfreeze)


@pytest.fixture
def job():
    """A job of one, in the test runner's own process."""
    import rowferry.torch as rf

    return rf.init()


@pytest.fixture(autouse=True, scope="session")
def children_obey_ctrl_c():
    """A shell's background job ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def fail_skip_in_ci(report):
    """CI can install all that a test needs, except for a GPU."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if "GPU" not in reason:
            report.outcome = "failed"
            report.longrepr = f"{reason}; with CI=true, install what is missing"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))
