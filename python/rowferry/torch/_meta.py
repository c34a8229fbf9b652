"""Follows how a sparse embedding on the meta device is initialised.

Such a weight has no values, so torch forgets what was done to it. Here it gets a class that writes
this down, until it becomes a table. Any other embedding gets its own class back at its first use.
"""

import copy
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._errors import InvalidError
from ._tables.lazy import name_of

Distribution = tuple[str, float, float]
STANDARD_NORMAL: Distribution = ("normal", 0.0, 1.0)
# Each row that is set on its own takes memory.
_MAX_CONSTANT_ROWS = 1 << 16


@dataclass
class Initializer:
    """What a table's rows start from. Without a distribution, `unknown` says why."""

    distribution: Distribution | None
    constant_rows: dict[int, float] = field(default_factory=dict)
    unknown: str = "a tensor that was made elsewhere"

    def set_unknown(self, operation: str) -> None:
        self.distribution = None
        self.unknown = operation

    def apply(self, operation: str, rows: range | None, is_whole: bool, inputs: list[Any]) -> None:
        """Notes an operation in place on `rows`, which is None if it is not on whole rows."""
        if operation == "zero_":
            operation = "fill_"
            inputs = [0.0]
        if rows is None or None in inputs:
            self.set_unknown(operation)
        elif is_whole and operation in ("normal_", "uniform_"):
            self.distribution = operation[:-1], inputs[0], inputs[1]
            self.constant_rows = {}
        elif is_whole and operation in ("fill_", "copy_"):
            self.distribution = "constant", inputs[0], 0.0
            self.constant_rows = {}
        elif operation in ("fill_", "copy_") and len(rows) <= _MAX_CONSTANT_ROWS:
            self.constant_rows.update(dict.fromkeys(rows, inputs[0]))
        elif is_whole and operation in ("mul_", "div_") and len(inputs) == 1 and inputs[0] > 0:
            self._scale(inputs[0] if operation == "mul_" else 1 / inputs[0])
        else:
            self.set_unknown(operation)

    def _scale(self, factor: float) -> None:
        if self.distribution:
            kind, first, second = self.distribution
            self.distribution = kind, first * factor, second * factor
        self.constant_rows = {row: value * factor for row, value in self.constant_rows.items()}


@dataclass
class _Record:
    module: weakref.ref[nn.Module] | None
    shape: torch.Size
    initializer: Initializer


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        return float(value) if value.numel() == 1 and not value.is_meta else None
    return float(value) if isinstance(value, int | float) else None


def _is_alias(tensor: Any, of: Tensor) -> bool:
    return isinstance(tensor, Tensor) and torch._C._is_alias_of(tensor, of)  # type: ignore[attr-defined]


class _Recorder(TorchDispatchMode):
    """Sees the operators that an initialiser comes down to, such as `uniform_` for Xavier's."""

    def __init__(self, tracked: "_Tracked") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracked = tracked

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        schema = func._schema
        values = dict(zip((argument.name for argument in schema.arguments), args, strict=False))
        values = {a.name: a.default_value for a in schema.arguments} | values | kwargs
        written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        for target in tree_leaves([values[name] for name in written]):
            if _is_alias(target, self._tracked):
                others = (v for key, v in values.items() if key not in [*written, "generator"])
                self._note(func.overloadpacket.__name__, target, list(map(_number, others)))
        return func(*args, **kwargs)

    def _note(self, operation: str, target: Tensor, inputs: list[float | None]) -> None:
        record = self._tracked.record
        start = int(target.storage_offset())
        height, width = record.shape
        rows = None
        if width and target.is_contiguous() and start % width == target.numel() % width == 0:
            rows = range(start // width, (start + target.numel()) // width)
        record.initializer.apply(operation, rows, rows == range(height), inputs)


class _Tracked(Tensor):
    """A weight on the meta device, or a view of it such as `weight.data`."""

    record: _Record

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            own = next(item for item in tree_leaves([args, kwargs]) if isinstance(item, _Tracked))
            if not _can_become_table(own):
                _untrack(own)
                return func(*args, **kwargs)
            name = name_of(func)
            caller = sys._getframe(1)
            # Some of torch's initialisers return at once if they find a tensor on this device.
            if name == "is_meta" and caller.f_globals.get("__name__") == nn.init.__name__:
                own.record.initializer.set_unknown(caller.f_code.co_name.removeprefix("_no_grad_"))
            if name == "data" and len(args) == 2 and not _is_alias(args[1], args[0]):
                own.record.initializer.set_unknown("an assignment to its data")
            if name == "__setitem__" and args[0] is own and isinstance(args[2], int | float):
                # Older torch would first put the number on the meta device, where it is lost.
                args = (own, args[1], torch.tensor(args[2], dtype=own.dtype, device="cpu"))
            with _Recorder(own):
                result = func(*args, **kwargs)
            if type(result) is Tensor and _is_alias(result, own):
                result.__class__ = _Tracked
                result.record = own.record  # type: ignore[attr-defined]
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        with DisableTorchFunctionSubclass():
            return self.detach().__reduce_ex__(protocol)


class _TrackedWeight(_Tracked, nn.Parameter):
    """A copy has the same initialiser, also in another process."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not _can_become_table(self):
            _untrack(self)
            return self.__reduce_ex__(protocol)
        with DisableTorchFunctionSubclass():
            return _copy, (self.detach(), self.requires_grad, self.record.initializer)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        make, arguments = self.__reduce_ex__(None)
        return make(*copy.deepcopy(arguments, memo))


def _copy(data: Tensor, requires_grad: bool, initializer: Initializer) -> nn.Parameter:
    weight = nn.Parameter(data, requires_grad)
    _track(weight, _Record(None, weight.shape, initializer))
    return weight


def _can_become_table(tensor: _Tracked) -> bool:
    with DisableTorchFunctionSubclass():
        if not tensor.is_meta or not hasattr(tensor, "record"):
            return False
    # A module sets `sparse` only after it has initialised its weight.
    return getattr(tensor.record.module and tensor.record.module(), "sparse", True)


def _track(weight: nn.Parameter, record: _Record) -> None:
    weight.__class__ = _TrackedWeight
    weight.record = record  # type: ignore[attr-defined]


def _untrack(tensor: Tensor) -> None:
    vars(tensor).pop("record", None)
    tensor.__class__ = nn.Parameter if isinstance(tensor, _TrackedWeight) else Tensor


def _on_registration(module: nn.Module, name: str, weight: nn.Parameter) -> None:
    is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag) and name == "weight"
    if is_embedding and type(weight) is nn.Parameter and weight.is_meta and weight.dim() == 2:
        _track(weight, _Record(weakref.ref(module), weight.shape, Initializer(None)))


def track_new_embeddings() -> None:
    register_module_parameter_registration_hook(_on_registration)


def initializer_of(name: str, weight: nn.Parameter, paddings: set[int]) -> Initializer:
    """What the rows of a weight on the meta device start from."""
    if isinstance(weight, _Tracked):
        found = weight.record.initializer
    elif weight._version == 0:
        # It was moved to that device, and nothing was done to it since.
        found = Initializer(STANDARD_NORMAL, dict.fromkeys(paddings, 0.0))
    else:
        raise InvalidError(
            f"{name} was initialised on the meta device where rowferry could not see it; import "
            'rowferry.torch first, and build the module with device="meta"'
        )
    if found.distribution is None:
        raise InvalidError(
            f"{name} is on the meta device, and its rows cannot start from {found.unknown}; "
            "initialise it with normal_, uniform_ or a constant, or give it values on the CPU"
        )
    return found
