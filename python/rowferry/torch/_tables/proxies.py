"""The proxy tensors for a table's weight and its gradient, which no rank holds.

The weight passes what is no look-up on to a lazy tensor. The gradient allows just the operations
that it can carry out exactly, and refuses all others by name.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.nn import functional

from ..._errors import InvalidError
from . import lookup
from .lazy import MEMORY_QUERIES, Proxy, TableView, WholeWeight, call, name_of
from .shortcuts import order_of_norm
from .table import Table


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_METADATA = _words(
    """device dtype layout ndim requires_grad grad grad_fn is_leaf is_sparse is_cpu is_cuda
    is_meta is_quantized is_nested is_mkldnn is_xla is_mps _version dim ndimension itemsize
    element_size is_floating_point is_complex is_contiguous get_device requires_grad_ grad_dtype
    _has_compatible_shallow_copy_type __hash__ __dir__ _is_view new_zeros new_ones
    new_empty new_full new_tensor backward"""
)
_GRAD_ACCESSORS = (Tensor.grad.__get__, Tensor.grad.__set__)  # type: ignore[union-attr]
_DEVICE_QUERIES = _words("device is_cpu is_cuda get_device")
_SIZES = _words("shape size numel nelement __len__")
_MOVES = _words("to cpu cuda float")
_HOOKS = _words("register_hook register_post_accumulate_grad_hook")
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
_SCALINGS = _words(
    f"""mul_ div_ zero_ neg_ __imul__ __itruediv__ __idiv__ _foreach_mul_ _foreach_div_
    _foreach_zero_ {_UNSCALING}"""
)
_CHECKS = _words("isfinite isnan isinf")


def _flat(arguments: Sequence[Any]) -> list[Any]:
    return [item for arg in arguments for item in (arg if isinstance(arg, list | tuple) else [arg])]


def _are_scalars(factors: Sequence[Any]) -> bool:
    return all(not isinstance(item, Tensor) or item.numel() == 1 for item in _flat(factors))


class Stub(Proxy):
    """A tensor of one row, which says that it has the table's shape."""

    @classmethod
    def _carry_out(
        cls, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # An optimizer asks each table for this several times a step.
        if not torch.compiler.is_compiling() and func in _GRAD_ACCESSORS:
            with DisableTorchFunctionSubclass():
                return func(*args)
        return cls._dispatch(func, args, kwargs or {})

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _dispatch(
        cls, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        name = name_of(func)
        own = args[0] if args else None
        with DisableTorchFunctionSubclass():
            if name in _DEVICE_QUERIES and isinstance(own, TableParameter):
                return func(torch.empty(0, device=own.table.device))
            if name in _METADATA:
                return func(*args, **kwargs)
            if not isinstance(own, Stub):
                return cls._carry_out(name, func, args, kwargs)
            if name in _SIZES:
                return func(torch.empty(own.table.shape, device="meta"), *args[1:], **kwargs)
            if name in ("contiguous", "share_memory_"):
                return own
            # Rows stay on the servers wherever the model moves, and are delivered there.
            if name in _MOVES:
                probe = torch.empty(0, dtype=torch.float32, device=own.table.device)
                moved = func(probe, *args[1:], **kwargs)
                if moved.dtype == torch.float32 and not kwargs.get("copy"):
                    own.table.last_copied_to = moved.device
                    return own
            # A module moves a weight with `weight.data = weight.to(device)`.
            if name == "data" and len(args) == 2 and args[1] is own:
                own.table.device = own.table.last_copied_to
                return None
            return cls._carry_out(name, func, args, kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.table.name!r})"


class TableParameter(Stub, nn.Parameter):
    """The weight of a table whose rows are on the servers."""

    def operand(self, operation: str) -> Tensor:
        whole: Tensor = WholeWeight.apply(self.table.graph_input, self.table)
        return whole

    @classmethod
    def _carry_out(
        cls, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if func is functional.embedding and isinstance(args[1], TableParameter):
            return lookup.embedding(args[1].table, args[0], *args[2:], **kwargs)
        if func is functional.embedding_bag and isinstance(args[1], TableParameter):
            return lookup.embedding_bag(args[1].table, args[0], *args[2:], **kwargs)
        if args and isinstance(own := args[0], TableParameter):
            if name in ("data", "detach") and len(args) == 1:
                return TableView.whole(own.table)
            if name == "data":
                return own._assign(args[1])
            if name in _HOOKS or name in MEMORY_QUERIES or func.__name__ == "__set__":
                raise InvalidError(
                    f"{name} cannot work on {own.table.name}, whose rows are on the servers; use "
                    "its module's output, its detach() or a deepcopy of the model, or pass "
                    'tables="sparse" to rf.distribute'
                )
        return call(func, args, kwargs)

    def _assign(self, values: Tensor) -> None:
        shape = self.table.shape
        if values.dtype != torch.float32 or values.shape != shape:
            raise InvalidError(
                f"{self.table.name} is on the servers as float32 {list(shape)}, "
                f"and cannot become {values.dtype} {list(values.shape)}; change it before "
                "rf.distribute"
            )
        if id(values) in self.table.views and values.is_contiguous():
            return
        # In torch, this gives the weight other memory, and its views so far keep the old.
        TableView.unbind_all(self.table)
        TableView.whole(self.table).copy_(
            values.operand("data").detach() if isinstance(values, Proxy) else values.detach()
        )

    def _copy(self) -> nn.Parameter:
        return nn.Parameter(TableView.whole(self.table).fetch(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return self._copy()


class RowGradient(Stub):
    """The `grad` of a table: the factor by which its rows' gradients will be multiplied.

    It starts as 1, or as infinity if one of them is not finite on some rank. So scaling it, zeroing
    it and checking it do what they would on the gradient itself.
    """

    def operand(self, operation: str) -> NoReturn:
        raise InvalidError(
            f"{operation} cannot work on the gradient of {self.table.name}, whose rows are merged "
            "on the servers. It can be scaled by a number, zeroed, checked with isfinite, clamped "
            'to ±c, and measured by its 1-, 2- or inf-norm; for more, pass tables="sparse" to '
            "rf.distribute and set sparse=False"
        )

    @classmethod
    def _carry_out(
        cls, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if name == _UNSCALING and torch.cuda.is_initialized():
            # GradScaler has started to copy its scale to the host, and does not wait for it.
            torch.cuda.current_stream().synchronize()
        if (name in _SCALINGS or name in _CHECKS) and _are_scalars(args[1:]):
            return func(*args, **kwargs)
        if name == "_foreach_norm" and (order := order_of_norm("norm", args[1:], kwargs)):
            return [
                one.norm_of(order) if isinstance(one, cls) else torch.linalg.vector_norm(one, order)
                for one in args[0]
            ]
        if args and isinstance(own := args[0], cls):
            if name in ("data", "detach", "detach_") and len(args) == 1:
                return own
            if order := order_of_norm(name, args[1:], kwargs):
                return own.norm_of(order)
            bounds = dict(zip(["min", "max"], args[1:], strict=False)) | kwargs
            is_clamp = name in ("clamp_", "clip_") and bounds.keys() == {"min", "max"}
            if is_clamp and -float(bounds["min"]) == (limit := float(bounds["max"])) >= 0:
                own.table.reduce_pending()
                own.table.gradient.clamp(limit)
                return own
        return call(func, args, kwargs)

    def norm_of(self, order: float) -> Tensor:
        """A collective call."""
        table = self.table
        assert table.gradient_norms
        magnitudes, squares, largest = table.gradient_norms(table)
        norm = {1.0: magnitudes, 2.0: math.sqrt(squares), math.inf: largest}[order]
        return torch.tensor(norm, dtype=torch.float32, device=table.device)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.operand("saving")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self.operand("copying")


def install_proxies(table: Table, parameter: nn.Parameter) -> None:
    """Turns `parameter` into the table's proxy, and frees its memory."""

    def refuse_gradient(gradient: Tensor | None) -> None:
        if gradient is not None:
            raise InvalidError(
                f"{table.name} was passed to an autograd.Function or an extension, which cannot "
                "give its rows a gradient; pass weight[:] in its place"
            )

    parameter.grad = None
    is_trainable = parameter.requires_grad
    empty = nn.Parameter(torch.zeros_like(table.gradient.factors), is_trainable)
    if parameter.is_meta:
        torch.utils.swap_tensors(parameter, empty)
    else:
        parameter.data = empty.data
    parameter.requires_grad_(True).register_hook(refuse_gradient)
    parameter.requires_grad_(is_trainable)
    parameter.__class__ = TableParameter
    assert isinstance(parameter, TableParameter)
    parameter.table = table
    gradient = table.gradient.factors.as_subclass(RowGradient)
    gradient.table = table
    table.gradient.proxy = gradient
