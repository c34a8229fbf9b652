"""Collectives that pass gradients back.

The job's loss is the weighted mean of the ranks' losses. What this rank sent gets the gradients of
them all, relative to its own weight, by which the averaging multiplies it again.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._errors import InvalidError
from .reducer import Reducer


def _gradient_of_all(reducer: Reducer, gradient: Tensor, own: slice, name: str) -> Tensor:
    """The rows `own` of the sum of the ranks' gradients."""
    weight = reducer.weight
    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    weighted = wide * weight if weight else torch.zeros_like(wide)
    total = reducer.ranks.allreduce(weighted, "sum", name)[own]
    if weight == 0 and total.any():
        raise InvalidError(
            f"rank {reducer.collectives.rank} has weight 0, which would drop {name} that the other "
            "ranks send it; give it an empty batch, or a weight"
        )
    return (total / (weight or 1)).to(gradient.dtype)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, reducer: Reducer, name: str) -> Tensor:
        row = list(tensor.shape[1:])
        rank = reducer.collectives.rank
        parts = reducer.collectives.allgather(tensor, f"{name} rows of {row}".lstrip())
        start = sum(len(part) for part in parts[:rank])
        context.reducer = reducer
        context.shape = tensor.shape
        context.own = slice(start, start + len(parts[rank]))
        # A view that is made here could not be changed in place later.
        rows = [part.view(len(part) // max(math.prod(row), 1), *row) for part in parts]
        return torch.cat(rows)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        name = "the gradient of an allgather"
        own = _gradient_of_all(context.reducer, gradient.reshape(-1), context.own, name)
        return own.view(context.shape), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, tensor: Tensor, reducer: Reducer, name: str, is_empty: bool
    ) -> Tensor:
        context.reducer = reducer
        context.name = name
        context.is_empty = is_empty
        return reducer.ranks.allreduce(tensor, "sum", name)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        own = slice(0 if context.is_empty else None)
        total = _gradient_of_all(context.reducer, gradient, own, f"the gradient of {context.name}")
        return torch.zeros_like(gradient) if context.is_empty else total, None, None, None


def allgather(reducer: Reducer, tensor: Tensor, name: str) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        reducer.overlaps = False
    gathered: Tensor = _Gather.apply(tensor, reducer, name)
    return gathered


def allreduce(reducer: Reducer, tensor: Tensor, name: str, is_empty: bool) -> Tensor:
    """Sums vectors. One that `is_empty` stands for no examples, and needs no gradient."""
    reducer.overlaps = False
    total: Tensor = _Sum.apply(tensor, reducer, name, is_empty)
    return total
