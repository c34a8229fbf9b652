"""Joining a job, and leaving it when the process ends."""

import multiprocessing.util
import os
import sys
from types import TracebackType

from torch._C._distributed_c10d import Store

from .. import _native
from .._errors import Error


def join(joining: _native.Joining) -> _native.Job:
    """Joins, and sees to it that an exception ends the job and a normal exit finishes it."""
    job, process, earlier_hook = joining.join(), os.getpid(), sys.excepthook

    def abort(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        earlier_hook(kind, error, at)
        sys.stderr.flush()
        # At an interactive prompt, the process lives on.
        if not hasattr(sys, "ps1") and not sys.flags.inspect and os.getpid() == process:
            job.abort(f"{kind.__name__}: {error}".removesuffix(": "))

    def finish() -> None:
        try:
            job.finish()
        except (Error, KeyboardInterrupt) as error:
            sys.stdout.flush()
            print(f"rowferry: {error or 'interrupted'}", file=sys.stderr, flush=True)
            # Nothing else can change the exit status this late.
            os._exit(1)

    sys.excepthook = abort
    # Unlike atexit, this also runs in a process that multiprocessing has forked.
    multiprocessing.util.Finalize(None, finish, exitpriority=0)
    return job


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
