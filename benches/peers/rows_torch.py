"""Pulls rows and pushes Adagrad gradients with PyTorch, as `rowferry bench rows` does.

A step has 4096 x 26 ids, drawn from a Zipf(1.05) law over the table and scattered by a permutation.
The table is an nn.Embedding(sparse=True). Prints one JSON line.

  local  the table is in this process
  rpc    it is in a server process, over TCP; only distinct ids and merged gradients travel
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
from torch import Tensor
from torch.distributed import rpc
from torch.multiprocessing.spawn import spawn

IDS_PER_STEP = 4096 * 26
ZIPF_EXPONENT = 1.05
WARM_UP = 3

table: torch.nn.Embedding
optimizer: torch.optim.Optimizer


def create_table(rows: int, dim: int) -> None:
    global table, optimizer
    table = torch.nn.Embedding(rows, dim, sparse=True, _weight=torch.zeros(rows, dim))
    optimizer = torch.optim.Adagrad(table.parameters(), lr=0.01, eps=1e-8)


def local_step(ids: Tensor, gradient: Tensor) -> None:
    table(ids).backward(gradient)
    optimizer.step()
    optimizer.zero_grad()


def pull(ids: Tensor) -> Tensor:
    with torch.no_grad():
        rows: Tensor = table(ids)
    return rows


def push(ids: Tensor, gradient: Tensor) -> None:
    shape = table.weight.shape
    table.weight.grad = torch.sparse_coo_tensor(ids[None], gradient, shape, check_invariants=False)
    optimizer.step()


def remote_pull(ids: Tensor) -> Tensor:
    rows: Tensor = rpc.rpc_sync("server", pull, (ids,))
    return rows


def remote_step(ids: Tensor, gradient: Tensor) -> None:
    distinct, index = torch.unique(ids, return_inverse=True)
    remote_pull(distinct).index_select(0, index)
    merged = torch.zeros(len(distinct), gradient.shape[1]).index_add_(0, index, gradient)
    rpc.rpc_sync("server", push, (distinct, merged))


def measure(
    arguments: argparse.Namespace,
    step: Callable[[Tensor, Tensor], None],
    read: Callable[[Tensor], Tensor],
) -> None:
    random = np.random.default_rng(0)
    cdf = np.cumsum(np.arange(1, arguments.rows + 1, dtype=np.float64) ** -ZIPF_EXPONENT)
    draws = random.random((WARM_UP + arguments.steps, IDS_PER_STEP)) * cdf[-1]
    scattered = random.permutation(arguments.rows)[np.searchsorted(cdf, draws)]
    # A tensor for each batch, because RPC sends the whole storage behind a view.
    batches = [torch.tensor(ids) for ids in scattered]
    gradient = torch.from_numpy(random.standard_normal((IDS_PER_STEP, arguments.dim), np.float32))
    seconds = []
    for ids in batches:
        start = time.perf_counter()
        step(ids, gradient)
        seconds.append(time.perf_counter() - start)
    if not read(batches[-1]).any(1).all():
        raise SystemExit("rows were not updated")
    print(json.dumps({"step_ms": median(seconds[WARM_UP:]) * 1e3}), flush=True)


def run_rank(rank: int, arguments: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(arguments.threads)
    if rank == 0:
        create_table(arguments.rows, arguments.dim)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{folder}/store",
        num_worker_threads=2,
        rpc_timeout=300,
        _transports=["uv"],
        _channels=["basic"],
    )
    rpc.init_rpc(["server", "worker"][rank], rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 1:
        measure(arguments, remote_step, remote_pull)
    rpc.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("place", choices=["local", "rpc"])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--threads", type=int, default=1, help="compute threads of each process")
    arguments = parser.parse_args()
    if arguments.place == "local":
        torch.set_num_threads(arguments.threads)
        create_table(arguments.rows, arguments.dim)
        measure(arguments, local_step, pull)
        return
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        spawn(run_rank, (arguments, folder), 2)


if __name__ == "__main__":
    main()
