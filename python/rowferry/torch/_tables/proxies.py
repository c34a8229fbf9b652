"""The proxy tensors for a table's weight and its gradient, which no rank holds.

Each allows just the operations that it can carry out exactly, and refuses all others by name.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.nn import functional

from ..._errors import InvalidError
from .table import Table


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_METADATA = _words(
    """device dtype layout ndim requires_grad grad grad_fn is_leaf is_sparse is_cpu is_cuda
    is_meta is_quantized is_nested is_mkldnn is_xla is_mps _version dim
    element_size is_floating_point is_complex is_contiguous get_device requires_grad_ grad_dtype
    _has_compatible_shallow_copy_type __hash__ __dir__ _is_view type_as new_zeros new_ones
    new_empty new_full new_tensor backward"""
)
_DEVICE_QUERIES = _words("device is_cpu is_cuda get_device")
_SIZES = _words("shape size numel nelement __len__")
_IDENTITIES = _words("data detach detach_ contiguous")
_MOVES = _words("to cpu cuda float")
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"
_SCALINGS = _words(
    f"""mul_ div_ zero_ neg_ __imul__ __itruediv__ __idiv__ _foreach_mul_ _foreach_div_
    _foreach_zero_ {_UNSCALING}"""
)
_CHECKS = _words("isfinite isnan isinf")


def name_of(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


def _flat(arguments: Sequence[Any]) -> list[Any]:
    return [item for arg in arguments for item in (arg if isinstance(arg, list | tuple) else [arg])]


def _are_scalars(factors: Sequence[Any]) -> bool:
    return all(not isinstance(item, Tensor) or item.numel() == 1 for item in _flat(factors))


class Proxy(Tensor):
    table: Table
    _also_allowed: frozenset[str] = frozenset()

    def _error_message(self, operation: str) -> str:
        raise NotImplementedError

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = name_of(func)
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            if name in _DEVICE_QUERIES and isinstance(args[0], TableParameter):
                return func(torch.empty(0, device=args[0].table.device))
            if name == _UNSCALING and torch.cuda.is_initialized():
                # GradScaler has started to copy its scale to the host, and does not wait for it.
                torch.cuda.current_stream().synchronize()
            if name in _METADATA or (name in cls._also_allowed and _are_scalars(args[1:])):
                return func(*args, **kwargs)
            if func is functional.embedding and isinstance(args[1], TableParameter):
                return args[1].table.embedding(args[0], *args[2:], **kwargs)
            if func is functional.embedding_bag and isinstance(args[1], TableParameter):
                return args[1].table.embedding_bag(args[0], *args[2:], **kwargs)
            own = next(item for item in _flat([*args, *kwargs.values()]) if isinstance(item, cls))
            if name in _SIZES and own.table.height is not None:
                full_size = torch.empty(own.table.height, own.table.width, device="meta")
                return func(full_size, *args[1:], **kwargs)
            if name in _SIZES:
                return func(*args, **kwargs)
            if name in _IDENTITIES and all(argument is own for argument in args):
                # A module moves a weight with `weight.data = weight.to(device)`.
                if name == "data" and len(args) == 2:
                    own.table.device = own.table.last_copied_to
                return own
            # Rows stay on the servers wherever the model moves, and are delivered there.
            if name in _MOVES and own is args[0]:
                probe = torch.empty(0, dtype=torch.float32, device=own.table.device)
                moved = func(probe, *args[1:], **kwargs)
                if moved.dtype == torch.float32:
                    own.table.last_copied_to = moved.device
                    return own
        raise InvalidError(own._error_message(name))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise InvalidError(self._error_message("saving"))

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise InvalidError(self._error_message("copying"))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.table.name!r})"


class TableParameter(Proxy, nn.Parameter):
    """The weight of a table whose rows are on the servers."""

    def _error_message(self, operation: str) -> str:
        return (
            f"{operation} cannot work on {self.table.name}, whose rows are on the servers; call "
            "its module to read rows, rf.save and rf.load to keep them, or rf.full_state_dict for "
            "plain tensors, which load only before rf.distribute. A weight with sparse=False stays "
            "dense"
        )


class RowGradient(Proxy):
    """The `grad` of a table: the factor by which its rows' gradients will be multiplied.

    It starts as 1, or as infinity if one of them is not finite on some rank. So scaling it, zeroing
    it and checking it do what they would on the gradient itself.
    """

    _also_allowed = _SCALINGS | _CHECKS

    def _error_message(self, operation: str) -> str:
        return (
            f"{operation} cannot work on the gradient of {self.table.name}, whose rows are merged "
            "on the servers. It can be scaled by a number, zeroed and checked with isfinite; to "
            "clip it or get its norm, use rf.clip_grad_norm_(model, max_norm)"
        )


def install_proxies(table: Table, parameter: nn.Parameter) -> None:
    """Turns `parameter` into the table's proxy, and frees its memory."""
    parameter.grad = None
    empty = nn.Parameter(torch.zeros_like(table.gradient.factors), parameter.requires_grad)
    if parameter.is_meta:
        torch.utils.swap_tensors(parameter, empty)
    else:
        parameter.data = empty.data
    parameter.__class__ = TableParameter
    assert isinstance(parameter, TableParameter)
    parameter.table = table
    gradient = table.gradient.factors.as_subclass(RowGradient)
    gradient.table = table
    table.gradient.proxy = gradient
