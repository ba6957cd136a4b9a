from functools import partial

import gymnasium
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from lightning.pytorch import LightningModule, Trainer
from matplotlib.image import imread

from rbpipe.recipes.evaluation import Evaluation, evaluate


def balance(observation):
    return (observation[:, 2] + observation[:, 3] > 0).long()


def cartpole(steps):
    return gymnasium.make("CartPole-v1", max_episode_steps=steps)


class Improving(LightningModule):
    """Pushes left for four batches, and balances from then on."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1).eval()
        self.seen = []

    def act(self, observation):
        assert not self.training
        self.seen.append(tuple(observation[0].tolist()))
        return balance(observation) * (self.global_step > 4)

    def training_step(self, batch):
        assert self.training and not self.layer.training
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(folder, agent, **keywords):
    evaluation = Evaluation(
        partial(cartpole, 30), every_n_batches=2, episodes=2, final_episodes=3, **keywords
    )
    trainer = Trainer(
        max_steps=10,
        accelerator="cpu",
        callbacks=evaluation,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(agent, iter(torch.ones(10, 1)))
    return trainer, evaluation


@pytest.mark.parametrize("mode", AutoresetMode)
def test_short_episodes_do_not_crowd_out_long_ones(mode):
    envs = SyncVectorEnv([partial(cartpole, 20), partial(cartpole, 2)], autoreset_mode=mode)
    assert sorted(evaluate(balance, envs, episodes=5)) == [2, 2, 20, 20, 20]


def test_training_stops_at_the_target_and_reports(tmp_path, capsys):
    trainer, evaluation = fit(tmp_path, Improving(), stop_at_return=30)
    assert trainer.global_step == 6
    assert evaluation.final_return == 30
    assert "Evaluation return: 30.0" in capsys.readouterr().out
    assert imread(tmp_path / "learning_curve.png").std() > 0


def test_no_evaluation_repeats_the_episodes_of_another(tmp_path):
    agent = Improving()
    trainer, _ = fit(tmp_path, agent)
    assert trainer.global_step == 10
    assert len(set(agent.seen)) == len(agent.seen) > 200


def test_a_module_that_cannot_act_is_refused_before_training():
    with pytest.raises(TypeError, match=r"act\(observation\)"):
        Evaluation("CartPole-v1").setup(Trainer(barebones=True), LightningModule(), "fit")
