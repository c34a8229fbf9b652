"""Lightning, Fabric and Accelerate, each with its clipping, and a resume from its checkpoint."""

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import rowferry.torch as rf

from .world import clicks


class Model(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.users, self.items, self.head = (
            nn.Embedding(300, 4),
            nn.Embedding(200, 4),
            nn.Linear(4, 1),
        )

    def forward(self, users, items, _, labels):
        scores = self.head(self.users(users) * self.items(items))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(scores, labels[:, 0])

    def training_step(self, batch):
        return self(*batch) + 1e-4 * self.items.weight.square().sum()

    def validation_step(self, batch):
        self.log("loss", self(*batch), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        return optim.AdamW(self.parameters(), 0.02, eps=1e-5)


def loader(world, seed=0):
    return DataLoader(TensorDataset(*clicks(256, seed)), 32 // world.size)


def lightning_trainer(world):
    def trainer(epochs):
        return lightning.Trainer(
            strategy=rf.LightningStrategy(tables="all") if world.is_job else "auto",
            accelerator="cpu",
            max_epochs=epochs,
            gradient_clip_val=0.1,
            accumulate_grad_batches=2,
            callbacks=[
                EarlyStopping("loss", 0.5, 4),
                ModelCheckpoint(world.shared / "lightning", monitor="loss", save_last=True),
            ],
            logger=False,
            enable_progress_bar=False,
        )

    # With several ranks Lightning shuffles the examples, so each step takes all of them.
    train = DataLoader(TensorDataset(*clicks(256, 0)), 128 // world.size)
    first = trainer(2)
    first.fit(Model(), train, loader(world, 1))
    first.save_checkpoint(world.shared / "second epoch.ckpt")
    model, second = Model(seed=1), trainer(20)
    second.fit(model, train, loader(world, 1), ckpt_path=world.shared / "second epoch.ckpt")
    world.check_has_tables(model)
    assert 2 < second.current_epoch < 20
    last = model.items.weight.detach().clone()
    [best] = second.test(model, loader(world, 2), ckpt_path="best", verbose=False)
    # A second fit makes a new optimizer.
    trainer(1).fit(model, train, loader(world, 1))
    return {"last": last, "best": torch.tensor(best["loss"]), **model.state_dict()}


def fabric(world):
    plugins = [rf.LightningEnvironment()] if world.is_job else None
    strategy = "ddp" if world.is_job else "auto"
    fabric = lightning.Fabric(
        accelerator="cpu", strategy=strategy, devices=world.size, plugins=plugins
    )
    fabric.launch()
    for seed in range(2):
        model = Model(seed)
        optimizer = model.configure_optimizers()
        world.distribute(model, optimizer)
        optimizer = fabric.setup_optimizers(optimizer)
        state = {"model": model, "optimizer": optimizer}
        if seed:
            fabric.load(world.shared / "fabric.ckpt", state)
        for batch in fabric.setup_dataloaders(loader(world)):
            optimizer.zero_grad()
            fabric.backward(model.training_step(batch))
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
        fabric.save(world.shared / "fabric.ckpt", state)
    return dict(model.state_dict())


def accelerate(world):
    for seed in range(2):
        accelerator = Accelerator(cpu=True)
        model = Model(seed)
        optimizer = model.configure_optimizers()
        world.distribute(model, optimizer)
        model = accelerator.prepare_model(model, evaluation_mode=True)
        optimizer, batches = accelerator.prepare(optimizer, loader(world))
        if seed:
            accelerator.load_state(world.shared / "accelerate")
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(model.training_step(batch))
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        accelerator.save_state(world.shared / "accelerate")
        accelerator.wait_for_everyone()
    return dict(model.state_dict())
