import pytest
import torch
from lightning.pytorch import Trainer

from rbpipe import (
    LazyTensorStorage,
    Mixture,
    NStep,
    PrioritizedSampler,
    ReplayBuffer,
    ReplayDataModule,
    ReplayLoader,
)
from rbpipe.recipes.dqn import DQN
from rbpipe.recipes.networks import MLP

STATES = torch.eye(3)


def chain(terminated=True, **keywords):
    """One episode through states 0, 1 and 2 that pays 1 a step, and ends in state 2."""
    buffer = ReplayBuffer(storage=LazyTensorStorage(3), batch_size=16, seed=0, **keywords)
    done = torch.tensor([[False], [False], [True]])
    outcome = {
        "observation": STATES[[1, 2, 2]],
        "reward": torch.ones(3, 1),
        "terminated": done & terminated,
        "truncated": done & (not terminated),
        "done": done,
    }
    buffer.extend({"observation": STATES, "action": torch.zeros(3).long(), "next": outcome})
    return buffer


def train(buffer, batches=200, **keywords):
    torch.manual_seed(0)
    agent = DQN(MLP(3, 1, []), learning_rate=0.05, target_update_batches=10, **keywords)
    trainer = Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    trainer.fit(agent, datamodule=ReplayDataModule(buffer, batches_per_epoch=batches))
    return agent.network(STATES)[:, 0].tolist()


@pytest.mark.parametrize(("terminated", "values"), [(True, [1.75, 1.5, 1]), (False, [2, 2, 2])])
@pytest.mark.parametrize("n_step", [False, True])
def test_values_converge_and_only_termination_stops_the_bootstrap(n_step, terminated, values):
    if n_step:
        learned = train(chain(terminated, views=[NStep(2, 0.5)]))
    else:
        learned = train(chain(terminated), gamma=0.5)
    assert learned == pytest.approx(values, abs=0.02)


def test_errors_become_priorities_and_beta_rises_in_a_straight_line():
    buffer = chain(sampler=PrioritizedSampler(alpha=1.0, beta=0.4))
    assert len(buffer.sample()["priority_weight"].unique()) == 1
    train(buffer, batches=5, beta_batches=10)
    assert len(buffer.sample(200)["priority_weight"].unique()) == 3
    assert buffer.sampler.beta == pytest.approx(0.7)


def test_it_explores_in_train_mode_only():
    torch.manual_seed(0)
    agent, observations = DQN(MLP(3, 4)), torch.ones(100, 3)
    assert agent.act(observations).unique().tolist() == [0, 1, 2, 3]
    greedy = agent.network(observations).argmax(-1)
    assert torch.equal(agent.eval().act(observations), greedy)


def test_settings_that_would_be_ignored_are_refused():
    with pytest.raises(ValueError, match="NStep already discounts"):
        train(chain(views=[NStep(2, 0.5)]), gamma=0.9)
    with pytest.raises(ValueError, match="needs a PrioritizedSampler"):
        train(chain(), beta_batches=10)


def test_beta_rises_once_an_optimizer_step_in_each_prioritized_buffer_of_a_mixture():
    plain, prioritized = chain(), chain(sampler=PrioritizedSampler(beta=0.4))
    data = ReplayDataModule(Mixture([plain, prioritized], [1, 1], 8), batches_per_epoch=10)
    trainer = Trainer(max_epochs=1, accelerator="cpu", barebones=True, accumulate_grad_batches=2)
    trainer.fit(DQN(MLP(3, 1, []), beta_batches=10), datamodule=data)
    assert prioritized.sampler.beta == pytest.approx(0.7)


def test_priorities_without_a_datamodule_name_the_mend():
    loader = ReplayLoader(chain(sampler=PrioritizedSampler()))
    with pytest.raises(TypeError, match="ReplayDataModule"):
        Trainer(max_steps=1, accelerator="cpu", barebones=True).fit(DQN(MLP(3, 1, [])), loader)
