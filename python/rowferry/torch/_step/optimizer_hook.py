"""Makes an optimizer's `step` update its tables' rows. Each optimizer has its own rounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from ... import _native
from ..._errors import NonFiniteError
from .._gradients.reducer import Reducer
from .._gradients.table_gradient import Norms
from .._tables.proxies import TableParameter
from .._tables.table import Table
from .rules import Rule, is_paused, rule_of

# An update in a form that can be announced to inactive ranks, with its table's number first.
Numbered = tuple[int, float, float | None, Rule]


@dataclass
class Update:
    factor: float
    # The magnitude that the gradient is clamped to, before that factor.
    limit: float | None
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
        # What the merged gradients that wait on the servers were made of, and their norms.
        self._held: dict[Table, Update] = {}
        self._held_norms: dict[Table, Norms] = {}
        self._held_after = -1
        self.steps = 0
        self.trained: set[Table] = set()
        self._hidden: list[Table] = []
        self._hooks = (
            optimizer.register_step_pre_hook(self._before_step).id,
            optimizer.register_step_post_hook(self._after_step).id,
        )

    def add_table(self, table: Table, rule: Rule) -> None:
        self.tables[table] = rule
        table.gradient_norms = self.norms

    def _updates(self) -> dict[Table, Update]:
        """The tables that have a gradient, which are the same on all ranks."""
        updates = {}
        for group in self._optimizer.param_groups:
            rules: dict[str, Rule] = {}
            for table in (p.table for p in group["params"] if isinstance(p, TableParameter)):
                if table not in self.tables:
                    continue
                declared, _ = self.tables[table]
                if declared not in rules:
                    rules[declared] = rule_of(self._optimizer, group, table.name, declared)
                if (factor := table.gradient.mean_factor()) is not None:
                    table.gradient.check_is_current()
                    factor = -factor if group.get("maximize") else factor
                    limit = table.gradient.limit
                    updates[table] = Update(
                        factor, limit, rules[declared], is_paused(self._optimizer, group)
                    )
        return updates

    def _numbered(self, updates: dict[Table, Update]) -> list[Numbered]:
        return [
            (number, it.factor, None if it.limit is None else it.limit * abs(it.factor), it.rule)
            for number, it in enumerate(map(updates.get, self.tables))
            if it
        ]

    def send(self, updates: Sequence[Numbered], hold: bool) -> list[Norms]:
        """Sends this rank's part of some tables' gradients, each times a factor.

        With `hold`, the servers only merge them, and this returns their norms.
        """
        self._reducer.ranks.announce("rows", self._number, updates, hold)
        native = self._collectives.native
        tables = list(self.tables)
        gradients = []
        for number, factor, limit, (rule, settings) in updates:
            table = tables[number]
            if self.tables[table] != (rule, settings):
                table.native.set_optimizer(_native.Optimizer(rule, settings))
                self.tables[table] = rule, settings
            gradients.append((table.native, factor, limit))
        if hold:
            return native.hold(str(self._number), gradients)
        native.send(str(self._number), gradients)
        return []

    def commit(self, scale: float) -> None:
        self._reducer.ranks.announce("commit", self._number, scale)
        self._collectives.native.commit(str(self._number), scale)

    def norms(self, table: Table) -> Norms:
        """Those of a table's gradient. The servers merge and hold all tables' for this, at once."""
        self._reducer.reduce_pending()
        factor = table.gradient.mean_factor() or 0.0
        if factor == 0 or not math.isfinite(factor):
            return abs(factor), abs(factor), abs(factor)
        held = self._held.get(table) if self._held_after == self._reducer.reduction_count else None
        if not held or not held.factor or held.limit != table.gradient.limit:
            updates = {t: it for t, it in self._updates().items() if math.isfinite(it.factor)}
            self._held = {}
            norms = self.send(self._numbered(updates), hold=True)
            self._held_norms = dict(zip(filter(updates.get, self.tables), norms, strict=True))
            self._held = updates
            self._held_after = self._reducer.reduction_count
        scale = abs(factor / self._held[table].factor)
        magnitudes, squares, largest = self._held_norms[table]
        return scale * magnitudes, scale**2 * squares, scale * largest

    def discard_held(self) -> None:
        self._held = {}

    def _scale_of_held(self, updates: dict[Table, Update]) -> float | None:
        """The one factor by which `updates` differ from what the servers hold, if there is one."""
        held = self._held
        self._held = {}
        if held.keys() != updates.keys() or self._held_after != self._reducer.reduction_count:
            return None
        for table, old in held.items():
            if old.factor == 0 or (old.rule, old.limit) != (
                updates[table].rule,
                updates[table].limit,
            ):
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
        # A GradScaler leaves the unscaling, and the skipping, to an optimizer that is fused.
        self._hidden = list(updates)
        if getattr(self._optimizer, "found_inf", None):
            updates = {}
        grad_scale = getattr(self._optimizer, "grad_scale", None)
        for table, update in updates.items():
            if grad_scale is not None:
                update.factor /= float(grad_scale)
            if not math.isfinite(update.factor):
                raise NonFiniteError(
                    f"the gradient of {table.name} is not finite on some rank, so this optimizer "
                    "changed nothing; lower the learning rate, check the input, or use a GradScaler"
                )
            if update.is_paused:
                update.factor = 0.0
        # Two digits tell a rank that has scaled or zeroed alone, and not how CPUs round.
        self._reducer.checksum.record([f"{update.factor:.2g}" for update in updates.values()])
        for table in updates:
            table.before_change()
        if updates and (scale := self._scale_of_held(updates)) is not None:
            self.commit(scale)
        elif updates:
            self.send(self._numbered(updates), hold=False)
        # torch's own step passes over a parameter with no gradient.
        self.trained.update(updates)
        for table in self._hidden:
            table.gradient.note_change()
            table.gradient.set_visible(False)

    def _after_step(self, *_: Any) -> None:
        for table in self._hidden:
            table.gradient.set_visible(True)
        self._hidden = []
        self.steps += 1
