"""RecBole scores with a table's whole weight, clips, and saves its optimizer's state."""

import os

import numpy
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.trainer import Trainer
from recbole.utils import get_model, init_seed

from .world import clicks, embeddings_in

# It is older than NumPy 2, and than the safe default of `torch.load`.
numpy.float_, numpy.complex_, numpy.unicode_ = numpy.float64, numpy.complex128, numpy.str_
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"


class OwnPart:
    """All ranks draw the same batches, and each keeps its part."""

    def __init__(self, loader, part):
        self.loader, self.part = loader, part

    def __getattr__(self, name):
        return getattr(self.loader, name)

    def __iter__(self):
        return (batch[: len(batch) // 2 * 2][self.part] for batch in self.loader)


def fit(world, name, **settings):
    os.chdir(world.folder)
    users, items, _, _ = clicks(1500, 0)
    lines = [
        f"{user % 60}\t{item}\t{time}"
        for time, (user, item) in enumerate(zip(users, items, strict=True))
    ]
    (world.folder / "clicks").mkdir(exist_ok=True)
    header = "user_id:token\titem_id:token\ttimestamp:float"
    (world.folder / "clicks/clicks.inter").write_text("\n".join([header, *lines]))
    settings |= {
        "data_path": str(world.folder),
        "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
        "use_gpu": False,
        "epochs": 6,
        "stopping_step": 1,
        "train_batch_size": 256,
        "clip_grad_norm": {"max_norm": 0.05},
    }
    config = Config(name, "clicks", config_dict=settings)
    init_seed(config["seed"], True)
    train, valid, test = data_preparation(config, create_dataset(config))
    model = get_model(name)(config, train.dataset)
    trainer = Trainer(config, model)
    world.distribute(model, trainer.optimizer)
    trainer.fit(OwnPart(train, world.own), valid)
    result = trainer.evaluate(test)
    saved = torch.load(trainer.saved_model_file)
    return {
        "recall": torch.tensor(result["recall@10"]),
        "first moments": saved["optimizer"]["state"][0]["exp_avg"],
        **embeddings_in(model.state_dict(), model),
    }


def bpr(world):
    return fit(world, "BPR", embedding_size=8)


def sasrec(world):
    sizes = {"hidden_size": 8, "inner_size": 16, "n_layers": 1, "MAX_ITEM_LIST_LENGTH": 6}
    no_dropout = {"hidden_dropout_prob": 0.0, "attn_dropout_prob": 0.0}
    return fit(world, "SASRec", train_neg_sample_args=None, **sizes, **no_dropout)
