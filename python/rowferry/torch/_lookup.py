"""Reading rows in forward, and collecting their gradients in backward."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _native
from .._errors import InvalidError
from . import _cuda

if TYPE_CHECKING:
    from ._table import Table


def flat_ids(ids: Tensor) -> Tensor:
    if getattr(ids, "is_nested", False):
        raise InvalidError("ids cannot be a nested tensor; pass its values() and offsets()")
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32, torch.uint64):
        found = getattr(ids, "dtype", type(ids).__name__)
        raise InvalidError(f"ids must be a tensor of int64 or int32, not {found}; use .long()")
    return (ids.long() if ids.dtype == torch.int32 else ids).cpu().contiguous()


class Read(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        weight: Tensor,
        table: "Table",
        lookup: _native.Lookup,
        shape: tuple[int, ...],
        device: torch.device,
    ) -> Tensor:
        context.table, context.lookup = table, lookup
        rows = torch.empty(*shape, table.width, dtype=torch.float32, device=device)
        if _cuda.holds(rows):
            lookup.read_cuda(_cuda.describe(rows))
        else:
            lookup.read(rows)
        return rows

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        try:
            is_wanted = torch._C._will_engine_execute_node(context.next_functions[0][0])
        except RuntimeError as error:
            raise InvalidError(
                f"autograd.grad cannot return the gradient of {context.table.name}, whose rows are "
                "on the servers; leave it out of the inputs, or use backward()"
            ) from error
        if is_wanted:
            context.table.add_gradient(context.lookup, gradient.contiguous())
        return None, None, None, None, None
