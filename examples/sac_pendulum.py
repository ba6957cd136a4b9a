"""Soft actor-critic on four Pendulum environments, as a LightningModule of your own.

python examples/sac_pendulum.py
"""

import argparse
import copy

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from tensordict import TensorDict
from torch import Tensor, nn
from torch.distributions import Normal, TanhTransform

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer, ReplayDataModule
from rbpipe.recipes.evaluation import Evaluation
from rbpipe.recipes.networks import MLP

ENV, OBSERVATIONS, ACTIONS, MAX_TORQUE = "Pendulum-v1", 3, 1, 2.0
GAMMA, TARGET_RATE, HIDDEN = 0.98, 0.01, [128, 128]


class TwinCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.heads = nn.ModuleList(MLP(OBSERVATIONS + ACTIONS, 1, HIDDEN) for _ in range(2))

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        both = torch.cat([observation, action], dim=-1)
        return torch.stack([head(both) for head in self.heads])


class SAC(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.actor = MLP(OBSERVATIONS, 2 * ACTIONS, HIDDEN)
        self.critic = TwinCritic()
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.zeros(()))

    def policy(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities. In eval mode the actions have no noise."""
        mean, log_std = self.actor(observation).chunk(2, dim=-1)
        normal = Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        raw = normal.rsample() if self.training else mean
        log_prob = normal.log_prob(raw) - TanhTransform().log_abs_det_jacobian(raw, raw.tanh())
        return MAX_TORQUE * raw.tanh(), log_prob.sum(-1, keepdim=True)

    def act(self, observation: Tensor) -> Tensor:
        """The collector and the evaluation both call this."""
        return self.policy(observation.to(self.device))[0]

    def training_step(self, batch: TensorDict) -> None:
        critic_optimizer, actor_optimizer = self.optimizers()
        observation, outcome = batch["observation"], batch["next"]
        temperature = self.log_temperature.detach().exp()

        with torch.no_grad():
            next_action, log_prob = self.policy(outcome["observation"])
            next_value = self.target_critic(outcome["observation"], next_action).amin(0)
            soft_value = next_value - temperature * log_prob
            # Pendulum episodes are only ever truncated, and a truncated step still bootstraps.
            target = outcome["reward"] + GAMMA * ~outcome["terminated"] * soft_value
        critic_loss = (self.critic(observation, batch["action"]) - target).square().mean()
        self.descend(critic_optimizer, critic_loss)

        action, log_prob = self.policy(observation)
        actor_loss = (temperature * log_prob - self.critic(observation, action).amin(0)).mean()
        temperature_loss = self.log_temperature * (ACTIONS - log_prob.detach()).mean()
        self.descend(actor_optimizer, actor_loss + temperature_loss)

        for old, new in zip(self.target_critic.parameters(), self.critic.parameters(), strict=True):
            old.lerp_(new.detach(), TARGET_RATE)
        self.log("train/critic_loss", critic_loss)

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        groups = [self.critic.parameters(), [*self.actor.parameters(), self.log_temperature]]
        return [torch.optim.Adam(group, lr=1e-3, fused=True) for group in groups]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brief", action="store_true", help="only show that it runs")
    brief = parser.parse_args(argv).brief
    lightning.seed_everything(0)

    data = ReplayDataModule(
        ReplayBuffer(storage=LazyTensorStorage(100_000), batch_size=256),
        collector=GymCollector(ENV, num_envs=4, warmup_steps=1000, steps_per_batch=2),
        batches_per_epoch=10 if brief else 1000,
    )
    trainer = lightning.Trainer(
        max_epochs=1 if brief else 6,
        devices=1,
        logger=CSVLogger("runs", name="sac_pendulum"),
        callbacks=Evaluation(ENV, every_n_batches=500, final_episodes=2 if brief else 100),
    )
    trainer.fit(SAC(), datamodule=data)


if __name__ == "__main__":
    main()
