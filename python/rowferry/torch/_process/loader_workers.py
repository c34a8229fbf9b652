"""Keeps a DataLoader's workers alive through a signal that is meant for their rank.

Terminals, torchrun and schedulers signal whole process groups. A worker that died of it would fail
its rank before that could save. Workers still end when their rank ends them, or has gone.
"""

import multiprocessing
import os
import signal
import threading
from typing import Any

from torch.utils.data._utils import worker

_original_loop = worker._worker_loop
_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def protect_from_signals() -> None:
    worker._worker_loop = _protected_loop


def _protected_loop(*args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=_exit_on_signal_from_parent, daemon=True).start()
    _original_loop(*args, **kwargs)


def _exit_on_signal_from_parent() -> None:
    parent = multiprocessing.parent_process()
    while signal.sigwaitinfo(_SIGNALS).si_pid != (parent and parent.pid):
        pass
    os._exit(0)
