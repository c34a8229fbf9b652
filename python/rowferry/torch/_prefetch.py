"""Announces the ids that tables will be called with: by hand, or a batch ahead of a loop."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from .._errors import InvalidError, RangeError
from ._collection import EmbeddingCollection
from ._modules import Unsized
from ._tables.proxies import TableParameter
from ._tables.requests import Request, check_ids, flat_ids, on_host

Batch = TypeVar("Batch")
# For a module its ids or a list of them, and for a collection its input.
Ids = Mapping[nn.Module, Any]


def requests_of(ids: Ids, takes_dense: bool) -> list[Request]:
    """With `takes_dense`, an embedding that has stayed dense is passed over."""
    if not isinstance(ids, Mapping):
        raise InvalidError(
            f"ids to prefetch must be a dict from modules to their ids, not a {type(ids).__name__}"
        )
    requests = []
    for given, own in ids.items():
        module = getattr(given, "_orig_mod", given)
        if isinstance(module, EmbeddingCollection):
            calls = [(member, inputs[0]) for member, inputs in module._calls(own).values()]
        elif isinstance(getattr(module, "weight", None), TableParameter):
            calls = [(module, one) for one in ([own] if isinstance(own, Tensor) else own)]
        elif takes_dense and isinstance(module, nn.Embedding | nn.EmbeddingBag | Unsized):
            calls = []
        else:
            raise InvalidError(
                f"ids to prefetch are for a {type(module).__name__} that is no table; their keys "
                "are the modules that rf.distribute has moved to the servers, or collections"
            )
        for member, batch in calls:
            if isinstance(weight := member.weight, TableParameter):
                check_ids(batch)
                requests.append(Request(weight.table, batch))
    return requests


def announce(requests: list[Request]) -> None:
    for table, ids, *_ in on_host(requests):
        table.job.prefetch(table.native, flat_ids(ids))


class Batches(Generic[Batch]):
    """A loader's batches. When the loop gets one, the ids of the next have been announced."""

    def __init__(self, loader: Iterable[Batch], ids: Callable[[Batch], Ids]) -> None:
        if not callable(ids):
            raise InvalidError(
                f"ids is a {type(ids).__name__}; pass a function from a batch to {{module: ids}}"
            )
        self._loader = loader
        self._ids = ids

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self._loader)
        try:
            current = next(batches)
        except StopIteration:
            return
        sample = self._announce(current)
        while True:
            before = None if sample is None else sample.clone()
            try:
                upcoming = next(batches)
            except Exception as error:
                # The loop gets every batch that it would have got from the loader itself.
                yield current
                if isinstance(error, StopIteration):
                    return
                raise
            if sample is not None and before is not None and not torch.equal(sample, before):
                raise InvalidError(
                    "the loader has overwritten a batch with the next, which job.batches reads "
                    "one step early; have it yield new tensors, or clones"
                )
            sample = self._announce(upcoming)
            yield current
            current = upcoming

    def _announce(self, batch: Batch) -> Tensor | None:
        """Returns some of its ids, which show whether the loader uses its memory again."""
        requests = requests_of(self._ids(batch), takes_dense=True)
        # The look-up itself raises this, at its own step.
        with contextlib.suppress(RangeError):
            announce(requests)
        return next((request.ids for request in requests if request.ids.is_cpu), None)
