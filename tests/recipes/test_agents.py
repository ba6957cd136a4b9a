"""What holds for every recipe."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from rbpipe import NStep, ReplayDataModule
from rbpipe.recipes.bc import BehaviorCloning
from rbpipe.recipes.dqn import DQN
from rbpipe.recipes.evaluation import Evaluation
from rbpipe.recipes.iql import IQL
from rbpipe.recipes.networks import MLP
from tests.integrations.training import trainer_for
from tests.support import filled, transitions

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

AGENTS = {
    "bc": lambda: BehaviorCloning(MLP(1, 2, [4])),
    "dqn": lambda: DQN(MLP(1, 2, [4]), target_update_batches=2),
    "iql": lambda: IQL(1, 1, hidden=[4], target_rate=0.5),
}


def weights(folder, name, steps, callbacks=(), resume=None):
    torch.manual_seed(0)
    agent, rows = AGENTS[name](), transitions(20).set("action", torch.arange(20) % 2)
    trainer = trainer_for(folder, max_steps=steps, callbacks=list(callbacks))
    trainer.fit(agent, datamodule=ReplayDataModule(filled(rows, batch_size=4)), ckpt_path=resume)
    return {key: value.tolist() for key, value in agent.state_dict().items()}


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_resumes_exactly_from_the_end_of_a_batch(tmp_path, name):
    unbroken = weights(tmp_path, name, 5, [ModelCheckpoint(tmp_path, "3", every_n_train_steps=3)])
    assert weights(tmp_path, name, 5, resume=tmp_path / "3.ckpt") == unbroken


@pytest.mark.parametrize("name", AGENTS)
def test_a_learning_rate_assigned_during_a_fit_is_used_at_once(tmp_path, name):
    rates = []

    def halve(trainer, agent, *_):
        rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        agent.learning_rate /= 2

    weights(tmp_path, name, 2, [LambdaCallback(on_train_batch_end=halve)])
    assert rates[1] == rates[0] / 2


@pytest.mark.parametrize(
    ("recipe", "name"), [(IQL(1, 1), "hidden"), (Evaluation("CartPole-v1"), "every_n_batches")]
)
def test_an_argument_that_cannot_change_cannot_be_assigned(recipe, name):
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(recipe, name, 1)


def test_evaluation_does_not_count_again_the_batches_that_a_resume_repeats(tmp_path):
    def save(trainer, agent, outputs, batch, index):
        if index == 4:
            trainer.save_checkpoint(tmp_path / "amid.ckpt")

    def evaluated_after(*callbacks, resume=None):
        evaluation = Evaluation("CartPole-v1", every_n_batches=4, episodes=1, final_episodes=1)
        rows = {"observation": torch.ones(9, 4), "action": torch.arange(9) % 2}
        data = ReplayDataModule(filled(rows, capacity=9, batch_size=3))
        settings = {"max_steps": 4, "accumulate_grad_batches": 3, "enable_checkpointing": False}
        trainer = trainer_for(tmp_path, callbacks=[evaluation, *callbacks], **settings)
        trainer.fit(BehaviorCloning(MLP(4, 2, [])), datamodule=data, ckpt_path=resume)
        return evaluation.state_dict()["batches"]

    assert evaluated_after(LambdaCallback(on_train_batch_end=save)) == 12
    assert evaluated_after(resume=tmp_path / "amid.ckpt") == 12


def two_states(shape, flag_type=torch.bool, **keywords):
    """State 0 pays 1 and leads to state 1, which pays 10 and ends the episode."""
    state = torch.arange(32) % 2
    outcome = {
        "observation": torch.eye(2)[torch.ones_like(state)],
        "reward": (1.0 + 9 * state).reshape(shape),
        "terminated": state.to(flag_type).reshape(shape),
    }
    rows = {"observation": torch.eye(2)[state], "action": torch.zeros_like(state), "next": outcome}
    return filled(rows, capacity=32, batch_size=16, seed=0, **keywords)


def learned_values(folder, name, buffer, **keywords):
    torch.manual_seed(0)
    states, keywords = torch.eye(2), keywords | {"learning_rate": 0.1}
    if name == "dqn":
        agent = DQN(MLP(2, 1, []), target_update_batches=10, **keywords)
    else:
        agent = IQL(2, 1, hidden=[], expectile=0.5, target_rate=0.2, **keywords)
    trainer_for(folder, max_steps=300).fit(agent, datamodule=ReplayDataModule(buffer))
    return (agent.network if name == "dqn" else agent.value)(states).flatten().tolist()


@pytest.mark.parametrize("name", ["dqn", "iql"])
@pytest.mark.parametrize(
    ("shape", "flag_type"), [((32,), torch.bool), ((32, 1), torch.uint8), ((32,), torch.float32)]
)
def test_values_are_right_for_any_shape_and_type_of_rewards_and_flags(
    tmp_path, name, shape, flag_type
):
    values = learned_values(tmp_path, name, two_states(shape, flag_type), gamma=0.5)
    assert values == pytest.approx([6, 10], abs=0.1)


@pytest.mark.parametrize("name", ["dqn", "iql"])
def test_values_are_right_for_flat_rewards_summed_over_steps(tmp_path, name):
    values = learned_values(tmp_path, name, two_states((32,), views=[NStep(2, 0.5)]))
    assert values == pytest.approx([6, 10], abs=0.1)


@pytest.mark.parametrize("name", ["dqn", "iql"])
def test_several_rewards_a_row_are_refused(tmp_path, name):
    rows = two_states((32,))[:].exclude("index", "row_id")
    buffer = filled(rows.set(("next", "reward"), torch.ones(32, 2)), capacity=32, batch_size=16)
    with pytest.raises(ValueError, match=r"reward has shape \[16, 2\].*one number"):
        learned_values(tmp_path, name, buffer)
