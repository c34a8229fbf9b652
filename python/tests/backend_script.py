"""An ordinary DDP script, which records what each call gives. It does not import rowferry."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def collectives(rank, size):
    def own(*shape, dtype=torch.float32):
        return (torch.arange(torch.Size(shape).numel()).view(shape) % 5 + rank).to(dtype)

    for op in ["SUM", "MIN", "MAX", "PRODUCT"]:
        for dtype in [torch.float32, torch.float16, torch.int64, torch.uint8]:
            dist.all_reduce(data := own(2, 3, dtype=dtype), getattr(dist.ReduceOp, op))
            yield data
    dist.all_reduce(data := own(300_000), async_op=True).wait()
    yield data
    dist.all_reduce(data := own(3, 2).to_sparse(1))
    yield data.to_dense()
    dist.broadcast(data := own(3, dtype=torch.bool), 1)
    yield data
    dist.reduce(data := own(3), 1)
    yield data if rank == 1 else None
    dist.all_gather(parts := [own(2) for _ in range(size)], own(2))
    yield parts
    dist.all_gather_into_tensor(data := own(2 * size, 2), own(2, 2))
    yield data
    dist.gather(own(2), parts := [own(2) for _ in range(size)] if rank == 1 else None, 1)
    yield parts
    dist.scatter(data := own(2), [own(2) * n for n in range(size)] if rank == 1 else None, 1)
    yield data
    dist.reduce_scatter_tensor(data := own(2), own(2 * size))
    yield data
    dist.all_to_all_single(data := own(2 * size), own(2 * size))
    yield data
    dist.all_to_all_single(data := own(3 * rank), own(3), [rank] * size, [0, 1, 2])
    yield data
    dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
    yield torch.tensor([len(found["rank"]) for found in objects])
    dist.barrier()
    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(data := own(2), group=pair)
        yield data


def training(rank):
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.BatchNorm1d(4), nn.Linear(4, 1))
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        wrapped(torch.randint(9, (6,))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


if __name__ == "__main__":
    for backend in ["rowferry", "gloo"]:
        store, rank, size = next(dist.rendezvous("env://"))
        dist.init_process_group(
            backend, store=dist.PrefixStore(backend, store), rank=rank, world_size=size
        )
        assert dist.get_backend() == backend
        results = [list(collectives(rank, size)), training(rank)]
        torch.save(results, f"{sys.argv[1]}/{backend}-{rank}.pt")
        dist.destroy_process_group()
