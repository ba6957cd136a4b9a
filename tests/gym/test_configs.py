"""A collector's arguments in a config."""

from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import LightningModule

from rbpipe.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*precision lowered")


class FullTorque(LightningModule):
    """Acts with 1, which is the greatest torque once the actions are rescaled."""

    torque = None

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def act(self, observation, state):
        return torch.ones(1, 1), state

    def training_step(self, batch):
        cosine, sine, speed = batch["observation"].unbind(-1)
        cost = -batch["next", "reward"][:, 0] - sine.atan2(cosine).square() - 0.1 * speed.square()
        FullTorque.torque = (1000 * cost).sqrt().item()
        return self.layer(batch["observation"]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize("bounds", [(-1, 1), (-1.0, 1.0), ([-1.0], [1.0])], ids=str)
def test_rescale_action_and_a_pair_of_states_can_be_given_and_saved(bounds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rescale = {"min_action": bounds[0], "max_action": bounds[1]}
    collector = {
        "env": "Pendulum-v1",
        "wrappers": [{"class_path": "gymnasium.wrappers.RescaleAction", "init_args": rescale}],
        "state_shape": [[2], [2]],
    }
    storage = {"class_path": "rbpipe.LazyTensorStorage", "init_args": {"max_size": 9}}
    buffer = {"storage": storage, "batch_size": 1}
    config = {
        "data": {
            "buffer": {"class_path": "rbpipe.ReplayBuffer", "init_args": buffer},
            "collector": {"class_path": "rbpipe.GymCollector", "init_args": collector},
        },
        "model": {"class_path": f"{__name__}.FullTorque"},
        "trainer": {"max_steps": 1, "accelerator": "cpu", "enable_progress_bar": False},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))
    for path in ("config.yaml", "lightning_logs/version_0/config.yaml"):
        FullTorque.torque = None
        main(["fit", f"--config={path}"])
        assert FullTorque.torque == pytest.approx(2, abs=0.01)
