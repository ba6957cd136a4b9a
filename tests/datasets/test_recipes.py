"""The offline recipes, and their examples and configs."""

import math
import re
import runpy
from pathlib import Path

import lightning
import pytest
import torch
from tensordict import TensorDict

from rbpipe import LazyTensorStorage, NStep, ReplayBuffer, ReplayDataModule, cli
from rbpipe.recipes.babyai import MissionNetwork
from rbpipe.recipes.bc import BehaviorCloning
from rbpipe.recipes.iql import IQL
from tests.datasets.minari_versions import FORCES_JPEG

ROOT = Path(__file__).parents[2]
LOWEST_PENDULUM_RETURN = -200 * (math.pi**2 + 6.5)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def example(name, *arguments):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](list(arguments))


def fit_config(name, capsys):
    """The final return after an epoch."""
    brief = ["--trainer.max_epochs=1", "--trainer.callbacks.init_args.final_episodes=3"]
    cli.main(["fit", "--config", str(ROOT / "configs" / f"{name}.yaml"), *brief])
    return float(re.search(r"Evaluation return: (\S+)", capsys.readouterr().out)[1])


def fit(model, rows, batches, **options):
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000), batch_size=64, seed=0, **options)
    buffer.extend(rows)
    trainer = lightning.Trainer(max_steps=batches, accelerator="cpu", barebones=True)
    trainer.fit(model, datamodule=ReplayDataModule(buffer))


def two_step_task():
    """From state 0, only a positive action leads to state 1, which pays 1. Most are negative."""
    action = torch.tensor([0.8, 0.0, -0.8, 0.0, -0.8, 0.0, -0.8, 0.0])[:, None]
    state = torch.tensor([0.0, 1.0, 0.0, -1.0, 0.0, -1.0, 0.0, -1.0])[:, None]
    last = state != 0
    outcome = {"observation": state.roll(-1), "reward": (state == 1).double(), "terminated": last}
    return {"observation": state, "action": action, "next": outcome | {"done": last}}


def small_iql(**options):
    torch.manual_seed(0)
    return IQL(1, 1, hidden=[32], learning_rate=1e-2, target_rate=0.2, **options)


@pytest.mark.parametrize("views", [[], [NStep(2, 0.9)]])
def test_iql_prefers_the_rare_action_that_pays_later(views):
    model = small_iql(inverse_temperature=10)
    fit(model, two_step_task(), 200, views=views)
    assert model.act(torch.zeros(1, 1)).item() == pytest.approx(0.8, abs=0.15)


def test_iql_does_not_bootstrap_from_an_unobserved_step():
    def critics_after_training(placeholder):
        model, rows = small_iql(), two_step_task()
        rows["next"]["observed"] = torch.arange(8)[:, None] != 2
        rows["next"]["observation"][2] = placeholder
        fit(model, rows, 3)
        return torch.nn.utils.parameters_to_vector(model.critics.parameters())

    assert torch.equal(critics_after_training(0.0), critics_after_training(50.0))


def test_iql_refuses_a_second_discount():
    with pytest.raises(ValueError, match="NStep already discounts"):
        fit(small_iql(gamma=0.5), two_step_task(), 1, views=[NStep(2, 0.9)])


def test_the_mission_alone_can_decide_the_action():
    torch.manual_seed(0)
    observation = TensorDict(image=torch.ones(3, 7, 7, 3, dtype=torch.uint8), batch_size=[3])
    observation["mission"] = ["go to the red ball", "go to the red key", "open a door"]
    model = BehaviorCloning(MissionNetwork(hidden=[32]), learning_rate=3e-3)
    fit(model, {"observation": observation, "action": torch.arange(3)}, 40)
    assert model.act(observation).tolist() == [0, 1, 2]


@pytest.mark.skipif(FORCES_JPEG, reason="needs Minari 0.5.4")
def test_babyai_is_recorded_and_cloned(capsys):
    example("record_babyai", "--brief")
    assert 0 <= fit_config("bc_babyai", capsys) <= 1
    with pytest.raises(SystemExit):
        example("record_babyai", "--brief")
    assert "exists" in capsys.readouterr().err


def test_pendulum_is_recorded_and_learned_from(capsys):
    example("record_pendulum", "--brief")
    assert LOWEST_PENDULUM_RETURN <= fit_config("iql_pendulum", capsys) < 0


def test_offline_to_online_resumes_with_its_live_rows(capsys, monkeypatch):
    example("record_pendulum", "--brief")
    train, batches = IQL.training_step, []

    def train_until_the_power_fails(self, batch):
        batches.append(batch)
        if len(batches) == 35:  # in the second online epoch
            raise RuntimeError("power failure")
        return train(self, batch)

    monkeypatch.setattr(IQL, "training_step", train_until_the_power_fails)
    with pytest.raises(RuntimeError, match="power failure"):
        example("offline_to_online", "--brief")
    example("offline_to_online", "--brief")

    resumed = batches[35:]
    assert len(resumed) == 20
    assert all(batch["buffer_id"].bincount().tolist() == [128, 128] for batch in resumed)
    assert torch.equal(resumed[0]["observation"][:128], batches[30]["observation"][:128])
    assert "2000 recorded and 320 live steps" in capsys.readouterr().out
