"""Many tables, looked up in one call."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._errors import InvalidError
from ._modules import EmbeddingBag, Unsized
from ._tables.forward import TableForward, Uncompiled
from ._tables.lookup import look_up
from ._tables.requests import Request, Shape, are_side_by_side, shape_of


class KeyedRows:
    """The rows of each feature, from an `EmbeddingCollection`. They share one tensor."""

    def __init__(
        self, keys: list[str], joined: Tensor, shapes: list[Shape], widths: list[int]
    ) -> None:
        self._keys = keys
        self._joined = joined
        self._shapes = shapes
        self._widths = widths
        self._parts: dict[str, Tensor] | None = None

    def keys(self) -> list[str]:
        """The features, in the collection's order."""
        return list(self._keys)

    def length_per_key(self) -> list[int]:
        """The width of each feature's rows."""
        return list(self._widths)

    def values(self) -> Tensor:
        """All features' rows side by side, as from `torch.cat(…, dim=-1)`, but with no copy."""
        if not are_side_by_side(self._shapes):
            shapes = {key: list(shape) for key, shape in zip(self._keys, self._shapes, strict=True)}
            raise InvalidError(
                f"values() needs as many rows of each feature, but they have {shapes}; take each "
                "by its name, or put those of different shapes in separate collections"
            )
        return self._joined

    def to_dict(self) -> dict[str, Tensor]:
        """Each feature's rows, in the shape that its module would return."""
        return dict(self._split())

    def _split(self) -> dict[str, Tensor]:
        if self._parts is None:
            if are_side_by_side(self._shapes):
                parts = list(self._joined.split(self._widths, dim=-1))
            else:
                shapes = [(*shape, w) for shape, w in zip(self._shapes, self._widths, strict=True)]
                flat = self._joined.split([math.prod(shape) for shape in shapes])
                parts = [part.view(shape) for part, shape in zip(flat, shapes, strict=True)]
            self._parts = dict(zip(self._keys, parts, strict=True))
        return self._parts

    def __getitem__(self, key: str) -> Tensor:
        """One feature's rows."""
        return self._split()[key]

    def __iter__(self) -> Iterator[str]:
        """The features."""
        return iter(self._keys)

    def __repr__(self) -> str:
        return f"KeyedRows({self._keys})"


class EmbeddingCollection(nn.Module):
    """Embeddings, pooled or not, that are looked up together at the cost of one.

    `tables` has a module for each name, and that name is also its feature. `features` may give a
    table other features in its place, which then share its rows. Call the collection with a dict
    that has, for each feature, the ids or a tuple of its module's arguments, or with TorchRec's
    `KeyedJaggedTensor`, whose weights count only with `is_weighted`, as in TorchRec. It also works
    without `distribute`, and with modules that stay dense.
    """

    def __init__(
        self,
        tables: Mapping[str, nn.Module],
        *,
        features: Mapping[str, Sequence[str]] | None = None,
        is_weighted: bool = False,
    ) -> None:
        super().__init__()
        self._is_weighted = is_weighted
        features = features or {}
        if not isinstance(tables, Mapping | nn.ModuleDict) or not tables:
            raise InvalidError("tables must be a dict from names to embeddings, with at least one")
        for name, own in features.items():
            if name not in tables or isinstance(own, str) or not own:
                raise InvalidError(
                    f"features has {name!r}: {own!r}; give it the name of one of the tables, with "
                    "a list of that table's features"
                )
        # The table of each feature.
        self._features: dict[str, str] = {}
        for name, module in tables.items():
            if not isinstance(module, nn.Embedding | nn.EmbeddingBag | Unsized):
                raise InvalidError(
                    f"{name!r} is a {type(module).__name__}; a collection takes the Embedding and "
                    "EmbeddingBag of torch.nn and of rowferry"
                )
            if not isinstance(name, str) or not name or "." in name or hasattr(self, name):
                raise InvalidError(
                    f"torch cannot name a module {name!r}; name the table otherwise, and pass "
                    f"features={{that name: [{name!r}]}}"
                )
            if is_weighted and getattr(module, "mode", "sum") != "sum":
                raise InvalidError(f'{name!r} cannot take weights, since its mode is not "sum"')
            self.add_module(name, module)
            for feature in features.get(name, [name]):
                if feature in self._features:
                    raise InvalidError(f"the feature {feature!r} is given twice; it has one table")
                self._features[feature] = name

    def __getitem__(self, name: str) -> nn.Module:
        """The module of one table."""
        module = self._modules[name]
        assert module is not None
        return module

    def forward(self, features: Any) -> KeyedRows:
        """Looks up all features. Other keys of `features` are ignored."""
        calls = self._calls(features)
        requests = {}
        for key, (module, arguments) in calls.items():
            forward = module.forward
            request = forward.request(*arguments) if isinstance(forward, TableForward) else None
            if request is not None:
                requests[key] = request
        if len(requests) == len(calls):
            return _rows_of(requests)

        found = _rows_of(requests).to_dict() if requests else {}
        parts = [found[key] if key in found else _call_alone(*call) for key, call in calls.items()]
        shapes = [tuple(part.shape[:-1]) for part in parts]
        joined = torch.cat(parts if are_side_by_side(shapes) else [p.flatten() for p in parts], -1)
        return KeyedRows(list(calls), joined, shapes, [part.shape[-1] for part in parts])

    def _calls(self, features: Any) -> dict[str, tuple[nn.Module, tuple[Any, ...]]]:
        """The module of each feature, with its arguments."""
        is_jagged = hasattr(features, "length_per_key")
        if not is_jagged and not hasattr(features, "keys"):
            raise InvalidError(
                "a collection takes a dict of its features' ids or a KeyedJaggedTensor, not a "
                f"{type(features).__name__}"
            )
        given = _split_jagged(features, self._is_weighted) if is_jagged else features
        calls = {}
        for key, name in self._features.items():
            if key not in given:
                raise InvalidError(f"the feature {key!r} is missing from {list(given.keys())}")
            module = self[name]
            own = given[key]
            if is_jagged and isinstance(module, nn.EmbeddingBag | EmbeddingBag):
                ids, offsets, weights = own
                own = ids, offsets if module.include_last_offset else offsets[:-1], weights
            elif is_jagged:
                own = own[0]
            if isinstance(own, tuple | list) and not 1 <= len(own) <= 3:
                raise InvalidError(
                    f"the feature {key!r} has a list of {len(own)}; pass a tensor of ids, or for "
                    "bags (ids, offsets) or (ids, offsets, weights)"
                )
            calls[key] = module, tuple(own) if isinstance(own, tuple | list) else (own,)
        return calls


def _call_alone(module: Any, arguments: tuple[Any, ...]) -> Tensor:
    if not isinstance(module.forward, Uncompiled):
        # Ids may stay on the CPU for the tables' sake, and a dense weight needs them beside it.
        device = module.weight.device
        arguments = tuple(one.to(device) if isinstance(one, Tensor) else one for one in arguments)
    rows: Tensor = module(*arguments)
    return rows


def _rows_of(requests: dict[str, Request]) -> KeyedRows:
    shapes = [shape_of(request.ids, request.bags) for request in requests.values()]
    widths = [request.table.width for request in requests.values()]
    return KeyedRows(list(requests), look_up(list(requests.values())), shapes, widths)


def _split_jagged(
    jagged: Any, is_weighted: bool
) -> dict[str, tuple[Tensor, Tensor, Tensor | None]]:
    """Each key's ids, offsets with the last one, and weights."""
    if jagged.variable_stride_per_key():
        raise InvalidError(
            "this KeyedJaggedTensor has a batch size for each key; pass a dict with each feature's "
            "(ids, offsets) in its place"
        )
    keys = jagged.keys()
    counts = jagged.length_per_key()
    ids = jagged.values().split(counts)
    ends = jagged.lengths().view(len(keys), jagged.stride()).cumsum(1)
    offsets = functional.pad(ends, (1, 0)).unbind()
    joined_weights = jagged.weights_or_none() if is_weighted else None
    if is_weighted and joined_weights is None:
        raise InvalidError("this KeyedJaggedTensor has no weights; add them, or drop is_weighted")
    weights = [None] * len(keys) if joined_weights is None else joined_weights.split(counts)
    return {key: (ids[at], offsets[at], weights[at]) for at, key in enumerate(keys)}
