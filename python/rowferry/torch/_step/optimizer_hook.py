"""Makes an optimizer's `step` update its tables' rows. Each optimizer has its own rounds."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from ... import _native
from ..._errors import InvalidError, NonFiniteError
from .._gradients.reducer import Reducer
from .._tables.proxies import TableParameter
from .._tables.table import Table
from .._tables.upload import RowState, read_row_state
from .rules import Rule, is_paused, rule_of

# The key, in a `state_dict`, of the step whose state the rows had when it was made.
_ROWS_AT = "rowferry_rows_at_step"


@dataclass
class Update:
    factor: float
    rule: Rule
    is_paused: bool


class OptimizerHook:
    def __init__(self, optimizer: Optimizer, number: int, reducer: Reducer) -> None:
        self._optimizer = optimizer
        self._number = number
        self._reducer = reducer
        self._collectives = reducer.collectives
        # Each table with the hyperparameters that the bindings have for it.
        self.tables: dict[Table, Rule] = {}
        # Whether merged gradients wait on the servers, and what they were made of.
        self._held_round: _native.HeldRound | None = None
        self._held: dict[Table, Update] = {}
        self._held_after = -1
        self.steps = 0
        self._trained: set[Table] = set()
        self._hidden: list[Table] = []
        self._loaded: dict[Table, RowState] = {}
        self._hooks = (
            optimizer.register_step_pre_hook(self._before_step).id,
            optimizer.register_step_post_hook(self._after_step).id,
        )
        optimizer.register_state_dict_post_hook(lambda _, state: self.mark_as_current(state))
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def _updates(self) -> dict[Table, Update]:
        """The tables that have a gradient, which are the same on all ranks."""
        updates = {}
        for group in self._optimizer.param_groups:
            rule = None
            for table in (p.table for p in group["params"] if isinstance(p, TableParameter)):
                if table not in self.tables:
                    continue
                rule = rule or rule_of(self._optimizer, group, table.name)
                if (factor := table.gradient.mean_factor()) is not None:
                    factor = -factor if group.get("maximize") else factor
                    updates[table] = Update(factor, rule, is_paused(self._optimizer, group))
        return updates

    def _numbered(self, updates: dict[Table, Update]) -> list[tuple[int, float, Rule]]:
        """In a form that can be announced to inactive ranks."""
        found = enumerate(map(updates.get, self.tables))
        return [(number, update.factor, update.rule) for number, update in found if update]

    def send(self, updates: Sequence[tuple[int, float, Rule]], hold: bool) -> float:
        """Sends this rank's part of some tables' gradients, each times a factor.

        With `hold`, the servers only merge them, and this returns their sum of squares.
        """
        self._reducer.ranks.announce("rows", self._number, updates, hold)
        native = self._collectives.native
        tables = list(self.tables)
        gradients = []
        for number, factor, (rule, settings) in updates:
            table = tables[number]
            if self.tables[table] != (rule, settings):
                table.native.set_optimizer(_native.Optimizer(rule, settings))
                self.tables[table] = rule, settings
            gradients.append((table.native, factor))
        if self._held_round is not None:
            self._end_held_round(None)
        if not hold:
            native.send(str(self._number), gradients)
            return 0.0
        self._held_round = native.hold(str(self._number), gradients)
        return self._held_round.squared_norm

    def commit(self, scale: float) -> None:
        self._reducer.ranks.announce("commit", self._number, scale)
        self._end_held_round(scale)

    def _end_held_round(self, scale: float | None) -> None:
        held = self._held_round
        assert held is not None
        self._held_round = None
        self._collectives.native.commit(held, scale)

    def hold(self, tables: Collection[Table]) -> float:
        """Has the servers merge and hold these tables' gradients. Returns their sum of squares."""
        updates = {table: update for table, update in self._updates().items() if table in tables}
        if not all(math.isfinite(update.factor) for update in updates.values()):
            return math.inf
        if not updates:
            return 0.0
        self._held = updates
        self._held_after = self._reducer.reduction_count
        return self.send(self._numbered(updates), hold=True)

    def discard_held(self) -> None:
        self._held = {}

    def _scale_of_held(self, updates: dict[Table, Update]) -> float | None:
        """The one factor by which `updates` differ from what the servers hold, if there is one."""
        held = self._held
        self._held = {}
        if held.keys() != updates.keys() or self._held_after != self._reducer.reduction_count:
            return None
        if any(old.factor == 0 or old.rule != updates[table].rule for table, old in held.items()):
            return None
        scales = {updates[table].factor / old.factor for table, old in held.items()}
        # A zeroed gradient has no rows, and the held one has.
        return scales.pop() if len(scales) == 1 and 0 not in scales else None

    def _move_state_to_devices(self) -> None:
        """Adagrad makes its state at once, and a model with big tables moves to its GPU later."""
        for parameter, state in self._optimizer.state.items():
            for key, value in state.items():
                if key != "step" and isinstance(value, torch.Tensor):
                    state[key] = value.to(parameter.device)

    def order_hooks(self) -> None:
        """Puts the script's own hooks around the rows' step, as they are around the dense one."""
        before, after = self._hooks
        self._optimizer._optimizer_step_pre_hooks.move_to_end(before)  # type: ignore[attr-defined]
        self._optimizer._optimizer_step_post_hooks.move_to_end(after, last=False)  # type: ignore[attr-defined]

    def _before_step(self, *_: Any) -> None:
        if self.steps == 0:
            self._move_state_to_devices()
        updates = self._updates()
        for table, update in updates.items():
            if not math.isfinite(update.factor):
                raise NonFiniteError(
                    f"the gradient of {table.name} is not finite on some rank, so this optimizer "
                    "changed nothing; lower the learning rate, check the input, or use a GradScaler"
                )
            if update.is_paused:
                update.factor = 0.0
        # Two digits tell a rank that has scaled or zeroed alone, and not how CPUs round.
        self._reducer.checksum.record([f"{update.factor:.2g}" for update in updates.values()])
        if updates and (scale := self._scale_of_held(updates)) is not None:
            self.commit(scale)
        elif updates:
            self.send(self._numbered(updates), hold=False)
        # torch's own step passes over a parameter with no gradient.
        self._hidden = list(updates)
        self._trained.update(updates)
        for table in self._hidden:
            table.gradient.set_visible(False)

    def _after_step(self, *_: Any) -> None:
        for table in self._hidden:
            table.gradient.set_visible(True)
        self._hidden = []
        self.steps += 1

    def mark_as_current(self, state: dict[str, Any]) -> dict[str, Any]:
        """Marks a `state_dict` as one that goes with the state that the rows have now."""
        return {**state, _ROWS_AT: self.steps} if self.tables else state

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Takes the tables' state out of a `state_dict` of plain PyTorch."""
        self._loaded = {}
        state = dict(saved["state"])
        is_of_other_rows = saved.get(_ROWS_AT) != self.steps
        # torch refuses groups that do not match, before it changes anything.
        for group, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=False):
            for parameter, key in zip(group["params"], theirs["params"], strict=False):
                if isinstance(parameter, TableParameter) and parameter.table in self.tables:
                    table = parameter.table
                    own = state.pop(key, {})
                    rule, _ = self.tables[table]
                    if found := read_row_state(own, rule, table.name, table.height, table.width):
                        self._loaded[table] = found
                    elif is_of_other_rows and rule != "sgd" and table in self._trained:
                        raise InvalidError(
                            f"this state has nothing for the rows of {table.name}, which would "
                            "keep that of the steps so far; go back with rf.save and rf.load"
                        )
        return {**saved, "state": state}

    def _after_load(self, _: Optimizer) -> None:
        loaded = self._loaded
        self._loaded = {}
        for table, state in loaded.items():
            # Ranks that have not loaded it would go on with other dense state.
            self._collectives.native.barrier(f"loading the optimizer state of {table.name}")
            if self._collectives.rank == 0:
                state.upload(table.native)
            self._collectives.native.barrier(f"loading the optimizer state of {table.name}")
