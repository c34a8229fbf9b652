"""The uses of a weight that need no fetch of it: sums of squares or magnitudes, and some rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .lookup import embedding
from .table import Table

_PENALTY = "has a penalty in the loss, for which each shard goes through all of its rows in a step"
# Options that leave a reduction one over all values, with a plain number as its result.
_NO_OPTIONS = {"dim": None, "dtype": None, "out": None, "keepdim": False}


def order_of_norm(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> float | None:
    """1, 2 or infinity, if that is the norm of all values that a call takes."""
    options = dict(zip(["ord", "dim", "keepdim"], args, strict=False)) | kwargs
    order = options.pop("p" if "p" in options else "ord", None)
    if len(args) > 3 or any(value != _NO_OPTIONS.get(key, ...) for key, value in options.items()):
        return None
    # With an order, `linalg.norm` of a matrix is something else.
    if name in ("norm", "linalg_norm", "linalg_vector_norm") and order in (None, "fro"):
        return 2.0
    is_vector_norm = name in ("norm", "linalg_vector_norm")
    return float(order) if is_vector_norm and order in (1, 2, math.inf) else None


def shortcut(
    name: str, own: Any, kind: str, factor: float, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor | None:
    """The call `name` on `own`, which is `factor` times all `kind` of its table, if it has one."""
    table: Table = own.table
    weight = table.graph_input if own.requires_grad else table.gradient.factors
    if kind != "weights":
        if name not in ("sum", "mean") or args or kwargs or (name == "mean" and not table.height):
            return None
        total: Tensor = _Penalty.apply(
            weight, table, kind, factor / (own.numel() if name == "mean" else 1)
        )
        return total
    if factor != 1:
        return None
    order = order_of_norm(name, args, kwargs)
    if order in (1, 2) or (order and not (own.requires_grad and torch.is_grad_enabled())):
        norm: Tensor = _Penalty.apply(
            weight, table, {1: "magnitudes", 2: "norm"}.get(int(min(order, 3)), "largest"), 1.0
        )
        return norm
    ids = _row_ids(name, args, kwargs)
    if ids is None or own.shape != (table.height or 1, table.width) or not own.is_contiguous():
        return None
    if name == "__getitem__" and table.height:
        ids = torch.where((ids < 0) & (ids >= -table.height), ids + table.height, ids)
    with torch.set_grad_enabled(own.requires_grad and torch.is_grad_enabled()):
        return embedding(table, ids)


def _row_ids(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    if kwargs or not args or type(ids := args[-1]) is not Tensor:
        return None
    picks_rows = (name == "__getitem__" and ids.dim() > 0) or (
        name == "index_select" and len(args) == 2 and args[0] == 0 and ids.dim() == 1
    )
    return ids if picks_rows and ids.dtype in (torch.int64, torch.int32) else None


class _Penalty(torch.autograd.Function):
    """The shards compute its value, and later add its gradient to each of their rows."""

    @staticmethod
    def forward(context: Any, weight: Tensor, table: Table, kind: str, factor: float) -> Tensor:
        table.check_exists()
        magnitudes, squares, largest = table.native.norms()
        norm = math.sqrt(squares)
        # Each with the factors of `sign(w)` and of `w` in its gradient.
        value, l1, l2 = {
            "magnitudes": (magnitudes, 1.0, 0.0),
            "squares": (squares, 0.0, 2.0),
            "norm": (norm, 0.0, 1 / norm if norm else 0.0),
            "largest": (largest, 0.0, 0.0),
        }[kind]
        context.table = table
        context.changes = table.changes
        context.slopes = factor * l1, factor * l2
        return torch.tensor(factor * value, dtype=torch.float32, device=table.device)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        table: Table = context.table

        def add(factor: Tensor) -> None:
            table.gradient.add_penalty(*(float(factor) * slope for slope in context.slopes))
            if context.changes != table.changes:
                table.gradient.note_change()

        if table.wants_gradient(context.next_functions[0][0]):
            if float(gradient) and any(context.slopes):
                table.note_in_plan(_PENALTY)
            table.add_gradient(add, gradient)
        return None, None, None, None
