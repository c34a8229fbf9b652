"""Joining a job, and leaving it when the process ends."""

import dis
import multiprocessing.util
import os
import signal
import sys
import threading
from types import FrameType, TracebackType
from typing import Any, NoReturn

from ... import _native
from ..._errors import Error


def join(joining: _native.Joining) -> _native.Job:
    """Joins, and sees to it that a failure ends the job and a normal exit finishes it."""
    job = joining.join()
    earlier_hook = sys.excepthook
    earlier_exit = sys.exit
    last_exit: list[tuple[SystemExit, FrameType]] = []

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
            last_exit[:] = [(error, _outermost_frame())]
            raise

    def at_exit() -> None:
        for request, outermost in last_exit:
            if _is_failure(request) and _ended_by_exception(outermost):
                job.abort(_describe(request.__context__ or request))
        try:
            finish(job)
        except (Error, KeyboardInterrupt) as error:
            sys.stdout.flush()
            print(f"rowferry: {str(error) or 'interrupted'}", file=sys.stderr, flush=True)
            # Nothing else can change the exit status this late.
            os._exit(1)

    sys.excepthook = abort
    sys.exit = exit
    # Unlike atexit, this also runs in a process that multiprocessing has started.
    multiprocessing.util.Finalize(None, at_exit, exitpriority=0)
    return job


def finish(job: _native.Job) -> None:
    """Waits for the other ranks, unless an exception is on its way out, as in a `finally`."""
    error = sys.exception()
    if error is not None and _is_failure(error):
        cause = error.__context__ if isinstance(error, SystemExit) else None
        job.abort(_describe(cause or error))
    job.finish()


def ignore_ctrl_c() -> None:
    """Keeps SIGINT from raising, since the job notes it. A script's own handler stays."""
    _replace_handler(signal.default_int_handler, _ignore_signal)


def restore_ctrl_c() -> None:
    _replace_handler(_ignore_signal, signal.default_int_handler)


def _ignore_signal(*_: Any) -> None:
    """Unlike the default action, this also keeps a DataLoader's forked workers alive."""


def _replace_handler(old: Any, new: Any) -> None:
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGINT) is old:
        signal.signal(signal.SIGINT, new)


def _is_failure(error: BaseException) -> bool:
    return not isinstance(error, SystemExit) or error.code not in (None, 0)


def _outermost_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def _ended_by_exception(outermost: FrameType) -> bool:
    """Had anything caught the exception, the frame would have returned or be running still."""
    last_instruction = dis.opname[outermost.f_code.co_code[outermost.f_lasti]]
    return outermost is not _outermost_frame() and not last_instruction.startswith("RETURN")


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
