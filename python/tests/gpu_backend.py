"""Runs the backend's collectives on GPUs, in a group of its own and in a subgroup."""

import os
import sys

import torch
import torch.distributed as dist
from simulation import Simulator

if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    simulator = Simulator(rank) if "--simulated" in sys.argv else None
    device = torch.device("cpu" if simulator else f"cuda:{rank % torch.cuda.device_count()}")
    if not simulator:
        torch.cuda.set_device(device)
    dist.init_process_group("rowferry")
    # Its ranks have other numbers in it, and keep their GPUs.
    last_two = dist.new_group([size - 2, size - 1])

    def own(count, of=rank):
        return torch.arange(count, dtype=torch.float32, device=device) + 100 * of

    for group, ranks in [(None, range(size)), (last_two, range(size - 2, size))]:
        if rank not in ranks:
            continue
        before = simulator and simulator.count("nccl_operations")
        count = len(ranks)
        place = ranks.index(rank)
        total = sum(own(count, other) for other in ranks)
        dist.all_reduce(data := own(count), group=group, async_op=True).wait()
        assert torch.equal(data, total)
        dist.broadcast(data := own(3), ranks[-1], group=group)
        assert torch.equal(data, own(3, ranks[-1]))
        dist.all_gather(parts := [own(2) for _ in ranks], own(2), group=group)
        assert torch.equal(torch.cat(parts), torch.cat([own(2, other) for other in ranks]))
        dist.reduce_scatter(data := own(1), list(own(count).split(1)), group=group)
        assert data == total[place]
        dist.all_to_all_single(data := own(count), own(count), group=group)
        assert data.tolist() == [place + 100 * other for other in ranks]
        if simulator:
            assert simulator.count("nccl_operations") - before >= 5
            assert simulator.count("downloads") == 0
    dist.barrier()
    print("the backend's collectives are right")
