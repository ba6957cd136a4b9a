import pytest
import torch
from lightning.pytorch import Trainer

from rbpipe import LazyTensorStorage, ReplayBuffer, ReplayDataModule
from rbpipe.recipes.bc import BehaviorCloning
from rbpipe.recipes.networks import MLP

OBSERVATIONS = torch.eye(3)


def clone(actions, outputs, **keywords):
    torch.manual_seed(0)
    buffer = ReplayBuffer(storage=LazyTensorStorage(3), batch_size=16)
    buffer.extend({"observation": OBSERVATIONS, "action": actions})
    agent = BehaviorCloning(MLP(3, outputs, []), learning_rate=0.1, **keywords)
    trainer = Trainer(max_epochs=1, accelerator="cpu", barebones=True, limit_val_batches=0)
    trainer.fit(agent, datamodule=ReplayDataModule(buffer, batches_per_epoch=100))
    return agent.act(OBSERVATIONS).flatten().tolist()


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_discrete_actions_are_cloned(shape):
    assert clone(torch.tensor([2, 0, 1], dtype=torch.int32).reshape(shape), 3) == [2, 0, 1]


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_continuous_actions_are_cloned(shape):
    actions = torch.tensor([0.5, -1, 2], dtype=torch.float64).reshape(shape)
    assert clone(actions, 1, continuous=True) == pytest.approx([0.5, -1, 2], abs=0.05)


def test_real_actions_are_not_rounded_to_classes():
    with pytest.raises(ValueError, match="continuous=True"):
        clone(torch.tensor([0.5, 0, 1]), 3)
