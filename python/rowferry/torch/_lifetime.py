"""Joining a job, and leaving it when the process ends."""

import multiprocessing.util
import os
import sys
from types import TracebackType
from typing import Any, NoReturn

from torch._C._distributed_c10d import Store

from .. import _native
from .._errors import Error


def join(joining: _native.Joining) -> _native.Job:
    """Joins, and sees to it that a failure ends the job and a normal exit finishes it."""
    job, earlier_hook, earlier_exit = joining.join(), sys.excepthook, sys.exit
    last_exit: list[SystemExit] = []

    def abort(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        earlier_hook(kind, error, at)
        sys.stderr.flush()
        # At an interactive prompt, the process lives on.
        if not hasattr(sys, "ps1") and not sys.flags.inspect:
            job.abort(_describe(error))

    # Nothing else tells code that runs at exit what the status will be.
    def exit(status: Any = None, /) -> NoReturn:
        try:
            earlier_exit(status)
        except SystemExit as error:
            last_exit[:] = [error]
            raise

    def at_exit() -> None:
        if last_exit and _is_failure(last_exit[0]) and _has_left_all_frames(last_exit[0]):
            job.abort(_describe(last_exit[0].__context__ or last_exit[0]))
        try:
            finish(job)
        except (Error, KeyboardInterrupt) as error:
            sys.stdout.flush()
            print(f"rowferry: {str(error) or 'interrupted'}", file=sys.stderr, flush=True)
            # Nothing else can change the exit status this late.
            os._exit(1)

    sys.excepthook, sys.exit = abort, exit
    # Unlike atexit, this also runs in a process that multiprocessing has started.
    multiprocessing.util.Finalize(None, at_exit, exitpriority=0)
    return job


def finish(job: _native.Job) -> None:
    """Waits for the other ranks, unless an exception is on its way out, as in a `finally`."""
    error = sys.exception()
    if error is not None and _is_failure(error):
        job.abort(_describe(error.__context__ or error if isinstance(error, SystemExit) else error))
    job.finish()


def _is_failure(error: BaseException) -> bool:
    return not isinstance(error, SystemExit) or error.code not in (None, 0)


def _has_left_all_frames(error: SystemExit) -> bool:
    """Whether nothing caught it: its traceback then starts at the outermost frame."""
    at = error.__traceback__
    return at is not None and at.tb_frame.f_back is None and at.tb_frame.f_lasti == at.tb_lasti


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def meet_in_store(joining: _native.Joining, store: Store, rank: int, size: int) -> None:
    """Lets rank 0 tell the others where it listens."""
    store.set(f"rowferry/network/{rank}", _network())
    # A store can outlive a job, so each meeting in it has a number.
    key = f"rowferry/invitation/{store.add(f'rowferry/meetings/{rank}', 1)}"
    if rank == 0:
        networks = {store.get(f"rowferry/network/{other}") for other in range(size)}
        store.set(key, joining.host(size, len(networks) == 1))
    else:
        joining.accept(rank, size, store.get(key).decode())


def _network() -> str:
    """Equal for processes that reach each other on loopback."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read() + os.readlink("/proc/self/ns/net")
