"""Optimizers for rows that torch lacks. The servers train tables; this code trains the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .._errors import InvalidError

State = dict[str, Any]
Group = dict[str, Any]


class RowOptimizer(Optimizer):
    def __init__(self, params: ParamsT, **defaults: float) -> None:
        for name, value in defaults.items():
            if not value >= 0:
                raise InvalidError(f"{name} is {value}, but must not be negative")
        super().__init__(params, defaults)

    def _new_state(self, weights: Tensor, group: Group) -> State:
        raise NotImplementedError

    def _update(self, weights: Tensor, rows: Any, grad: Tensor, state: State, group: Group) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for weights in group["params"]:
                if (grad := weights.grad) is None:
                    continue
                rows: Any = ...
                if grad.is_sparse:
                    grad = grad.coalesce()
                    rows = tuple(grad.indices())
                    grad = grad.values()
                state = self.state[weights]
                if not state:
                    state.update(self._new_state(weights, group))
                self._update(weights, rows, grad, state, group)
        return loss


class Adagrad(RowOptimizer):
    """torch's Adagrad, with an `l2` that costs only a batch's rows.

    In each step that has a gradient for a row, that gradient gains `l2` times the row.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        l2: float = 0.0,
    ) -> None:
        first = initial_accumulator_value
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, initial_accumulator_value=first, eps=eps, l2=l2
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("l2", 0.0)  # Release 0.1.0 saved none.

    def _squares(self, grad: Tensor) -> Tensor:
        return grad.square()

    def _new_state(self, weights: Tensor, group: Group) -> State:
        first = group["initial_accumulator_value"]
        return {"step": 0, "sum": self._squares(weights).fill_(first)}

    def _update(self, weights: Tensor, rows: Any, grad: Tensor, state: State, group: Group) -> None:
        lr = group["lr"] / (1 + state["step"] * group["lr_decay"])
        state["step"] = state["step"] + 1
        if group["l2"]:
            has_gradient = grad.ne(0).any(-1, keepdim=True) if rows is ... else 1
            grad = grad + group["l2"] * has_gradient * weights[rows]
        state["sum"][rows] += self._squares(grad)
        weights[rows] -= lr * grad / (state["sum"][rows].sqrt() + group["eps"])


class RowwiseAdagrad(Adagrad):
    """Adagrad with one sum of squares for each row, which about halves a table's memory."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-8,
        l2: float = 0.0,
    ) -> None:
        first = initial_accumulator_value
        super().__init__(
            params, lr, lr_decay=lr_decay, initial_accumulator_value=first, eps=eps, l2=l2
        )

    def _squares(self, grad: Tensor) -> Tensor:
        return grad.square().mean(-1, keepdim=True)


class FTRL(RowOptimizer):
    """Follow the regularized leader, with a power of -0.5. `l1` sets weights to exactly 0.

    The rule divides by the learning rate. A step at a rate of 0, as in a warm-up, changes nothing.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        *,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 0.0,
        initial_accumulator_value: float = 0.1,
    ) -> None:
        if lr == 0:
            raise InvalidError("lr is 0, but FTRL divides by it")
        super().__init__(
            params,
            lr=lr,
            l1=l1,
            l2=l2,
            beta=beta,
            initial_accumulator_value=initial_accumulator_value,
        )

    def _new_state(self, weights: Tensor, group: Group) -> State:
        squares = torch.full_like(weights, group["initial_accumulator_value"])
        return {"squares": squares, "linear": torch.zeros_like(weights)}

    def _update(self, weights: Tensor, rows: Any, grad: Tensor, state: State, group: Group) -> None:
        if group["lr"] == 0:
            return
        lr = group["lr"]
        old_root = state["squares"][rows].sqrt()
        state["squares"][rows] += grad.square()
        root = state["squares"][rows].sqrt()
        state["linear"][rows] += grad - (root - old_root) / lr * weights[rows]
        linear = state["linear"][rows]
        curvature = (root + group["beta"]) / lr + 2 * group["l2"]
        pull = linear.clamp(-group["l1"], group["l1"]) - linear
        weights[rows] = torch.where(curvature > 0, pull / curvature, 0)
