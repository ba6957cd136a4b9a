"""Learns from recorded Pendulum episodes, then goes on learning from its own.

    python examples/record_pendulum.py
    python examples/offline_to_online.py

Kill it at any moment and run it again: it continues from its last checkpoint, with the live rows
that it had then.
"""

import argparse
from pathlib import Path

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from rbpipe import (
    GymCollector,
    LazyTensorStorage,
    Mixture,
    ReplayBuffer,
    ReplayDataModule,
    load_dataset,
)
from rbpipe.recipes.evaluation import Evaluation
from rbpipe.recipes.iql import IQL

ENV, BATCH_SIZE = "Pendulum-v1", 256


class ExploringIQL(IQL):
    def act(self, observation):
        """The collector calls this in train mode, and the evaluation in eval mode."""
        action = super().act(observation)
        if not self.training:
            return action
        noise = action.new_empty(action.shape).normal_(std=0.25 * self.max_action)
        return (action + noise).clamp(-self.max_action, self.max_action)


def fit(model, data, folder, *, epochs, brief):
    """Trains for `epochs` in all, however many runs that takes."""
    checkpoint = ModelCheckpoint(folder, filename="latest", enable_version_counter=False)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        devices=1,
        logger=CSVLogger(folder, name="logs"),
        callbacks=[
            checkpoint,
            Evaluation(ENV, num_envs=20, episodes=20, final_episodes=20 if brief else 100),
        ],
    )
    latest = folder / "latest.ckpt"
    trainer.fit(model, datamodule=data, ckpt_path=latest if latest.exists() else None)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dataset", default="runs/pendulum.npz")
    parser.add_argument("--out", type=Path, default=Path("runs/offline_to_online"))
    parser.add_argument("--brief", action="store_true", help="only show that it runs")
    arguments = parser.parse_args(argv)
    brief = arguments.brief
    batches_per_epoch = 10 if brief else 500
    lightning.seed_everything(0)
    model = ExploringIQL(
        3, 1, max_action=2, hidden=[128, 128], learning_rate=1e-3, gamma=0.98, target_rate=0.02
    )
    demonstrations = load_dataset(arguments.dataset, batch_size=BATCH_SIZE)

    offline = ReplayDataModule(demonstrations, batches_per_epoch=batches_per_epoch)
    fit(model, offline, arguments.out / "offline", epochs=2, brief=brief)

    live = ReplayBuffer(storage=LazyTensorStorage(100_000))
    online = ReplayDataModule(
        Mixture([demonstrations, live], [1, 1], BATCH_SIZE),
        collector=GymCollector(ENV, num_envs=4, warmup_steps=200, steps_per_batch=4),
        batches_per_epoch=batches_per_epoch,
    )
    fit(model, online, arguments.out / "online", epochs=3 if brief else 10, brief=brief)
    print(f"Trained on {len(demonstrations)} recorded and {len(live)} live steps")


if __name__ == "__main__":
    main()
