"""Trains a model of ranking_workload.py with TorchRec, as one rank under torchrun.

The tables are built on the meta device, and sharded table-wise over Gloo. FBGEMM applies Adagrad to
their rows during backward, with its bounds checks off.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from ranking_workload import INITIAL_SUM, NAMES, RATE, Dense, Workload, make_parser
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.streamable import Pipelineable

CPU = torch.device("cpu")


@dataclass
class JaggedBatch(Pipelineable):  # type: ignore[misc]
    numbers: Tensor
    ids: KeyedJaggedTensor
    clicks: Tensor

    def to(self, device: torch.device, non_blocking: bool = False) -> "JaggedBatch":
        return self

    def record_stream(self, stream: torch.Stream) -> None:
        pass


class Top(nn.Module):
    """The pipeline traces the model, but leaves a module with no tables whole."""

    def __init__(self, dense: Dense) -> None:
        super().__init__()
        self.dense = dense

    def forward(self, numbers: Tensor, rows: KeyedTensor) -> Tensor:
        # This runs while the rows travel.
        bottom = self.dense.start(numbers)
        return self.dense.finish(bottom, [rows.values()], rows.keys())


class Model(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(work.rows, work.width, it, feature_names=[it]) for it in NAMES]
        self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.top = Top(work.dense)

    def forward(self, batch: JaggedBatch) -> tuple[Tensor, Tensor]:
        logits = self.top(batch.numbers, self.tables(batch.ids))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.clicks)
        return loss, loss.detach()


def shard(work: Workload) -> DistributedModelParallel:
    model = Model(work)
    settings = {"lr": RATE, "eps": 1e-10}
    apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), settings)
    sharders = [EmbeddingBagCollectionSharder({"bounds_check_mode": BoundsCheckMode.NONE})]
    whole = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    topology = Topology(dist.get_world_size(), "cpu")
    planner = EmbeddingShardingPlanner(
        topology, work.batch, constraints=dict.fromkeys(NAMES, whole)
    )
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    sharded = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)

    state = sharded.state_dict()
    for name, rows in zip(NAMES, work.initial_rows(), strict=True):
        for part in state[f"tables.embedding_bags.{name}.weight"].local_shards():
            part.tensor.copy_(rows)
    for sums in sharded.fused_optimizer.state.values():
        for part in (part for value in sums.values() for part in value.local_shards()):
            part.tensor.fill_(INITIAL_SUM)
    return sharded


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--pipeline", action="store_true", help="send the next batch's ids early")
    arguments = parser.parse_args()
    work = Workload(arguments)
    lengths = torch.full([len(NAMES) * work.batch], work.bag, dtype=torch.int32)
    batches = [
        JaggedBatch(
            numbers, KeyedJaggedTensor(NAMES, ids.flatten(), lengths=lengths).sync(), clicks
        )
        for numbers, ids, clicks in work.batches()
    ]
    model = shard(work)
    optimizer = torch.optim.Adagrad(
        work.dense.parameters(), lr=RATE, initial_accumulator_value=INITIAL_SUM
    )
    pipeline = TrainPipelineSparseDist(model, optimizer, CPU)
    remaining = iter(batches)
    for _ in work.timed_steps():
        if arguments.pipeline:
            loss = pipeline.progress(remaining)
        else:
            loss, _ = model(next(remaining))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    work.report(loss)


if __name__ == "__main__":
    main()
