"""Reads rows from running servers."""

import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._errors import InvalidError


class Reader:
    """A read-only client of `rowferry serve`, which never holds a training step up.

    `addresses` are all the servers as `HOST:PORT`, in the order in which jobs list them. `token`
    may be the read-only one. `tls_ca` is the PEM file of the authority that signed for the servers.
    """

    __module__ = "rowferry"

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
    ) -> None:
        listed = addresses.split(",") if isinstance(addresses, str) else addresses
        self._addresses = [address.strip() for address in listed]
        self._token = token
        self._tls_ca = None if tls_ca is None else os.fspath(tls_ca)
        self._clients: dict[int, _native.Reader] = {}
        self._client()

    def _client(self) -> _native.Reader:
        """A forked process has none of its parent's threads, so it connects for itself."""
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = _native.Reader(self._addresses, self._token, self._tls_ca)
        return self._clients[os.getpid()]

    def lookup(self, table: str, ids: ArrayLike) -> NDArray[np.float32]:
        """A row for each id, in the shape of `ids` with one more axis.

        An id with no row reads as its initial value. A negative id is the one with its 64 bits.
        """
        array = _as_ids(ids)
        rows = np.frombuffer(self._client().lookup(table, array.tobytes()), np.float32)
        return rows.reshape(*array.shape, self._client().width(table))

    def __repr__(self) -> str:
        return f"Reader({self._addresses})"


def _as_ids(ids: ArrayLike) -> NDArray[np.uint64]:
    # numpy would round a list of both small and huge integers to floats.
    array = np.asarray(ids, dtype=None if hasattr(ids, "__array__") else object)
    if array.dtype.kind in "iu" or not array.size:
        return array.astype(np.uint64)
    for one in array.flat:
        if not isinstance(one, int | np.integer) or not -(2**63) <= int(one) < 2**64:
            raise InvalidError(f"ids must be 64-bit integers, and one is {one!r}")
    return np.array([int(one) % 2**64 for one in array.flat], np.uint64).reshape(array.shape)
