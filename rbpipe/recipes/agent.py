"""What the reference agents share."""

from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerStatus
from tensordict import TensorDict
from torch import Tensor

from rbpipe.arguments import amount


class Agent(LightningModule):
    @property
    def learning_rate(self) -> float:
        """An assignment during a fit also reaches its optimizers."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._learning_rate = amount("learning_rate", rate)
        if self._trainer is not None and self._trainer.state.status is TrainerStatus.RUNNING:
            for optimizer in self._trainer.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = self._learning_rate


def column(batch: TensorDict, *key: str) -> Tensor:
    """A field as `[rows, 1]`. Given as `[rows]`, it would broadcast against a column of values."""
    values = batch[key]
    if values.numel() != len(batch):
        raise ValueError(
            f"The batch's {' '.join(key)} has shape {list(values.shape)}. This agent needs one "
            f"number for each of its {len(batch)} rows."
        )
    return values.reshape(-1, 1)


def discounts(batch: TensorDict, gamma: float | None) -> Tensor:
    """What each row's next value counts for, as a column. `NStep` brings its own."""
    if "discount" not in batch:
        # A time limit does not end the task, so only termination stops the bootstrap.
        return (0.99 if gamma is None else gamma) * (column(batch, "next", "terminated") == 0)
    if gamma is not None:
        raise ValueError("NStep already discounts these batches. Set gamma there, and not here.")
    return column(batch, "discount")
