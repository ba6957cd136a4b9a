from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer

from rbpipe import ReplayDataModule, Window, cli
from rbpipe.gym.evaluation import evaluate
from rbpipe.recipes.chunking import ActionChunking
from rbpipe.recipes.networks import MLP
from tests.support import filled

CONFIG = Path(__file__).parents[2] / "configs" / "chunking_cartpole.yaml"
OBSERVATIONS = torch.eye(3)
ACTIONS = torch.tensor([2, 0, 1], dtype=torch.int32)


def episode(views, actions=ACTIONS):
    done = torch.tensor([[False], [False], [True]])
    rows = {"observation": OBSERVATIONS, "action": actions, "next": {"done": done}}
    return filled(rows, capacity=3, batch_size=16, views=views)


def clone(buffer, outputs=6):
    torch.manual_seed(0)
    agent = ActionChunking(MLP(3, outputs, []), chunk_size=2, learning_rate=0.1)
    trainer = Trainer(max_epochs=1, accelerator="cpu", barebones=True, limit_val_batches=0)
    trainer.fit(agent, datamodule=ReplayDataModule(buffer, batches_per_epoch=30))
    return agent


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_each_observation_learns_its_own_action_and_the_next(shape):
    agent = clone(episode([Window({"action": [0, 1]})], ACTIONS.reshape(shape)))
    first, second, last = agent(OBSERVATIONS).argmax(-1).tolist()
    assert (first, second, last[0]) == ([2, 0], [0, 1], 1)


def test_padding_teaches_nothing():
    edge, zero = (clone(episode([Window({"action": [0, 1]}, pad=pad)])) for pad in ("edge", "zero"))
    assert torch.equal(edge(OBSERVATIONS), zero(OBSERVATIONS))


def test_an_earlier_chunk_outvotes_a_less_certain_one_for_as_long_as_it_reaches():
    agent = ActionChunking(torch.nn.Identity(), chunk_size=3)
    certain = torch.tensor([[0.9, 0.1], [0.1, 0.9], [0.1, 0.9]])
    doubtful = torch.tensor([[0.6, 0.4]] * 3)
    votes, actions = torch.zeros(1, 3, 2), []
    for chunk in (certain, doubtful, doubtful, doubtful):
        action, votes = agent.act(chunk.log().reshape(1, 6), votes)
        actions.append(action.item())
    assert actions == [0, 1, 1, 0]


@pytest.mark.parametrize("state_shape", [None, [4, 1]])
def test_an_evaluation_without_the_right_state_is_told_its_shape(state_shape):
    agent = ActionChunking(MLP(4, 8, []), chunk_size=4)
    with pytest.raises(ValueError, match=r"state_shape=\[4, 2\]"):
        evaluate(agent.act, "CartPole-v1", 1, state_shape=state_shape)


@pytest.mark.parametrize(
    ("offsets", "actions", "outputs", "message"),
    [
        (None, ACTIONS, 6, r"Window.*\[0, 1\]"),
        ([0, 1, 2], ACTIONS, 6, r"Window.*\[0, 1\]"),
        ([0, 1], ACTIONS / 2, 6, "discrete actions"),
        ([0, 1], ACTIONS, 3, "3 outputs"),
    ],
)
def test_a_set_up_that_does_not_fit_is_refused(offsets, actions, outputs, message):
    views = [Window({"action": offsets})] if offsets else []
    with pytest.raises(ValueError, match=message):
        clone(episode(views, actions), outputs)


def test_the_config_trains_validates_and_evaluates(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    steps = np.arange(100)
    observations = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)
    np.savez("steps.npz", obs=observations, actions=steps % 2, episode_starts=steps % 10 == 0)
    brief = ["--trainer.max_epochs=2", "--trainer.callbacks.final_episodes=2"]
    cli.main(["fit", "--config", str(CONFIG), "--data.dataset=steps.npz", *brief])
    assert "over 2 new episodes" in capsys.readouterr().out
    assert "val/loss" in next(Path().rglob("metrics.csv")).read_text()
