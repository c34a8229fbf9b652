"""Lets ranks take different numbers of steps.

Inside `job.join()`, each call that needs all ranks is announced first, so that ranks which are done
can make it too.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch.optim import Optimizer

from .._errors import InvalidError
from ._history import History

if TYPE_CHECKING:
    from ._team import Team


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Join:
    def __init__(self, team: "Team") -> None:
        self._team = team
        self.is_open = False
        # The first rank that is still at work.
        self.leader = 0
        self._is_uneven = False

    def open(self, stateful: Sequence[Stateful]) -> None:
        if self.is_open:
            raise InvalidError("job.join() is already running; do not nest it")
        for owner in stateful:
            if isinstance(owner, Optimizer):
                self._team.steps.adopt(owner)
        self.is_open = True

    def announce(self, *call: Any) -> None:
        if self.is_open:
            self._exchange(call)

    def _exchange(self, call: Sequence[Any]) -> list[Any]:
        """The call that the ranks still at work are about to make, or none once all are done."""
        texts = self._team.collectives.allgather_bytes(json.dumps(call).encode(), "job.join()")
        calls: list[list[Any]] = [json.loads(text) for text in texts]
        at_work = [rank for rank, other in enumerate(calls) if other]
        if not at_work:
            return []
        self.leader, self._is_uneven = at_work[0], self._is_uneven or len(at_work) < len(calls)
        kind = calls[self.leader][0]
        for rank in at_work:
            if calls[rank][0] != kind:
                raise InvalidError(
                    f"rank {self.leader} is at `{kind}`, where rank {rank} is at "
                    f"`{calls[rank][0]}`; ranks that are still at work must make the same calls"
                )
        return calls[self.leader]

    def close(self, stateful: Sequence[Stateful]) -> None:
        """Takes part in the others' steps, and then catches up with them."""
        reducer = self._team.reducer
        self._stand_in()
        # Gradients from `no_sync` may wait on some ranks only, and nobody else would average them.
        if not reducer.has_local_values():
            reducer.local_weight = 0.0
        self.is_open = True
        try:
            reducer.catch_up()
        finally:
            self.is_open, reducer.local_weight = False, None
        self._stand_in()
        root, is_uneven, self.leader, self._is_uneven = self.leader, self._is_uneven, 0, False
        if is_uneven:
            self._take_everything_of(root, stateful)

    def _stand_in(self) -> None:
        team = self._team
        while call := self._exchange(()):
            match call:
                case ["gradients", name]:
                    team.reducer.stand_in(name)
                case ["sum" | "max" as op, name, shape, dtype]:
                    nothing = torch.zeros(shape, dtype=getattr(torch, dtype), device="cpu")
                    team.reduce(nothing if op == "sum" else nothing - math.inf, op, name)
                case ["rows", stream, updates, hold]:
                    list(team.streams.values())[stream].send(updates, hold)
                case ["commit", stream, scale]:
                    list(team.streams.values())[stream].commit(scale)
                case ["should_stop"]:
                    team.should_stop()
                case ["step"]:
                    # The others had nothing local, so they have thrown these batches away.
                    team.reducer.drop_local_gradients()
                    team.buffers.share()

    def _take_everything_of(self, root: int, stateful: Sequence[Stateful]) -> None:
        team = self._team
        for model in team.models:
            team.take_tensors_of(root, model)
        self._take_gradients_of(root)
        for stream in team.streams.values():
            stream.forget_held()
        others = [owner for owner in stateful if owner not in list(team.streams)]
        for owner in [*team.streams, *others]:
            team.take_state_of(root, owner)
        self._take_late_optimizers_of(root, others)
        team.history = History(*team.collectives.state_of(root, astuple(team.history), "steps"))

    def _take_gradients_of(self, root: int) -> None:
        """A window of accumulation may still be open, or the root may have zeroed it."""
        reducer, collectives = self._team.reducer, self._team.collectives
        own = [p.grad is not None for p in reducer.parameters]
        factors = [table.mean_factor() for table in reducer.tables]
        present, factors = collectives.state_of(root, (own, factors), "gradients")
        for parameter, is_present in zip(reducer.parameters, present, strict=True):
            if not is_present:
                parameter.grad = None
                continue
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            collectives.broadcast(parameter.grad, root, "gradients")
        reducer.drop_local_gradients()
        for table, factor in zip(reducer.tables, factors, strict=True):
            table.set_mean_factor(factor)

    def _take_late_optimizers_of(self, root: int, given: Sequence[Stateful]) -> None:
        """Those that `distribute` never saw are known only from the steps that they took."""
        team, late = self._team, self._team.steps.late
        own = {key: one for one, key in late.items() if one not in given}
        wanted = {key: (type(one).__name__, bool(one.state)) for key, one in own.items()}
        for key, (kind, has_state) in team.collectives.state_of(root, wanted, "optimizers").items():
            optimizer: Optimizer | None = own.get(key)
            if optimizer is None and has_state:
                raise InvalidError(
                    f"rank {team.collectives.rank} took no step with the {kind} that rank {root} "
                    "used, and so cannot take its state; pass that optimizer to job.join()"
                )
            state = team.collectives.state_of(root, optimizer and optimizer.state_dict(), kind)
            if optimizer is not None and team.collectives.rank != root:
                optimizer.load_state_dict(state)
