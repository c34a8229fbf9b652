"""Sees every optimizer's step, so that one on a distributed model is right or refused.

The optimizers of other models are left alone.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, optim
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..._errors import InvalidError
from .._comm.step_checksum import learning_rates
from .._tables.proxies import TableParameter
from .job_state import JobState, parameters_of
from .weight_check import check_weights_if_due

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


class GlobalHook:
    def __init__(self, job: JobState) -> None:
        self._job = job

    def register(self) -> None:
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._check(optimizer, has_closure=closure is not None)
        if not self._job.is_distributed(optimizer):
            return args, kwargs
        hook = self._job.optimizer_hooks.get(optimizer)
        self._job.note_if_late(optimizer)
        if closure is None:
            self._average_gradients(optimizer)
        else:
            closure = self._wrap_closure(optimizer, closure)
            if hook and hook.tables:
                # The gradients must exist before the rows' step, which comes before torch's own.
                with torch.enable_grad():
                    closure = _returning(closure())
            if len(args) > 1:
                args = (args[0], closure, *args[2:])
            else:
                kwargs = {**kwargs, "closure": closure}
        if hook:
            hook.order_hooks()
        return args, kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._job.is_distributed(optimizer) and not _is_inner_step():
            self._job.checksum.steps += 1
            self._job.buffers.broadcast()
            check_weights_if_due(self._job)

    def _wrap_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        def wrapped() -> Any:
            loss = closure()
            self._check(optimizer, has_closure=False)
            self._average_gradients(optimizer)
            # Its line search and its end depend on the loss, and must be the same on all ranks.
            return self._mean_loss(loss) if isinstance(optimizer, optim.LBFGS) else loss

        return wrapped

    @torch.no_grad()
    def _mean_loss(self, loss: Any) -> Tensor:
        weight = self._job.reducer.weight
        loss = torch.as_tensor(loss)
        own = [weight * float(loss) if weight else 0.0, weight]
        sums = self._job.ranks.allreduce(torch.tensor(own, dtype=torch.float64), "sum", "the loss")
        total, weights = sums.tolist()
        return torch.full_like(loss, total / weights if weights else 0.0)

    def _average_gradients(self, optimizer: Optimizer) -> None:
        job = self._job
        if job.collectives.size > 1 and torch._C._current_graph_task_id() != -1:
            raise InvalidError(
                "an optimizer cannot step during backward, where the gradients are not yet "
                "averaged; step after backward has returned"
            )
        job.reducer.reduce_pending()
        if job.collectives.size > 1 and not _is_inner_step():
            dense = (p for p in parameters_of(optimizer) if not isinstance(p, TableParameter))
            job.checksum.record(learning_rates([optimizer]), bytes(p.grad is None for p in dense))

    def _check(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Refuses a step that would miss rows, or train a parameter on each rank alone."""
        job = self._job
        hook = job.optimizer_hooks.get(optimizer)
        unknown = set()
        for parameter in parameters_of(optimizer):
            if isinstance(parameter, TableParameter):
                table = parameter.table
                if (not hook or table not in hook.tables) and parameter.requires_grad:
                    raise InvalidError(
                        f"{table.name} was not in this optimizer when rf.distribute was last "
                        "called, so it cannot train it; make the optimizer first, and pass it to "
                        "rf.distribute"
                    )
            elif parameter not in job.dense_parameters and (
                parameter.grad is not None or has_closure
            ):
                unknown.add(parameter)
        if unknown and job.collectives.size > 1:
            models = [*job.models, *filter(_has_no_ddp, job.wrappers)]
            for name, parameter in (pair for m in models for pair in m.named_parameters()):
                if parameter in unknown and parameter.requires_grad:
                    raise InvalidError(
                        f"{name} came into its model after rf.distribute, so each rank would train "
                        "it alone; pass the new layer to rf.distribute before its first forward"
                    )
        shapes = [list(parameter.shape) for parameter in unknown if parameter.grad is not None]
        if shapes and self._job.is_distributed(optimizer):
            raise InvalidError(
                f"this optimizer has a parameter of shape {min(shapes)} that is in no distributed "
                "model, so each rank would train it alone; pass its module to rf.distribute too"
            )


def _has_no_ddp(model: torch.nn.Module) -> bool:
    return not any(isinstance(module, DistributedDataParallel) for module in model.modules())


def _returning(loss: Any) -> Callable[[], Any]:
    return lambda: loss
