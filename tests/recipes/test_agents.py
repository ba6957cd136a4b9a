"""What holds for every recipe."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from rbpipe import ReplayDataModule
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
