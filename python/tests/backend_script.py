"""An ordinary DDP script, which records what each call gives."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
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


def point_to_point(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    own = torch.arange(3_000_000.0) + rank
    first, second = torch.empty(3_000_000), torch.empty(2, dtype=torch.bfloat16)
    works = [dist.irecv(second, before, tag=1), dist.irecv(first, before)]
    works += [dist.isend(own, after), dist.isend(own[1:3].bfloat16(), after, tag=1)]
    for work in works:
        work.wait()
    yield from [first, second]
    sends = [
        dist.P2POp(dist.isend, own[:2], after),
        dist.P2POp(dist.irecv, data := torch.empty(2), before),
    ]
    for work in dist.batch_isend_irecv(sends):
        work.wait()
    yield data
    if rank == 0:
        yield torch.tensor(dist.recv(data := torch.empty(1), tag=5))
        yield data
        dist.recv_object_list(objects := [None], 1)
        yield torch.tensor(objects[0]["ranks"])
    elif rank == 1:
        dist.send(own[:1], 0, tag=5)
        dist.send_object_list([{"ranks": size}], 0)


def meshes(rank, size):
    for shape, names in [((size,), ("all",)), ((1, size), ("hosts", "ranks"))]:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        for name in names:
            dist.all_reduce(data := torch.tensor([rank + 1.0]), group=mesh[name].get_group())
            yield torch.cat([data, torch.tensor([mesh.get_local_rank(name)])])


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
    if torch.__version__ < "2.16":
        # It does not find a backend by itself.
        import rowferry.torch  # noqa: F401
    for backend in ["rowferry", "gloo"]:
        store, rank, size = next(dist.rendezvous("env://"))
        dist.init_process_group(
            backend, store=dist.PrefixStore(backend, store), rank=rank, world_size=size
        )
        assert dist.get_backend() == backend
        results = [list(collectives(rank, size)), training(rank)]
        results += [list(point_to_point(rank, size)), list(meshes(rank, size))]
        torch.save(results, f"{sys.argv[1]}/{backend}-{rank}.pt")
        dist.destroy_process_group()
