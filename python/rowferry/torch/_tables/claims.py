"""Removes a table from the job's own shards once nothing can read it any more.

The job holds on to a table's weight for as long as it runs, so that ranks agree whenever each
collects its garbage. What keeps the rows is a *claim*, which only modules and lazy tensors hold.
"""

import os
import weakref

from torch import nn

from .table import Table


class Claim:
    pass


_of_tables: weakref.WeakValueDictionary[Table, Claim] = weakref.WeakValueDictionary()
_of_modules: weakref.WeakKeyDictionary[nn.Module, set[Claim]] = weakref.WeakKeyDictionary()


def claim(table: Table) -> Claim:
    found = _of_tables.get(table)
    if found is None:
        found = _of_tables[table] = Claim()
        weakref.finalize(found, _release, table, os.getpid()).atexit = False
    return found


def keep_with(module: nn.Module, table: Table) -> None:
    _of_modules.setdefault(module, set()).add(claim(table))


def end_all() -> None:
    for table in list(_of_tables):
        table.end = table.end or "is out of reach once the job has finished; save it before that"


def _release(table: Table, process: int) -> None:
    if not table.end and os.getpid() == process:
        table.end = "went with its model; build and distribute another"
        table.gradient.discard()
        table.native.release()
