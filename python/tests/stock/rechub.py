"""torch-rechub uses Adam with coupled decay, and goes back to a copy of its best `state_dict`."""

import torch
from torch_rechub.basic.features import SparseFeature
from torch_rechub.models.multi_task import MMOE
from torch_rechub.models.ranking import DCNv2
from torch_rechub.trainers import CTRTrainer, MTLTrainer

from .world import clicks, embeddings_in


def features():
    torch.manual_seed(0)
    return [SparseFeature("user", 300, 8), SparseFeature("item", 200, 8)]


def batches(count, seed, tasks, part=slice(None)):
    users, items, _, labels = (
        tensor.view(-1, 64, *tensor.shape[1:])[:, part] for tensor in clicks(count, seed)
    )
    return [
        ({"user": u, "item": i}, y[:, tasks]) for u, i, y in zip(users, items, labels, strict=True)
    ]


def fit(world, make_trainer, model, tasks, file):
    model = world.with_joint_statistics(model)
    penalties = {"embedding_l2": 1e-4}
    trainer = make_trainer(
        model,
        regularization_params=penalties,
        n_epoch=9,
        earlystop_patience=1,
        model_path=world.folder,
    )
    world.distribute(model, trainer.optimizer)
    # Its labels are turned round, so that the first epochs are the best.
    valid = [(x, 1 - y) for x, y in batches(512, 1, tasks)]
    trainer.fit(batches(512, 0, tasks, world.own), valid)
    assert next(iter(trainer.optimizer.state.values()))["step"] < 9 * 8
    return embeddings_in(torch.load(world.folder / file), model)


def dcn_v2(world):
    return fit(world, CTRTrainer, DCNv2(features(), 2, {"dims": [16]}), 0, "model.pth")


def mmoe(world):
    kinds = ["classification"] * 2
    model = MMOE(features(), kinds, 2, {"dims": [16]}, [{"dims": [8]}] * 2)
    return fit(
        world,
        lambda model, **options: MTLTrainer(model, kinds, **options),
        model,
        slice(2),
        "model_base_0.pth",
    )
