"""Makes the job torch's default process group, which is where other libraries look for the ranks.

The group's collectives are the job's own. So they take its route, also on GPUs, fail when it
fails, and are checked against the calls of a step.
"""

import json
import os
import socket
import sys
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store, TCPStore

from . import _backend
from ._comm.collectives import Collectives
from ._process.rendezvous import network_id

_stores: list[Store] = []
_made: list[dist.ProcessGroup | None] = []


def keep_alive(store: Store) -> None:
    """Other ranks may still read a store that this one hosts, or reach it again for a new group."""
    _stores.append(store)


def make(collectives: Collectives, timeout: timedelta) -> None:
    rank, size, local_rank = collectives.native.identity
    store = new_store(collectives, timeout)
    hook = sys.excepthook
    with _backend.running_on(collectives.native):
        dist.init_process_group(
            _backend.NAME, store=store, rank=rank, world_size=size, timeout=timeout
        )
    _made.append(dist.group.WORLD)
    # torch's hook holds the traceback back until ours has ended the job, and this process with it.
    sys.excepthook = hook
    if size > 1:
        # Accelerate picks its GPU by this, and mpirun and srun do not set it.
        os.environ.setdefault("LOCAL_RANK", str(local_rank))


def destroy() -> None:
    """Once the job has finished, libraries must take this process to be alone."""
    if _made and _made.pop() is dist.group.WORLD:
        dist.destroy_process_group()


def new_store(collectives: Collectives, timeout: timedelta) -> Store:
    """An empty store that all ranks share, for the groups that a script makes later."""
    if collectives.size == 1:
        return HashStore()
    networks = collectives.allgather_bytes(network_id().encode(), "rf.init")
    if collectives.rank == 0:
        is_one_host = all(other == networks[0] for other in networks)
        host = "127.0.0.1" if is_one_host else collectives.native.outward_address()
        # Left to itself, a store listens on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        store = TCPStore(
            host,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        collectives.allgather_bytes(json.dumps([host, port]).encode(), "rf.init")
    else:
        host, port = json.loads(collectives.allgather_bytes(b"", "rf.init")[0])
        store = TCPStore(host, port, timeout=timeout)
    keep_alive(store)
    return store
