"""deepctr-torch sums its loss, adds an L2 term over all embeddings, and pickles whole models."""

from unittest.mock import patch

import torch

from .world import RANKS, clicks, embeddings_in

# Its import starts a thread that asks PyPI for the newest version.
with patch("threading.Thread.start"):
    from deepctr_torch.callbacks import EarlyStopping, ModelCheckpoint
    from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
    from deepctr_torch.models import DIN, DeepFM

COLUMNS = [SparseFeat("user", 300, 8), SparseFeat("item", 200, 8)]
HISTORY = VarLenSparseFeat(
    SparseFeat("hist_item", 200, 8, embedding_name="item"), 4, length_name="length"
)


def inputs(count, seed, part=slice(None)):
    users, items, histories, labels = (tensor[part].numpy() for tensor in clicks(count, seed))
    return {"user": users, "item": items, "hist_item": histories, "length": users % 4 + 1}, labels[
        :, 0
    ]


def fit(world, model):
    model = world.with_joint_statistics(model)
    model.compile("adam", "binary_crossentropy", metrics=["binary_crossentropy"])
    world.distribute(model, model.optim, reduce="sum")
    path = str(world.folder / "deepctr.pt")
    watch = {"monitor": "val_binary_crossentropy", "mode": "min"}
    callbacks = [EarlyStopping(min_delta=0.05, patience=2, **watch), ModelCheckpoint(path, **watch)]
    valid = inputs(128, 1)
    history = model.fit(
        *inputs(512, 0, world.own),
        64 // world.size,
        9,
        0,
        validation_data=valid,
        shuffle=False,
        callbacks=callbacks,
    )
    saved = torch.load(path, weights_only=False)
    assert 1 < len(history.epoch) < 9
    return {
        "scores": torch.from_numpy(model.predict(valid[0])),
        "scores of the file": torch.from_numpy(saved.predict(valid[0])),
        **embeddings_in(model.state_dict(), model),
    }


def l2(world):
    """Each rank adds the L2 term to its loss, and the ranks' losses are summed."""
    return 1e-3 * RANKS / world.size


def deepfm(world):
    return fit(world, DeepFM(COLUMNS, COLUMNS, l2_reg_linear=l2(world), l2_reg_embedding=l2(world)))


def din(world):
    return fit(world, DIN([*COLUMNS, HISTORY], ["item"], l2_reg_embedding=l2(world), init_std=0.1))
