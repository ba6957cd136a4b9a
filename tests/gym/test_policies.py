"""Acting changes no running statistics, and leaves a module in train mode."""

from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer, ReplayDataModule
from rbpipe.gym.evaluation import evaluate


class Normalizing(LightningModule):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = torch.nn.BatchNorm1d(3), torch.nn.Dropout()
        self.frozen = torch.nn.BatchNorm1d(3).eval()
        self.modes = set()

    def act(self, observation):
        self.modes.add((self.training, self.dropout.training))
        return self.norm(observation)[:, :1].tanh()

    forward = act

    def training_step(self, batch):
        return self.norm(batch["observation"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Holder:
    def __init__(self, model):
        self.model = model

    def act(self, observation):
        return self.model(observation)


def call(model, observation):
    return model(observation)


def through_a_function(model):
    def inner(observation):
        return model(observation)

    return lambda observation: inner(observation)


POLICIES = {
    "module": lambda model: model,
    "method": lambda model: model.act,
    "closure": lambda model: lambda observation: model(observation),
    "global": lambda model: eval("lambda observation: model(observation)", {"model": model}),
    "partial": lambda model: partial(call, model),
    "method of a plain object": lambda model: Holder(model).act,
    "through a function": through_a_function,
}


def new_buffer():
    return ReplayBuffer(storage=LazyTensorStorage(999), batch_size=8)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("num_envs", [1, 2])
def test_only_training_steps_update_batch_norm(num_envs):
    collector = GymCollector("Pendulum-v1", num_envs=num_envs, warmup_steps=8, steps_per_batch=2)
    model, data = Normalizing(), ReplayDataModule(new_buffer(), collector=collector)
    Trainer(max_steps=20, accelerator="cpu", barebones=True).fit(model, data)
    assert model.norm.num_batches_tracked == 20
    assert model.modes == {(True, True)}


@pytest.mark.parametrize("policy_of", POLICIES.values(), ids=POLICIES)
def test_no_way_of_acting_updates_batch_norm(policy_of):
    model = Normalizing()
    with GymCollector("Pendulum-v1", num_envs=2, policy=policy_of(model)) as collector:
        collector.collect(new_buffer(), 4)
        collector.rollout(2)
    evaluate(policy_of(model), "Pendulum-v1", 1, env_kwargs={"max_episode_steps": 2})
    assert model.norm.num_batches_tracked == 0
    assert model.modes == {(True, True)}
    assert (model.norm.training, model.frozen.training) == (True, False)


def test_batch_norm_is_back_in_train_mode_after_a_policy_raised():
    model = Normalizing()
    with pytest.raises(ValueError, match="actions of shape"):
        GymCollector("Pendulum-v1").collect(new_buffer(), 1, lambda seen: model(seen)[0])
    assert model.norm.training
