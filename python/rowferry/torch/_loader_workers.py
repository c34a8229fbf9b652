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

_plain_loop = worker._worker_loop
_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def shield() -> None:
    worker._worker_loop = _shielded_loop


def _shielded_loop(*args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=_obey_only_the_parent, daemon=True).start()
    _plain_loop(*args, **kwargs)


def _obey_only_the_parent() -> None:
    parent = multiprocessing.parent_process()
    while signal.sigwaitinfo(_SIGNALS).si_pid != (parent and parent.pid):
        pass
    os._exit(0)
