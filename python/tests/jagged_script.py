"""Trains TorchRec's own collections and rowferry's on the same KeyedJaggedTensors."""

import torch
import torchrec
from torch import nn

import rowferry.torch as rf

KEYS = ["unused", "history", "tags", "clicked"]
FEATURES = {"goods": ["clicked", "history"]}


def jagged():
    lengths = torch.randint(4, [len(KEYS) * 6], dtype=torch.int32)
    ids = torch.randint(20, [int(lengths.sum())])
    weights = torch.rand(len(ids))
    return torchrec.KeyedJaggedTensor(KEYS, ids, weights, lengths=lengths)


def pooled(is_weighted):
    kind = torchrec.PoolingType
    configs = [
        torchrec.EmbeddingBagConfig(20, 8, "goods", feature_names=FEATURES["goods"]),
        torchrec.EmbeddingBagConfig(
            20, 4, "tags", feature_names=["tags"], pooling=kind.SUM if is_weighted else kind.MEAN
        ),
    ]
    theirs = torchrec.EmbeddingBagCollection(configs, is_weighted=is_weighted)
    tables = {
        name: nn.EmbeddingBag.from_pretrained(
            it.weight.detach().clone(), freeze=False, mode=it.mode, sparse=True
        )
        for name, it in theirs.embedding_bags.items()
    }
    return theirs, tables, lambda found: found.to_dict()


def unpooled():
    configs = [torchrec.EmbeddingConfig(20, 8, "goods", feature_names=FEATURES["goods"])]
    theirs = torchrec.EmbeddingCollection(configs)
    weight = theirs.embeddings["goods"].weight.detach().clone()
    tables = {"goods": nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)}
    return theirs, tables, lambda found: {key: it.values() for key, it in found.items()}


def compare(theirs, tables, to_dict, is_weighted=False, is_compiled=False):
    ours = rf.EmbeddingCollection(tables, features=FEATURES, is_weighted=is_weighted)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (theirs, ours)]
    rf.distribute(ours, optimizers[1])

    def look_up(features):
        return ours(features).to_dict()

    if is_compiled:
        look_up = torch.compile(look_up, fullgraph=True, backend="aot_eager")
    loader = [jagged() for _ in range(3)]
    for features in rf.init().batches(loader, ids=lambda features: {ours: features}):
        both = [to_dict(theirs(features)), look_up(features)]
        torch.testing.assert_close(*both)
        assert list(both[0]) == list(both[1])
        for rows, optimizer in zip(both, optimizers, strict=True):
            sum(part.sin().sum() for part in rows.values()).backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    torch.manual_seed(0)
    rf.init()
    compare(*pooled(False))
    compare(*pooled(True), is_weighted=True)
    compare(*unpooled())
    compare(*pooled(False), is_compiled=True)
    print("3 steps match")
