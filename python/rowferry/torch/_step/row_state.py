"""Makes the state that an optimizer has on the servers part of its `state_dict`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import _native
from ..._errors import InvalidError
from .._tables import download
from .._tables.lazy import Computed
from .._tables.proxies import TableParameter
from .._tables.table import Table
from .._tables.upload import STATE_KEYS, RowState, read_row_state, state_width
from .optimizer_hook import OptimizerHook

# The key, in a `state_dict`, of the step whose state the rows had when it was made.
_ROWS_AT = "rowferry_rows_at_step"

Reader = Callable[[], Tensor]


def entry_of(
    table: _native.Table,
    rule: str,
    shape: tuple[int, int],
    make: Callable[[tuple[int, ...], Reader], Tensor] = lambda _, read: read(),
) -> dict[str, Any]:
    """A table's entry in `optimizer.state`, as plain PyTorch has it. `make` may put off a read."""
    if not STATE_KEYS[rule]:
        return {}
    steps = download.read_steps(table)
    if not steps and rule != "adagrad":
        return {}
    entry: dict[str, Any] = {}
    if rule in ("adam", "adagrad"):
        entry["step"] = make(
            (), lambda: torch.tensor(download.read_steps(table), dtype=torch.float32, device="cpu")
        )
    elif rule in ("sparse_adam", "rowwise_adagrad"):
        entry["step"] = steps
    height, width = shape[0], state_width(rule, shape[1])
    for number, key in enumerate(STATE_KEYS[rule]):
        columns = range(number * width, (number + 1) * width)
        entry[key] = make(
            (height, width), functools.partial(download.read_state, table, height, columns)
        )
    return entry


class RowStateHooks:
    def __init__(self, optimizer: Optimizer, hook: OptimizerHook) -> None:
        self._optimizer = optimizer
        self._hook = hook
        self._includes_rows = True
        self._loaded: dict[Table, RowState | None] = {}
        optimizer.register_state_dict_post_hook(self._after_state_dict)
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load)
        optimizer.__getstate__ = self._state_for_copy  # type: ignore[method-assign]

    def dense_state_dict(self) -> dict[str, Any]:
        self._includes_rows = False
        try:
            return self._optimizer.state_dict()
        finally:
            self._includes_rows = True

    def mark_as_current(self, state: dict[str, Any]) -> dict[str, Any]:
        """Marks a `state_dict` as one that goes with the state that the rows have now."""
        return {**state, _ROWS_AT: self._hook.steps} if self._hook.tables else state

    def _table_of(self, parameter: Tensor) -> Table | None:
        is_own = isinstance(parameter, TableParameter) and parameter.table in self._hook.tables
        return (
            parameter.table
            if is_own and isinstance(parameter, TableParameter) and not parameter.table.end
            else None
        )

    def _fits(self, table: Table) -> bool:
        return table.fits((table.height or 0) * len(STATE_KEYS[self._hook.tables[table][0]]))

    def _entry(self, parameter: Tensor) -> dict[str, Any]:
        table = self._table_of(parameter)
        if table is None or not self._fits(table) or not self._includes_rows:
            return {}
        cpu = torch.device("cpu")
        lazily = functools.partial(Computed.of, table, is_snapshot=False, device=cpu)
        return entry_of(
            table.native, self._hook.tables[table][0], (table.height or 0, table.width), lazily
        )

    def _after_state_dict(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        for group, listed in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for parameter, key in zip(group["params"], listed["params"], strict=True):
                if entry := self._entry(parameter):
                    saved["state"][key] = entry
        return self.mark_as_current(saved)

    def _state_for_copy(self) -> dict[str, Any]:
        own = type(self._optimizer).__getstate__(self._optimizer)
        state = own["state"].copy()
        for group in own["param_groups"]:
            state.update({p: entry for p in group["params"] if (entry := self._entry(p))})
        return {**own, "state": state}

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Takes the tables' state out of a `state_dict`."""
        self._loaded = {}
        state = dict(saved["state"])
        is_of_other_rows = saved.get(_ROWS_AT) != self._hook.steps
        # torch refuses groups that do not match, before it changes anything.
        for group, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=False):
            for parameter, key in zip(group["params"], theirs["params"], strict=False):
                if (table := self._table_of(parameter)) is None:
                    continue
                rule, _ = self._hook.tables[table]
                if found := read_row_state(
                    state.pop(key, {}), rule, table.name, table.height, table.width
                ):
                    self._loaded[table] = found
                elif is_of_other_rows and STATE_KEYS[rule] and table in self._hook.trained:
                    # Only a state from before any step has good reason to lack them.
                    if saved.get(_ROWS_AT) or not self._fits(table):
                        raise InvalidError(
                            f"this state has nothing for the rows of {table.name}, which would "
                            "keep that of the steps so far; go back with rf.save and rf.load"
                        )
                    self._loaded[table] = None
        return {**saved, "state": state}

    def _after_load(self, _: Optimizer) -> None:
        loaded = self._loaded
        self._loaded = {}
        for table, state in loaded.items():
            table.set_state(state)
