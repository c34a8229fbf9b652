"""DeepFM in plain PyTorch on the CPU: the peer of `rowferry train`. Prints one JSON line.

It reads Criteo's layout (a label, 13 counts and 26 ids) and holds out the last tenth of the rows.
Under torchrun it is one rank of a DistributedDataParallel job. Its examples per second leave out
reading the log and building the vocabulary.
"""

import argparse
import json
import os
import time

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from sklearn.metrics import log_loss, roc_auc_score
from torch import Tensor, nn

COUNT_COLUMNS = [f"I{number}" for number in range(1, 14)]
ID_COLUMNS = [f"C{number}" for number in range(1, 27)]
ADAGRAD_RATE = 0.02
ADAM_RATE = 0.001


class DeepFM(nn.Module):
    def __init__(self, height: int, fields: int, dim: int, hidden: list[int]) -> None:
        super().__init__()
        self.table = nn.Embedding(height, dim + 1, sparse=True)  # column 0 is the linear term
        nn.init.normal_(self.table.weight, std=0.01)
        widths = [fields * dim, *hidden]
        layers: list[nn.Module] = []
        for inputs, outputs in zip(widths, hidden, strict=False):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        self.mlp = nn.Sequential(*layers, nn.Linear(widths[-1], 1))

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.table(ids)
        linear, vectors = rows.split([1, rows.shape[2] - 1], 2)
        vectors = vectors.contiguous()
        pairs = 0.5 * (vectors.sum(1).square().sum(1) - (vectors * vectors).sum((1, 2)))
        logits: Tensor = linear.sum((1, 2)) + pairs + self.mlp(vectors.flatten(1)).squeeze(1)
        return logits


def bucket(column: pd.Series) -> pd.Series:
    """Turns x into the token sign(x) * floor(ln(1 + |x|)^2). A missing value is its own token."""
    codes, texts = pd.factorize(column)
    values = np.array([float(text or "nan") for text in texts])
    tokens = np.sign(values) * np.floor(np.log1p(abs(values)) ** 2)
    return pd.Series(np.nan_to_num(tokens, nan=1e9)[codes])


def training_rows(rows: int) -> int:
    return rows - rows // 10


def read_log(path: str) -> tuple[Tensor, Tensor, int]:
    """Returns the ids as [rows, fields], the labels, and the height of the table."""
    names = ["label", *COUNT_COLUMNS, *ID_COLUMNS]
    log = pd.read_csv(path, sep="\t", names=names, dtype=str, keep_default_na=False)
    labels = (log.pop("label") == "1").to_numpy(np.float32)
    fields = []
    height = 0
    for name, column in log.items():
        codes, tokens = pd.factorize(bucket(column) if name in COUNT_COLUMNS else column)
        # The tokens of a field that training never sees share its first row.
        seen = np.bincount(codes[: training_rows(len(log))], minlength=len(tokens)) > 0
        fields.append((height + np.where(seen, np.cumsum(seen), 0))[codes])
        height += 1 + int(seen.sum())
    return torch.from_numpy(np.stack(fields, 1)), torch.from_numpy(labels), height


def train(model: DeepFM, ids: Tensor, labels: Tensor, batch_size: int, seed: int) -> float:
    """Runs one epoch, and returns the seconds that it took."""
    optimizers = [
        torch.optim.Adagrad(model.table.parameters(), lr=ADAGRAD_RATE),
        torch.optim.Adam(model.mlp.parameters(), lr=ADAM_RATE),
    ]
    network: nn.Module = model
    rank = 0
    ranks = 1
    if dist.is_initialized():
        network = nn.parallel.DistributedDataParallel(model)
        rank = dist.get_rank()
        ranks = dist.get_world_size()

    start = time.perf_counter()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    for batch in torch.split(order, batch_size):
        if len(batch) < ranks:
            continue
        share = batch[rank::ranks]  # the global batches do not depend on the number of ranks
        loss = nn.functional.binary_cross_entropy_with_logits(
            network(ids[share]), labels[share], reduction="sum"
        )
        torch.autograd.backward(loss * ranks / len(batch))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return time.perf_counter() - start


def evaluate(model: DeepFM, ids: Tensor, labels: Tensor) -> dict[str, float]:
    with torch.no_grad():
        scores = torch.cat([model(batch) for batch in torch.split(ids, 4096)]).double().sigmoid()
    return {"auc": roc_auc_score(labels, scores), "logloss": log_loss(labels, scores)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--hidden", default="400,400")
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--batch", type=int, default=256, help="examples a step, over all ranks")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1, help="threads of each rank")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(arguments.seed)
    torch.sparse.check_sparse_tensor_invariants.disable()

    # Every rank reads everything, so that all agree on the vocabulary.
    ids, labels, height = read_log(arguments.data)
    split = training_rows(len(labels))
    hidden = [int(width) for width in arguments.hidden.split(",")]
    model = DeepFM(height, ids.shape[1], arguments.dim, hidden)

    if int(os.getenv("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("gloo")
    seconds = train(model, ids[:split], labels[:split], arguments.batch, arguments.seed)
    if os.getenv("RANK", "0") == "0":
        metrics = evaluate(model, ids[split:], labels[split:])
        print(json.dumps({**metrics, "examples_per_second": split / seconds, "rows": height}))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
