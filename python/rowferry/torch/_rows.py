"""Working with a table's rows outside training, and making ids of strings."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import _native
from .._errors import InvalidError
from ._comm.collectives import from_bytes
from ._job import current
from ._tables import claims, download
from ._tables.lookup import embedding
from ._tables.proxies import TableParameter
from ._tables.requests import flat_ids


class Table:
    """The rows of one embedding, from `table`. Only `drop` is a collective call."""

    def __init__(self, module: nn.Module) -> None:
        weight = getattr(module, "weight", None)
        if not isinstance(weight, TableParameter):
            raise InvalidError(
                f"this {type(module).__name__} is no table; job.plan says why an embedding stays "
                "dense, and rf.distribute(…, tables=[module]) moves it"
            )
        self._table = weight.table
        self._claim = claims.claim(weight.table)

    def __repr__(self) -> str:
        return f"Table({self._table.name!r})"

    @torch.no_grad()
    def lookup(self, ids: Tensor) -> Tensor:
        """A row for each id, with no gradient and no pooling."""
        return embedding(self._table, _as_ids(ids))

    def set(self, ids: Tensor, rows: Tensor) -> None:
        """Gives each id its row, and fresh optimizer state. Of repeated ids, the last counts.

        It acts at once, so put a `job.barrier()` between it and the other ranks' reads.
        """
        table = self._table
        ids = _as_ids(ids)
        rows = torch.as_tensor(rows).detach()
        if rows.shape != (*ids.shape, table.width):
            raise InvalidError(
                f"{table.name} needs rows of shape {[*ids.shape, table.width]} for these ids, not "
                f"{list(rows.shape)}"
            )
        values = download.empty_rows(ids.numel(), table.width).copy_(rows.reshape(-1, table.width))
        table.before_edit()
        table.native.set(flat_ids(ids), values, False)

    def delete(self, ids: Tensor) -> None:
        """Forgets rows, whose ids then read as the initialiser. It acts at once, like `set`."""
        self._table.before_edit()
        self._table.native.delete(flat_ids(_as_ids(ids)))

    def scan(self, chunk: int = 65536) -> Iterator[tuple[Tensor, Tensor]]:
        """The ids and the rows that are stored, at most `chunk` at a time and in no order."""
        if chunk < 1:
            raise InvalidError(f"chunk is {chunk}, but must be at least 1")
        self._table.check_exists()
        pages = download.stored_rows(self._table.native, self._table.width)
        return (
            pair
            for ids, rows in pages
            for pair in zip(ids.split(chunk), rows.split(chunk), strict=True)
        )

    def top_k(
        self, queries: Tensor, k: int, *, metric: Literal["dot", "cosine"] = "dot"
    ) -> tuple[Tensor, Tensor]:
        """The scores and the ids of the `k` best rows for each query, as `torch.topk` orders them.

        The shards search all rows of a sized table, and the stored ones of any other. Of equal
        scores the lower id comes first, and a table with fewer than `k` rows gives all that it has.
        """
        table = self._table
        table.check_exists()
        queries = torch.as_tensor(queries).detach()
        if metric not in ("dot", "cosine") or k < 1:
            raise InvalidError(
                f'top_k needs a k of 1 or more and "dot" or "cosine", not {k} and {metric!r}'
            )
        if queries.shape[-1:] != (table.width,):
            raise InvalidError(
                f"{table.name} has rows of {table.width} values, but the queries have shape "
                f"{list(queries.shape)}"
            )
        flat = queries.reshape(-1, table.width)
        values = download.empty_rows(*flat.shape).copy_(flat)
        ids, scores = table.native.top_k(values, k, metric == "cosine")
        shape = *queries.shape[:-1], len(ids) // 8 // len(flat) if len(flat) else k
        return (
            from_bytes(scores, torch.float32).view(shape).to(queries.device),
            from_bytes(ids, torch.int64).view(shape).to(queries.device),
        )

    def drop(self) -> None:
        """Removes the table, also from running servers. All ranks must call this."""
        table = self._table
        table.before_edit()
        for hook in current().optimizer_hooks.values():
            hook.discard_held()
        table.native.remove()
        table.end = "was dropped; take its module out of the model, or distribute another"
        table.gradient.discard()


def table(module: nn.Module) -> Table:
    """The rows of an embedding that `distribute` has made a table."""
    return Table(module)


def _as_ids(ids: Any) -> Tensor:
    return torch.as_tensor(
        ids, dtype=torch.int64 if isinstance(ids, list | tuple | range) and not ids else None
    )


def ids(strings: Any, *, buckets: int | None = None) -> Tensor:
    """An int64 id for a string, or for each in an array or in nested lists of them.

    It is the XXH3-64 of the string's UTF-8, and so the same in every process and release. With
    `buckets`, it is that modulo their number, which suits a sized table.
    """
    if buckets is not None and buckets < 1:
        raise InvalidError(f"buckets is {buckets}, but must be at least 1")
    flat = [strings.tolist() if hasattr(strings, "tolist") else strings]
    shape = []
    while flat and all(
        isinstance(item, list | tuple) and len(item) == len(flat[0]) for item in flat
    ):
        shape.append(len(flat[0]))
        flat = [item for items in flat for item in items]
    try:
        hashes = from_bytes(_native.hash_strings(flat), torch.int64).view(shape)
    except (TypeError, UnicodeError) as error:
        raise InvalidError(
            f"rf.ids takes strings, in lists of equal length ({error}); convert other values with "
            "str(), and fill in missing ones"
        ) from error
    return hashes if buckets is None else hashes % buckets
