"""Small models and set-ups for the tests under Lightning."""

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from rbpipe import PrioritizedSampler, ReplayDataModule
from tests.support import epochs_of, filled, numbered


class Learner(LightningModule):
    """Its dropout makes the weights depend on torch's global generator too."""

    def __init__(self, after_step=None):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        self.seen, self.after_step = [], after_step

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch["x"].tolist()))
        if self.after_step is not None:
            self.after_step(self.trainer.datamodule.buffer, batch)
        return self.layers(batch["x"][:, None].to(self.dtype) / 10).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Validated(Learner):
    def on_validation_start(self):
        self.seen.append(("validation", []))

    def validation_step(self, batch):
        self.seen[-1][1].extend(batch["x"].tolist())


def trainer_for(folder, **keywords):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"enable_checkpointing": "callbacks" in keywords, "accelerator": "cpu"}
    return Trainer(default_root_dir=folder, **{**quiet, **keywords})


def favour_sevens(buffer, batch):
    buffer.update_priority(batch, (batch["x"] == 7) + 0.001)


def write_more(buffer, batch):
    favour_sevens(buffer, batch)
    buffer.extend(numbered(3, start=buffer.stats()["written"]))


def prioritized(**keywords):
    return filled(numbered(10), sampler=PrioritizedSampler(), batch_size=3, prefetch=2, **keywords)


SETUPS = {
    "epochs": (lambda seed: ReplayDataModule(epochs_of(10, 3, prefetch=2, seed=seed)), None),
    "workers": (
        lambda seed: ReplayDataModule(epochs_of(10, 3, seed=seed), num_workers=seed + 1),
        None,
    ),
    "part epochs": (
        lambda seed: ReplayDataModule(epochs_of(17, 3, seed=seed), batches_per_epoch=4),
        None,
    ),
    "priorities": (
        lambda seed: ReplayDataModule(prioritized(seed=seed), batches_per_epoch=4),
        favour_sevens,
    ),
    "live": (
        lambda seed: ReplayDataModule(prioritized(seed=seed), batches_per_epoch=4),
        write_more,
    ),
    "endless": (lambda seed: ReplayDataModule(prioritized(seed=seed)), write_more),
}


def fit(folder, setup, seed=0, resume=None, kind=Learner, **keywords):
    make, after_step = SETUPS[setup]
    torch.manual_seed(seed)
    model, data = kind(after_step), make(seed)
    if kind is Validated:
        data = ReplayDataModule(data.buffer, val_buffer=epochs_of(3, 3))
    trainer_for(folder, **keywords).fit(model, datamodule=data, ckpt_path=resume)
    seen = [(epoch, rows) for epoch, rows in model.seen if epoch != "validation"]
    return seen, [weights.tolist() for weights in model.parameters()]


def each_step(folder, **keywords):
    keywords = {"save_last": True, "enable_version_counter": False} | keywords
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, **keywords)


def savers(folder):
    return [
        ModelCheckpoint(folder, "batch-{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "epoch-{step}", every_n_epochs=1, save_top_k=-1),
    ]


class StartedElsewhere(LightningEnvironment):
    creates_processes_externally = True


class TensorParallel(DDPStrategy):
    """Reports one data-parallel rank, like ModelParallelStrategy, but loads an unsplit model."""

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 1, "rank": 0}


def rows_needed(folder):
    """Where the checkpoints in a folder have their rows."""
    return {
        f"{saved.name}.replay/{torch.load(saved)['ReplayDataModule']['token']}"
        for saved in folder.glob("*.ckpt")
    }


def rows_on_disk(folder):
    """All that the ``.replay`` folders hold, and those that hold nothing."""
    return {
        str(entry.relative_to(folder))
        for beside in folder.glob("*.replay")
        for entry in list(beside.iterdir()) or [beside]
    }
