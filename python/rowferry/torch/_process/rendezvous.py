"""Brings ranks together through a store of torch's.

A store can outlive the ranks, as torchrun's does in a restart, and no counter is the same on all of
them. So each process draws a random name, and trusts only what is written under that name.
"""

import os
import secrets
import time
from collections.abc import Iterator

from torch._C._distributed_c10d import Store

from ... import _native
from ..._errors import StalledError

_LONGEST_PAUSE = 0.1


def meet(joining: _native.Joining, store: Store, rank: int, size: int, timeout: float) -> None:
    """Lets rank 0 tell the others where it listens. It must keep `store` until all have joined."""
    if rank == 0:
        _host(joining, store, size, timeout)
    else:
        joining.accept(rank, size, _request_credentials(store, rank, timeout))


def network_id() -> str:
    """Equal for processes that reach each other on loopback."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read().strip() + os.readlink("/proc/self/ns/net")


def polls(timeout: float) -> Iterator[None]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) <= timeout:
        yield
        time.sleep(min(0.001 + waited / 10, _LONGEST_PAUSE))


def _host(joining: _native.Joining, store: Store, size: int, timeout: float) -> None:
    name = secrets.token_hex()
    store.set("rowferry/host", name)
    keys = {rank: f"rowferry/{name}/{rank}" for rank in range(1, size)}
    for _ in polls(timeout):
        if not keys or store.check(list(keys.values())):
            peers = [store.get(key).decode().split() for key in keys.values()]
            credentials = joining.host(size, {network for _, network in peers} <= {network_id()})
            for peer, _ in peers:
                store.set(f"rowferry/{peer}", credentials)
            return
    missing = [rank for rank, key in keys.items() if not store.check([key])]
    raise StalledError(f"ranks {missing} did not join within {timeout:g} s; read their output")


def _request_credentials(store: Store, rank: int, timeout: float) -> str:
    name = secrets.token_hex()
    asked = None
    for _ in polls(timeout):
        if store.check([f"rowferry/{name}"]):
            return store.get(f"rowferry/{name}").decode()
        # The first host found may be one of an earlier attempt, which will never answer.
        if store.check(["rowferry/host"]) and (host := store.get("rowferry/host")) != asked:
            store.set(f"rowferry/{host.decode()}/{rank}", f"{name} {network_id()}")
            asked = host
    raise StalledError(f"rank 0 did not gather the ranks within {timeout:g} s; read its output")
