"""Fits under Lightning as a release's users wrote them. Never change one that has a fixture."""

from dataclasses import dataclass, field

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from tensordict import TensorDict

import rbpipe
from rbpipe.recipes.evaluation import Evaluation
from tests.released.contents import contents, counts


class Learner(LightningModule):
    def __init__(self, after_step=None):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        self.seen, self.after_step = [], after_step

    def act(self, observation):
        return (observation[:, 2] > 0).long()

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch["row_id"].tolist()))
        if self.after_step is not None:
            self.after_step(self.trainer.datamodule.buffer, batch)
        return self.layers(batch["row_id"][:, None] / 10).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def numbered(count, start=0):
    return TensorDict({"x": torch.arange(start, start + count)}, [count])


def favour_sevens(buffer, batch):
    buffer.update_priority(batch, (batch["x"] == 7) + 0.001)


def write_more(buffer, batch):
    favour_sevens(buffer, batch)
    buffer.extend(numbered(3, start=buffer.stats()["written"]))


def filled(sampler, rows):
    storage = rbpipe.LazyTensorStorage(rows)
    buffer = rbpipe.ReplayBuffer(storage=storage, sampler=sampler, batch_size=3, prefetch=2, seed=0)
    buffer.extend(numbered(rows))
    return buffer


def prioritized():
    return rbpipe.ReplayDataModule(filled(rbpipe.PrioritizedSampler(), 10), batches_per_epoch=4)


def in_epochs():
    return filled(rbpipe.SamplerWithoutReplacement(), 24)


def collecting(**keywords):
    collector = rbpipe.GymCollector(
        "CartPole-v1", num_envs=2, warmup_steps=50, steps_per_batch=2, seed=0, **keywords
    )
    storage = rbpipe.LazyTensorStorage(200, ndim=2)
    buffer = rbpipe.ReplayBuffer(storage=storage, batch_size=3, seed=0)
    return rbpipe.ReplayDataModule(buffer, collector=collector, batches_per_epoch=4)


def on_policy():
    storage, sampler = rbpipe.LazyTensorStorage(24), rbpipe.SamplerWithoutReplacement()
    buffer = rbpipe.ReplayBuffer(storage=storage, sampler=sampler, batch_size=3, seed=0)
    collector = rbpipe.GymCollector("CartPole-v1", num_envs=2, seed=0)
    return rbpipe.ReplayDataModule(buffer, collector=collector, rollout_steps=12)


@dataclass
class Fit:
    data: object
    after_step: object = None
    saved_after: int | None = 3  # batches; with None, the fit ends after two steps and then saves
    has_epochs: bool = False
    evaluates: bool = False
    trainer: dict = field(default_factory=dict)

    def run(self, folder, callback, resume=None, **keywords):
        torch.manual_seed(0)
        model, data = Learner(self.after_step), self.data()
        callbacks = [callback]
        if self.evaluates:
            options = {"every_n_batches": 2, "episodes": 1, "final_episodes": 1}
            callbacks.insert(0, Evaluation("CartPole-v1", **options))
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        settings = {"max_epochs": 2, "accelerator": "cpu", "enable_checkpointing": False}
        settings |= quiet | self.trainer | keywords
        trainer = Trainer(default_root_dir=folder, callbacks=callbacks, **settings)
        callback.buffer = data.buffer
        trainer.fit(model, data, ckpt_path=resume)
        return trainer


class At(Callback):
    """Calls a function with the trainer and the buffer after so many batches, or at the start."""

    def __init__(self, batches, function):
        self.batches, self.function = batches, function

    def on_train_start(self, trainer, model):
        if self.batches == 0:
            self.function(trainer, self.buffer)

    def on_train_batch_end(self, trainer, model, *_):
        if len(model.seen) == self.batches:
            self.function(trainer, self.buffer)


def standing(trainer, buffer):
    """Where a fit stands, as far as a checkpoint must bring that back."""
    collector = getattr(trainer.datamodule, "collector", None)
    curves = [each.state_dict()["curve"] for each in trainer.callbacks if type(each) is Evaluation]
    return {
        "step": trainer.global_step,
        "collected": collector and collector.stats()["env_steps"],
        "evaluations": [returns for curve in curves for *_, returns in curve],
        "counts": counts(buffer),
        "contents": contents(buffer),
    }


def run_fit(fit, path, scratch):
    found = {}

    def save(trainer, buffer):
        trainer.save_checkpoint(path)
        stepped = trainer.model.seen[: trainer.global_step * trainer.accumulate_grad_batches]
        found["taken"] = sorted(row for _, rows in stepped for row in rows)
        found["standing"] = standing(trainer, buffer)

    if fit.saved_after is None:
        trainer = fit.run(scratch, At(None, save), max_steps=2)
        save(trainer, trainer.datamodule.buffer)
    else:
        fit.run(scratch, At(fit.saved_after, save), max_steps=fit.saved_after)
    return found


FITS = {
    "priorities": Fit(prioritized, favour_sevens, saved_after=None),
    "live": Fit(prioritized, write_more, saved_after=None),
    "fit-epochs": Fit(lambda: rbpipe.ReplayDataModule(in_epochs()), has_epochs=True),
    "fit-bare-loader": Fit(lambda: rbpipe.ReplayLoader(in_epochs()), has_epochs=True),
    "fit-collector": Fit(collecting, evaluates=True),
}
ADDED_IN_FORMAT_2 = {
    "fit-accumulating": Fit(
        lambda: rbpipe.ReplayDataModule(in_epochs()),
        has_epochs=True,
        trainer={"accumulate_grad_batches": 2},
    ),
    "fit-exact-collector": Fit(lambda: collecting(exact_resume=True), evaluates=True),
    "fit-rollout": Fit(on_policy, has_epochs=True),
}
