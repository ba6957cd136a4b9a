"""What the reference agents share."""

from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerStatus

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
