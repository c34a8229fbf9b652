"""Clipping by the norm of all gradients, the rows' included."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._errors import InvalidError
from ._comm import cuda
from ._job import current
from ._tables.proxies import TableParameter


@torch.no_grad()
def clip_grad_norm_(model: nn.Module | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scales the gradients down to a Euclidean norm of `max_norm`, and returns their norm before.

    `model` is a module or some parameters. All ranks must call this, and all get the same norm.
    """
    if not max_norm >= 0:
        raise InvalidError(f"max_norm is {max_norm}, but must not be negative")
    job = current()
    job.reducer.reduce_pending()
    given = [model] if isinstance(model, Tensor) else model
    parameters = list(given.parameters() if isinstance(given, nn.Module) else given)
    tables = dict.fromkeys(p.table for p in parameters if isinstance(p, TableParameter))
    dense = [p.grad for p in parameters if not isinstance(p, TableParameter) and p.grad is not None]

    squares = sum(table.gradient_norms(table)[1] for table in tables if table.gradient_norms)
    norms = cuda.to_host([torch.linalg.vector_norm(g, dtype=torch.float64) for g in dense])
    squares += sum(float(norm) ** 2 for norm in norms)
    norm = math.sqrt(squares)
    if not (scale := max_norm / (norm + 1e-6)) >= 1:
        for gradient in dense:
            gradient.mul_(scale)
        for table in tables:
            table.gradient.factors.mul_(scale)
    return torch.tensor(norm)
