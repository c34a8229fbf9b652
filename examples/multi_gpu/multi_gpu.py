"""Hybrid training with one rank a GPU: rows stay on the host, and dense gradients go by NCCL.

rowferry run -n 2 -- python examples/multi_gpu/multi_gpu.py
"""

import torch
from torch import nn

import rowferry.torch as rf


def main() -> None:
    job = rf.init()
    if job.device.type == "cpu":
        print(f"rank {job.rank} has no GPU, and runs on the CPU")
    else:
        print(f"rank {job.rank} runs on {job.device}")

    torch.manual_seed(0)
    model = nn.Sequential(
        rf.EmbeddingBag(16, mode="sum"), nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    model.to(job.device)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=1e-6)
    rf.distribute(model, optimizer)

    for step in range(1, 101):
        # The servers need the ids on the host, so they stay there. The rows arrive on the GPU.
        ids = torch.randint(200, (480, 3))[job.rank :: job.size]
        targets = (ids % 2).sum(1, keepdim=True).float().to(job.device)
        loss = nn.functional.mse_loss(model(ids), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            mean = job.allreduce(loss.detach(), op="mean")
            if job.rank == 0:
                print(f"step {step}: loss {mean:.4f}")


if __name__ == "__main__":
    main()
