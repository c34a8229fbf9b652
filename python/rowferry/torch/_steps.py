"""Sees every optimizer's step, so that one on a distributed model is right or refused.

The optimizers of other models are left alone.
"""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, optim
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._errors import InvalidError
from . import _drift
from ._stand_ins import TableParameter

if TYPE_CHECKING:
    from ._team import Team

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# torch runs the hooks and the step of every optimizer from this function.
_STEP = Optimizer.profile_hook_step(lambda: None).__code__


def _is_inner_step() -> bool:
    """Within another's step, as in ZeroRedundancyOptimizer, each rank may have its own part."""
    frame: FrameType | None = sys._getframe()
    steps = 0
    while frame is not None:
        steps += frame.f_code is _STEP
        frame = frame.f_back
    return steps > 1


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Steps:
    def __init__(self, team: "Team") -> None:
        self._team = team
        # The optimizers that `distribute` never saw, each with a name that all ranks give it.
        self.late: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def _is_ours(self, optimizer: Optimizer) -> bool:
        team = self._team
        if optimizer in team.streams:
            return True
        return team.collectives.size > 1 and not team.dense.isdisjoint(_parameters(optimizer))

    def adopt(self, optimizer: Optimizer) -> None:
        team = self._team
        if optimizer in team.streams or optimizer in self.late or not self._is_ours(optimizer):
            return
        own = set(_parameters(optimizer))
        first = next(n for n, parameter in enumerate(team.reducer.parameters) if parameter in own)
        self.late[optimizer] = f"{type(optimizer).__name__} {first} {team.history.steps}"
        if state := _describe_state(optimizer):
            team.history.record(state)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._check(optimizer, has_closure=closure is not None)
        if not self._is_ours(optimizer):
            return args, kwargs
        stream = self._team.streams.get(optimizer)
        self.adopt(optimizer)
        if closure is None:
            self._settle_gradients(optimizer)
        else:
            closure = self._settling(optimizer, closure)
            if stream and stream.tables:
                # The gradients must exist before the rows' step, which comes before torch's own.
                with torch.enable_grad():
                    closure = _returning(closure())
            if len(args) > 1:
                args = (args[0], closure, *args[2:])
            else:
                kwargs = {**kwargs, "closure": closure}
        if stream:
            stream.order_hooks()
        return args, kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours(optimizer) and not _is_inner_step():
            self._team.history.steps += 1
            self._team.buffers.share()
            _drift.check_now_and_then(self._team)

    def _settling(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        def settled() -> Any:
            loss = closure()
            self._check(optimizer, has_closure=False)
            self._settle_gradients(optimizer)
            # Its line search and its end depend on the loss, and must be the same on all ranks.
            return self._mean(loss) if isinstance(optimizer, optim.LBFGS) else loss

        return settled

    @torch.no_grad()
    def _mean(self, loss: Any) -> Tensor:
        weight, loss = self._team.reducer.weight, torch.as_tensor(loss)
        own = [weight * float(loss) if weight else 0.0, weight]
        total, weights = self._team.sum(torch.tensor(own, dtype=torch.float64), "the loss").tolist()
        return torch.full_like(loss, total / weights if weights else 0.0)

    def _settle_gradients(self, optimizer: Optimizer) -> None:
        team = self._team
        if team.collectives.size > 1 and torch._C._current_graph_task_id() != -1:
            raise InvalidError(
                "an optimizer cannot step during backward, where the gradients are not yet "
                "averaged; step after backward has returned"
            )
        team.reducer.catch_up()
        if team.collectives.size > 1 and not _is_inner_step():
            dense = (p for p in _parameters(optimizer) if not isinstance(p, TableParameter))
            rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
            team.history.record(rates, bytes(p.grad is None for p in dense))

    def _check(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Refuses a step that would miss rows, or train a parameter on each rank alone."""
        team, stream = self._team, self._team.streams.get(optimizer)
        strays = set()
        for parameter in _parameters(optimizer):
            if isinstance(parameter, TableParameter):
                table = parameter.table
                if (not stream or table not in stream.tables) and parameter.requires_grad:
                    raise InvalidError(
                        f"{table.name} was not in this optimizer when rf.distribute was called, so "
                        "it cannot train it; make the optimizer first, and pass it to rf.distribute"
                    )
            elif parameter not in team.dense and (parameter.grad is not None or has_closure):
                strays.add(parameter)
        if strays and team.collectives.size > 1:
            models = [*team.models, *filter(_has_no_ddp, team.wrappers)]
            for name, parameter in (pair for m in models for pair in m.named_parameters()):
                if parameter in strays and parameter.requires_grad:
                    raise InvalidError(
                        f"{name} came into its model after rf.distribute, so each rank would train "
                        "it alone; pass the new layer to rf.distribute before its first forward"
                    )
        shapes = [list(parameter.shape) for parameter in strays if parameter.grad is not None]
        if shapes and self._is_ours(optimizer):
            raise InvalidError(
                f"this optimizer has a parameter of shape {min(shapes)} that is in no distributed "
                "model, so each rank would train it alone; pass its module to rf.distribute too"
            )


def _has_no_ddp(model: torch.nn.Module) -> bool:
    return not any(isinstance(module, DistributedDataParallel) for module in model.modules())


def _returning(loss: Any) -> Callable[[], Any]:
    return lambda: loss


def _describe_state(optimizer: Optimizer) -> list[str]:
    """Tells a state that was loaded on some ranks only, and ignores how CPUs round."""
    states = (optimizer.state.get(parameter, {}) for parameter in _parameters(optimizer))
    tensors = (value for state in states for value in state.values() if isinstance(value, Tensor))
    return [f"{float(tensor.sum(dtype=torch.float64)):.3g}" for tensor in tensors]
