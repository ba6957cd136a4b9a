"""A small model and set-ups for the tests of on-policy training."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy

from rbpipe import (
    GymCollector,
    LazyTensorStorage,
    ReplayBuffer,
    ReplayDataModule,
    SamplerWithoutReplacement,
)
from tests.gym.games import games
from tests.integrations.training import StartedElsewhere, savers, trainer_for


class Student(LightningModule):
    """Signs each step with the updates that it has had, and numbers each rollout's rows."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.batches, self.prepared = [], []

    def act(self, observation):
        updates = torch.full((len(observation),), self.global_step)
        return {"action": torch.randint(2, updates.shape), "updates": updates}

    def prepare_rollout(self, rollout):
        assert not torch.is_grad_enabled()
        self.prepared.append(self.current_epoch)
        return rollout.clone().set("x", torch.arange(rollout.numel()).reshape(rollout.shape))

    def training_step(self, batch):
        self.batches.append(batch.clone())
        features = batch["observation"][..., -1:].float() + batch["x"][..., None]
        return self.layer(features).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def rows(self, key="x"):
        return [batch[key].tolist() for batch in self.batches]

    def weights(self):
        return [weights.tolist() for weights in self.parameters()]


def make_buffer(max_size=50, ndim=1, **keywords):
    defaults = {"sampler": SamplerWithoutReplacement(), "batch_size": 4, "seed": 0}
    storage = keywords.pop("storage", None) or LazyTensorStorage(max_size, ndim=ndim)
    return ReplayBuffer(storage=storage, **defaults | keywords)


def make_data(buffer=None, kind=ReplayDataModule, **keywords):
    """A rollout has 10 rows. In batches of 4, an epoch has 2 passes of 3."""
    defaults = {"collector": GymCollector(games, seed=0), "rollout_steps": 5, "rollout_epochs": 2}
    return kind(make_buffer() if buffer is None else buffer, **defaults | keywords)


def train(folder, data, model=None, resume=None, seed=0, **keywords):
    torch.manual_seed(seed)
    model = (model or Student)()
    trainer_for(folder, **{"max_epochs": 3} | keywords).fit(model, data, ckpt_path=resume)
    return model


def train_and_resume_as_a_rank(folder):
    def run(**keywords):
        data = make_data(collector=GymCollector("CartPole-v1", num_envs=2, seed=0))
        strategy = DDPStrategy(cluster_environment=StartedElsewhere())
        return train(folder, data, strategy=strategy, devices=2, max_epochs=2, **keywords)

    whole = run(callbacks=savers(folder)[:1])
    resumed = run(resume=folder / "batch-step=8.ckpt", seed=1)
    assert resumed.rows("observation") == whole.rows("observation")[8:]
    assert resumed.weights() == whole.weights()
    assert [set(updates) for updates in whole.rows("updates")] == [{0}] * 6 + [{6}] * 6
    return whole.weights(), {tuple(row) for batch in whole.rows("observation") for row in batch}
