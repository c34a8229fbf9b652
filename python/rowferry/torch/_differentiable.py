"""Collectives that pass gradients back.

The job's loss is the weighted mean of the ranks' losses. What this rank sent gets the gradients of
them all, relative to its own weight, by which the averaging multiplies it again.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._errors import InvalidError
from ._team import Team


def _gradient_of_all(team: Team, gradient: Tensor, own: slice, name: str) -> Tensor:
    """The rows `own` of the sum of the ranks' gradients."""
    weight = team.reducer.weight
    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    total = team.sum(wide * weight if weight else torch.zeros_like(wide), name)[own]
    if weight == 0 and total.any():
        raise InvalidError(
            f"rank {team.collectives.rank} has weight 0, which would drop {name} that the other "
            "ranks send it; give it an empty batch, or a weight"
        )
    return (total / (weight or 1)).to(gradient.dtype)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, team: Team, name: str) -> Tensor:
        row, rank = list(tensor.shape[1:]), team.collectives.rank
        parts = team.collectives.allgather(tensor, f"{name} rows of {row}".lstrip())
        start = sum(len(part) for part in parts[:rank])
        context.team, context.shape = team, tensor.shape
        context.own = slice(start, start + len(parts[rank]))
        # A view that is made here could not be changed in place later.
        rows = [part.view(len(part) // max(math.prod(row), 1), *row) for part in parts]
        return torch.cat(rows)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        name = "the gradient of an allgather"
        own = _gradient_of_all(context.team, gradient.reshape(-1), context.own, name)
        return own.view(context.shape), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, team: Team, name: str, is_empty: bool) -> Tensor:
        context.team, context.name, context.is_empty = team, name, is_empty
        return team.sum(tensor, name)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        own = slice(0 if context.is_empty else None)
        total = _gradient_of_all(context.team, gradient, own, f"the gradient of {context.name}")
        return torch.zeros_like(gradient) if context.is_empty else total, None, None, None


def allgather(team: Team, tensor: Tensor, name: str) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        team.reducer.overlaps = False
    gathered: Tensor = _Gather.apply(tensor, team, name)
    return gathered


def allreduce(team: Team, tensor: Tensor, name: str, is_empty: bool) -> Tensor:
    """Sums vectors. One that `is_empty` stands for no examples, and needs no gradient."""
    team.reducer.overlaps = False
    total: Tensor = _Sum.apply(tensor, team, name, is_empty)
    return total
