"""Tensors whose values are on the servers. Whatever operator gets one fetches it, and is right.

They work below autograd, which therefore sees them as it sees any tensor.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._errors import InvalidError
from . import claims, download
from .shortcuts import shortcut
from .table import Table

aten = torch.ops.aten
# These read a tensor's memory, and call no operator.
_READERS = {"numpy", "tolist", "__array__", "__dlpack__", "__format__"}
MEMORY_QUERIES = {"data_ptr", "untyped_storage", "storage", "_typed_storage"}
# These do not read what they write to.
_OVERWRITES = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}
_SLOW = "is fetched whole in a step, which is slow; leave it out of tables= if it fits on a rank"


def name_of(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


class Proxy(Tensor):
    """A tensor that stands for something of a table."""

    table: Table
    is_on_servers = True

    def operand(self, operation: str) -> Tensor:
        """What torch's own code may compute with in its place."""
        raise NotImplementedError


def call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls any function of torch with proxies among its arguments."""
    name = name_of(func)
    originals: dict[int, Proxy] = {}

    def to_operand(proxy: Proxy) -> Tensor:
        operand = proxy.operand(name)
        originals[id(operand)] = proxy
        return operand

    with DisableTorchFunctionSubclass():
        args, kwargs = tree_map_only(Proxy, to_operand, (tuple(args), kwargs))
        first = args[0] if args else None
        if isinstance(first, Lazy) and (name in _READERS or name in MEMORY_QUERIES):
            return first.read_memory(name, func, args[1:], kwargs)
        if isinstance(first, Lazy) and (form := first.form()):
            found = shortcut(name, first, form.kind, form.factor, args[1:], kwargs)
            if found is not None:
                return found
        result = func(*args, **kwargs)
    return originals.get(id(result), result)


@dataclass
class Form:
    """`factor` times each of a table's weights, its magnitude or its square."""

    kind: Literal["weights", "magnitudes", "squares"]
    factor: float = 1.0


class Lazy(Proxy):
    # Whether its gradient, if it has one, is the table's.
    is_attached: bool
    _claim: claims.Claim
    # A copy for those who ask for its address, with the table's changes so far.
    _memory: tuple[int, Tensor] | None

    @classmethod
    def like(cls, table: Table, layout: Tensor, is_attached: bool, device: torch.device) -> Self:
        own: Self = Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            layout.stride(),
            layout.storage_offset(),
            dtype=torch.float32,
            device=device,
        )
        # It has no memory, and `other.data = own` asks no subclass before it takes that over.
        with DisableTorchFunctionSubclass():
            torch._C._set_storage_data_ptr_access_error_msg(
                own.untyped_storage()._cdata,
                f"this tensor points into {table.name}, whose rows are on the servers; give it "
                "a clone(), or use copy_ in place of assigning to data",
            )
        own.table = table
        own.is_attached = is_attached
        own._claim = claims.claim(table)
        own._memory = None
        return own

    def fetch(self) -> Tensor:
        raise NotImplementedError

    def form(self) -> Form | None:
        """What it is in terms of all the table's weights, if that is simple."""
        raise NotImplementedError

    def operand(self, operation: str) -> Tensor:
        return self

    def _copy(self) -> Tensor:
        with DisableTorchFunctionSubclass():
            return self.fetch().requires_grad_(self.requires_grad)

    def read_memory(
        self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if name in MEMORY_QUERIES:
            if self._memory is None or self._memory[0] != self.table.changes:
                self._memory = self.table.changes, self._copy()
            return func(self._memory[1], *args, **kwargs)
        values = func(self._copy(), *args, **kwargs)
        if name in ("numpy", "__array__") and isinstance(self, TableView):
            # What is written to the copy would never reach the table.
            values.flags.writeable = False
        return values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.table.fits(self.numel() // self.table.width) and not self.table.end:
            return repr(self._copy())
        return f"{type(self).__name__}({self.table.name!r})"

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            first = args[0]
            if func.is_view and isinstance(first, TableView):
                return first.view_by(func, args[1:], kwargs)
            if func is aten.detach.default and isinstance(first, Computed) and first.value is None:
                return first.detached()
            term = _term(func, args)
            return _compute(func, args, kwargs) if term is None else term


class TableView(Lazy):
    """A sized table's weight, or a view of it. As in torch, it shows and makes changes."""

    # The same view of a tensor on the meta device.
    _place: Tensor
    # The rows that it shows since the weight was given others, as by `weight.data = values`.
    former_rows: Tensor | None

    @classmethod
    def at(
        cls, table: Table, place: Tensor, is_attached: bool, former_rows: Tensor | None = None
    ) -> Self:
        own = cls.like(table, place, is_attached, table.device)
        own._place = place
        own.former_rows = former_rows
        if former_rows is None:
            table.views[id(own)] = own
        return own

    @classmethod
    def unbind_all(cls, table: Table) -> None:
        """Has the table's views keep the values that they show now, whatever becomes of it."""
        if views := list(table.views.values()):
            rows = table.read(range(table.height or 0)).to(table.device)
            table.views.clear()
            for view in views:
                view.former_rows = rows

    @classmethod
    def whole(cls, table: Table, is_attached: bool = False) -> Self:
        place = torch.empty(table.shape, dtype=torch.float32, device="meta")
        return cls.at(table, place, is_attached)

    def view_by(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # In inference mode, operators that only may be views arrive as they are.
        if (decomposed := func.decompose(self, *args, **kwargs)) is not NotImplemented:
            return decomposed
        is_detach = func is aten.detach.default
        if self.table.height is None and not is_detach:
            self.table.check_fits(0)
        places = func(self._place, *args, **kwargs)
        if any(place.dtype != torch.float32 for place in tree_leaves(places)):
            return func(self.fetch(), *args, **kwargs)
        is_attached = self.is_attached and not is_detach
        return tree_map_only(
            Tensor, lambda place: self.at(self.table, place, is_attached, self.former_rows), places
        )

    def rows(self) -> range:
        """Those that it has values of."""
        place = self._place
        start = int(place.storage_offset())
        last = start + sum(
            (size - 1) * step for size, step in zip(place.shape, place.stride(), strict=True)
        )
        return (
            range(start // self.table.width, last // self.table.width + 1)
            if place.numel()
            else range(0)
        )

    def covers(self, rows: int) -> bool:
        """Whether it has each value of so many of its rows once."""
        place = self._place
        is_dense = place.is_contiguous() or (place.dim() == 2 and place.t().is_contiguous())
        return is_dense and place.numel() == rows * self.table.width

    def within(self, rows: Tensor) -> Tensor:
        """The same view of a plain copy of its rows."""
        offset = self._place.storage_offset() % self.table.width if len(rows) else 0
        return rows.as_strided(self._place.shape, self._place.stride(), offset)

    def read_rows(self, needs_values: bool = True) -> Tensor:
        rows = self.rows()
        if self.former_rows is not None:
            return self.former_rows[rows.start : rows.stop].clone()
        if needs_values or not self.covers(len(rows)):
            return self.table.read(rows).to(self.device)
        self.table.check_fits(len(rows))
        return download.empty_rows(len(rows), self.table.width).to(self.device)

    def write_rows(self, rows: Tensor) -> None:
        if self.former_rows is not None:
            self.former_rows[self.rows().start : self.rows().stop] = rows
        elif len(rows):
            self.table.write(self.rows().start, rows)

    def fetch(self) -> Tensor:
        return self.within(self.read_rows())

    def form(self) -> Form | None:
        is_known = self.former_rows is None and (self.is_attached or not self.requires_grad)
        return Form("weights") if is_known and self.covers(self.table.height or 1) else None


class Computed(Lazy):
    """A tensor that is computed from a table only if its values are needed."""

    compute: Callable[[], Tensor]
    # Set once it has values of its own, as after a write.
    value: Tensor | None
    _form: Form | None
    _is_snapshot: bool

    @classmethod
    def of(
        cls,
        table: Table,
        shape: Sequence[int],
        compute: Callable[[], Tensor],
        *,
        is_snapshot: bool,
        form: Form | None = None,
        is_attached: bool = False,
        device: torch.device | None = None,
    ) -> Self:
        """A snapshot stays as it is when the table changes, and any other follows it."""
        own = cls.like(
            table, torch.empty(shape, device="meta"), is_attached, device or table.device
        )
        own.compute = compute
        own.value = None
        own._form = form
        own._is_snapshot = is_snapshot
        if is_snapshot:
            table.snapshots[id(own)] = own
        return own

    def detached(self) -> Self:
        return self.of(
            self.table,
            self.shape,
            self.compute,
            is_snapshot=self._is_snapshot,
            form=self._form,
            device=self.device,
        )

    def settle(self) -> None:
        """Comes before the table changes."""
        self.table.snapshots.pop(id(self), None)
        self._form = None
        with DisableTorchFunctionSubclass():
            if self.table.fits(self.numel() // self.table.width):
                self.own_values()
            else:
                self.compute = lambda: self.table.read(range(self.table.height or 0))

    def own_values(self) -> Tensor:
        if self.value is None:
            self.value = self.fetch()
        return self.value

    def fetch(self) -> Tensor:
        with torch.no_grad():
            return self.compute().contiguous() if self.value is None else self.value.clone()

    def form(self) -> Form | None:
        is_known = self.value is None and (self.is_attached or not self.requires_grad)
        return self._form if is_known else None


def _number(value: Any) -> float | None:
    is_plain = type(value) is Tensor and value.dim() == 0 and not value.requires_grad
    return float(value) if is_plain or isinstance(value, int | float) else None


def _next_form(func: Any, own: Lazy, form: Form, other: Any) -> Form | None:
    operator = func.overloadpacket
    if operator is aten.abs and form.kind == "weights":
        return Form("magnitudes", abs(form.factor))
    if isinstance(other, Lazy):
        theirs = other.form()
        is_alike = (other.table, other.stride(), other.requires_grad) == (
            own.table,
            own.stride(),
            own.requires_grad,
        )
        if operator is aten.mul and is_alike and theirs and theirs.kind == form.kind != "squares":
            return Form("squares", form.factor * theirs.factor)
        return None
    number = _number(other)
    if form.kind != "squares" and (
        operator is aten.square or (operator is aten.pow and number == 2)
    ):
        return Form("squares", form.factor * form.factor)
    if operator is aten.mul and number is not None:
        return Form(form.kind, form.factor * number)
    return Form(form.kind, form.factor / number) if func is aten.div.Tensor and number else None


def _source(value: Any) -> Callable[[], Any]:
    """It does not hold on to a term, which would then be fetched at the next step."""
    if isinstance(value, Lazy):
        return value.compute if isinstance(value, Computed) else value.fetch
    constant = copy.deepcopy(value)
    return lambda: constant


def _term(func: Any, args: Sequence[Any]) -> Computed | None:
    """The result of an operator that may lead on to a sum of squares or of magnitudes."""
    if func.overloadpacket is aten.mul and not isinstance(args[0], Lazy):
        args = args[::-1]
    own = args[0]
    if func._schema.is_mutable or not isinstance(own, Lazy) or not (form := own.form()):
        return None
    form = _next_form(func, own, form, args[1] if len(args) > 1 else None)
    if form is None or not math.isfinite(form.factor) or not own.is_contiguous():
        return None
    sources = [_source(arg) for arg in args]
    return Computed.of(
        own.table,
        own.shape,
        lambda: func(*(source() for source in sources)),
        is_snapshot=True,
        form=form,
        is_attached=all(arg.is_attached for arg in args if isinstance(arg, Lazy)),
    )


def _compute(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operator on fetched values, and sends back those that it has changed."""
    given = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs
    targets = [
        one.name for one in func._schema.arguments if one.alias_info and one.alias_info.is_write
    ]
    written = {id(leaf) for leaf in tree_leaves([given.get(name) for name in targets])}
    changed: list[tuple[TableView, Tensor]] = []
    originals: dict[int, Lazy] = {}

    def to_plain(own: Lazy) -> Tensor:
        if id(own) not in written:
            is_kept = isinstance(own, Computed) and (own.value is not None or func.is_view)
            return own.own_values() if is_kept and isinstance(own, Computed) else own.fetch()
        if torch.Tag.inplace_view in func.tags:
            raise InvalidError(f"{func} would reshape {own.table.name} in place; clone it first")
        if isinstance(own, TableView):
            changed.append((own, own.read_rows(func.overloadpacket not in _OVERWRITES)))
            plain = own.within(changed[-1][1])
        else:
            assert isinstance(own, Computed)
            plain = own.own_values()
        originals[id(plain)] = own
        return plain

    args, kwargs = tree_map_only(Lazy, to_plain, (tuple(args), kwargs))
    result = func(*args, **kwargs)
    for view, rows in changed:
        view.write_rows(rows)
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


class WholeWeight(torch.autograd.Function):
    """A table's weight as one tensor, whose gradient has all rows."""

    @staticmethod
    def forward(context: Any, weight: Tensor, table: Table) -> Tensor:
        context.table = table
        return TableView.whole(table, is_attached=True)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[None, None]:
        table: Table = context.table

        def add(rows: Tensor) -> None:
            table.native.add_gradient(torch.arange(len(rows), device="cpu"), rows)

        if table.wants_gradient(context.next_functions[0][0]):
            table.check_fits(len(gradient))
            table.note_in_plan(_SLOW)
            rows = gradient.fetch() if isinstance(gradient, Lazy) else gradient.to_dense()
            table.add_gradient(add, rows.cpu().contiguous())
        return None, None
