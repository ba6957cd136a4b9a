"""A world model that learns from slices of pixels to predict frames from actions.

Frames are stored once, as uint8, and a stage turns them into floats ahead of the training step.
The model sees two frames of a slice and has to imagine the rest.

python examples/world_model.py
"""

import argparse

import gymnasium
import lightning
import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rbpipe import (
    GymCollector,
    LazyTensorStorage,
    ReplayBuffer,
    ReplayDataModule,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rbpipe.recipes.networks import MLP

SIDE, LATENT, SLICES, SLICE_LENGTH, SEEN = 24, 128, 16, 8, 2


class PendulumPixels(gymnasium.ObservationWrapper):
    """Draws the pendulum's tip as a soft spot, which needs no renderer."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
        self.rows, self.columns = np.meshgrid(*[np.linspace(-1.4, 1.4, SIDE)] * 2, indexing="ij")

    def observation(self, observation: np.ndarray) -> np.ndarray:
        distance = np.hypot(self.rows + observation[0], self.columns - observation[1])
        return (255 * np.exp(-((distance / 0.3) ** 2))).astype(np.uint8)


def scale_pixels(batch: TensorDict) -> TensorDict:
    for key in ["observation", ("next", "observation")]:
        batch[key] = batch[key] / 255
    return batch


class WorldModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = MLP(SEEN * SIDE * SIDE, LATENT, hidden=[256])
        self.dynamics = nn.GRU(1, LATENT, batch_first=True)
        self.decoder = MLP(LATENT, SIDE * SIDE, hidden=[256])

    def imagine(self, batch: TensorDict) -> Tensor:
        """The frames that follow the seen ones, as [slices, time, side, side]."""
        latent = self.encoder(batch["observation"][:, :SEEN].flatten(1)).tanh()
        latents, _ = self.dynamics(batch["action"][:, SEEN - 1 :], latent[None])
        return self.decoder(latents).unflatten(-1, (SIDE, SIDE))

    def training_step(self, batch: TensorDict) -> Tensor:
        future = batch["next", "observation"][:, SEEN - 1 :]
        return nn.functional.mse_loss(self.imagine(batch), future)

    def validation_step(self, batch: TensorDict) -> None:
        last_seen = batch["observation"][:, SEEN - 1 : SEEN]
        future = batch["next", "observation"][:, SEEN - 1 :]
        errors = {
            "model_error": (self.imagine(batch) - future).square().mean(),
            "still_frame_error": (last_seen - future).square().mean(),
        }
        self.log_dict(errors, prog_bar=True, batch_size=len(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3, fused=True)


def record(steps: int, sampler_class: type) -> ReplayBuffer:
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(steps, ndim=2, share_next=True),
        sampler=sampler_class(slice_len=SLICE_LENGTH, output_layout="batch_time"),
        batch_size=SLICES * SLICE_LENGTH,
        transform=scale_pixels,
        prefetch=2,
    )
    with GymCollector(
        "Pendulum-v1", num_envs=4, wrappers=[PendulumPixels], warmup_steps=steps
    ) as random_player:
        random_player.collect(buffer, steps)
    return buffer


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brief", action="store_true", help="only show that it runs")
    brief = parser.parse_args(argv).brief
    lightning.seed_everything(0)

    data = ReplayDataModule(
        record(1000 if brief else 40_000, SliceSampler),
        val_buffer=record(200 if brief else 4000, SliceSamplerWithoutReplacement),
        batches_per_epoch=5 if brief else 500,
    )
    trainer = lightning.Trainer(
        max_epochs=1 if brief else 5, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(WorldModel(), datamodule=data)
    print(
        "Squared error on new episodes: {model_error:.4f}, against {still_frame_error:.4f} for "
        "repeating the last frame seen".format(**trainer.callback_metrics)
    )


if __name__ == "__main__":
    main()
