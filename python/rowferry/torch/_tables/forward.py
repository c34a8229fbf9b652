"""The `forward` of a module whose weight has become a table.

`torch.compile` must never see the weight, whose storage it would look for.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from .._modules import Embedding, EmbeddingBag
from . import claims, lookup
from .proxies import TableParameter
from .requests import Request, check_ids, padding_of, plain_bags
from .table import Table

_UNPOOLED = (nn.Embedding.forward, Embedding.forward)
_POOLED = (nn.EmbeddingBag.forward, EmbeddingBag.forward)


def install_forward(module: nn.Module, table: Table) -> None:
    claims.keep_with(module, table)
    is_known = "forward" not in vars(module) and type(module).forward in _UNPOOLED + _POOLED
    module.forward = TableForward(module, table) if is_known else Uncompiled(module)


class Uncompiled:
    """For a `forward` that may do anything with the weight. It runs outside the compiled graph."""

    def __init__(self, module: nn.Module) -> None:
        # A cycle would keep the module, and so its table, until the next garbage collection.
        self._module: Any = weakref.ref(module)
        self._own = vars(module).get("forward")

    def _plain(self) -> Any:
        module = self._module()
        return self._own or functools.partial(type(module).forward, module)

    @torch.compiler.disable(  # type: ignore[untyped-decorator]
        reason="this module has a forward of its own around a rowferry table; have it call a plain "
        "nn.Embedding or nn.EmbeddingBag"
    )
    def _call_plain(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain()(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call_plain(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module has a plain weight, and needs nothing of rowferry."""
        return functools.partial, (self._plain(),)


class TableForward(Uncompiled):
    """For torch's and rowferry's own embeddings, whose `forward` is just a look-up."""

    def __init__(self, module: nn.Module, table: Table) -> None:
        super().__init__(module)
        self._is_pooled = type(module).forward in _POOLED
        self.compiled_table: Table | None = table

    def _table(self, module: Any) -> Table | None:
        """None if the module needs its own `forward` after all."""
        if getattr(module, "max_norm", None) is not None:
            return None
        if getattr(module, "scale_grad_by_freq", False):
            return None
        if torch.compiler.is_compiling():
            return self.compiled_table
        weight = module._parameters.get("weight")
        return weight.table if isinstance(weight, TableParameter) else None

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        table = self._table(module)
        if table is not None and self._is_pooled:
            return self._pool(module, table, input, *args, **kwargs)
        if table is not None and not args and not kwargs:
            return lookup.embedding(table, input, module.padding_idx)
        return self._call_plain(input, *args, **kwargs)

    def _pool(
        self,
        module: Any,
        table: Table,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        return lookup.embedding_bag(
            table,
            input,
            offsets,
            mode=module.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=module.include_last_offset,
            padding_idx=module.padding_idx,
        )

    def request(
        self, ids: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Request | None:
        """What calling the module would ask for, if that is all that the call would do."""
        module = self._module()
        table = self._table(module)
        hooks = [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks]
        if table is None or any(hooks) or module._backward_pre_hooks:
            return None
        check_ids(ids)
        if not self._is_pooled:
            is_plain = offsets is None and weights is None
            return Request(table, ids, padding_of(table, module.padding_idx)) if is_plain else None
        bags = plain_bags(ids, offsets, weights, module.mode, module.include_last_offset)
        is_plain = bags is not None and module.padding_idx is None
        return Request(table, ids, None, bags) if is_plain else None


def _on_registration(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    table = weight.table if isinstance(weight, TableParameter) else None
    forward = vars(module).get("forward")
    if isinstance(forward, TableForward) and name == "weight":
        forward.compiled_table = table
    if table is not None:
        claims.keep_with(module, table)


def track_shared_weights() -> None:
    """A module that takes over a table's weight keeps its rows too."""
    register_module_parameter_registration_hook(_on_registration)
