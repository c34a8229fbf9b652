"""Makes an optimizer's `step` update its tables' rows. Each optimizer has its own rounds."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _native
from .._errors import NonFiniteError
from ._rules import Rule, rule_of
from ._stand_ins import TableParameter
from ._table import Table
from ._team import Team


@dataclass
class Update:
    factor: float
    rule: Rule


class Stream:
    def __init__(self, team: Team, optimizer: Optimizer) -> None:
        self._team, self._optimizer, self._name = team, optimizer, str(len(team.streams))
        # Each table with the hyperparameters that the bindings have for it.
        self.tables: dict[Table, Rule] = {}
        self._held: dict[Table, Update] = {}
        self._held_after = -1
        self.steps = 0
        self._hidden: list[Table] = []
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    def _updates(self) -> dict[Table, Update]:
        """The tables that have a gradient, which are the same on all ranks."""
        updates = {}
        for group in self._optimizer.param_groups:
            rule = None
            for table in (p.table for p in group["params"] if isinstance(p, TableParameter)):
                if table not in self.tables:
                    continue
                rule = rule or rule_of(self._optimizer, group, table.name)
                if (factor := table.factor()) is not None:
                    updates[table] = Update(-factor if group.get("maximize") else factor, rule)
        return updates

    def _send(self, updates: dict[Table, Update], hold: bool) -> float:
        for table, update in updates.items():
            if self.tables[table] != update.rule:
                table.native.set_optimizer(_native.Optimizer(*update.rule))
                self.tables[table] = update.rule
        gradients = [(table.native, update.factor) for table, update in updates.items()]
        return self._team.send(self._name, gradients, hold)

    def hold(self, tables: Collection[Table]) -> float:
        """Has the servers merge and hold these tables' gradients. Returns their sum of squares."""
        updates = {table: update for table, update in self._updates().items() if table in tables}
        if not all(math.isfinite(update.factor) for update in updates.values()):
            return math.inf
        if not updates:
            return 0.0
        self._held, self._held_after = updates, self._team.reducer.passes
        return self._send(updates, hold=True)

    def forget_held(self) -> None:
        self._held = {}

    def _scale_of_held(self, updates: dict[Table, Update]) -> float | None:
        """The one factor by which `updates` differ from what the servers hold, if there is one."""
        held, self._held = self._held, {}
        if held.keys() != updates.keys() or self._held_after != self._team.reducer.passes:
            return None
        if any(old.factor == 0 or old.rule != updates[table].rule for table, old in held.items()):
            return None
        scales = {updates[table].factor / old.factor for table, old in held.items()}
        return scales.pop() if len(scales) == 1 else None

    def _follow_moves(self) -> None:
        """Adagrad makes its state at once, and a model with big tables moves to its GPU later."""
        for parameter, state in self._optimizer.state.items():
            for key, value in state.items():
                if key != "step" and isinstance(value, torch.Tensor):
                    state[key] = value.to(parameter.device)

    def _before_step(
        self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None and self.tables:
            # The gradients must exist before the rows' step, which comes before torch's own.
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {"closure": lambda: loss}
        if self.steps == 0:
            self._follow_moves()
        self._team.reducer.catch_up()
        updates = self._updates()
        for table, update in updates.items():
            if not math.isfinite(update.factor):
                raise NonFiniteError(
                    f"the gradient of {table.name} is not finite on some rank, so this optimizer "
                    "changed nothing; lower the learning rate, check the input, or use a GradScaler"
                )
        if updates and (scale := self._scale_of_held(updates)) is not None:
            self._team.commit(self._name, scale)
        elif updates:
            self._send(updates, hold=False)
        # torch's own step passes over a parameter with no gradient.
        self._hidden = list(updates)
        for table in self._hidden:
            table.show_gradient(False)
        return args, kwargs

    def _after_step(self, *_: Any) -> None:
        for table in self._hidden:
            table.show_gradient(True)
        self._hidden = []
        self.steps += 1
