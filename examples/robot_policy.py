"""Trains a small policy that predicts action chunks from a LeRobot dataset's cameras and state.

examples/record_lerobot.py makes a dataset to try it on.
"""

import argparse

import torch
from lightning.pytorch import Trainer, seed_everything

from rbpipe import Normalize, ReplayDataModule, Window, split_dataset
from rbpipe.recipes.visuomotor import VisuomotorChunking

CHUNK = 8


def errors(policy, val, normalize):
    """In the robot's own units: the policy's, and that of always taking the mean action."""
    ours, constant = [], []
    for batch in val:
        real, chunk = ~batch["action_is_pad"], policy(batch["observation"])
        actions = normalize.undo(batch["action"], "action")
        ours.append((normalize.undo(chunk, "action") - actions)[real])
        constant.append((normalize.stats["action", "mean"] - actions)[real])
    return [torch.cat(each).abs().mean().item() for each in (ours, constant)]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "dataset", help="a LeRobot folder or id, with cameras under observation.images"
    )
    parser.add_argument("--episodes", type=int, nargs="+", help="use only these")
    parser.add_argument("--brief", action="store_true", help="one epoch, and not eight")
    arguments = parser.parse_args(argv)
    seed_everything(0, verbose=False)

    normalize = Normalize({"observation.state": "mean_std", "action": "mean_std"})
    train, val = split_dataset(
        arguments.dataset,
        0.1,
        episodes=arguments.episodes,
        fields=["observation", "action"],
        images="jpeg",
        resize=(64, 64),
        views=Window({"action": range(CHUNK)}),
        transform=normalize,
        batch_size=64,
        prefetch=2,
    )
    row = train[0]
    cameras = list(row["observation", "images"].keys())
    sizes = len(row["observation", "state"]), len(row["action"])
    policy = VisuomotorChunking(cameras, *sizes, CHUNK)
    trainer = Trainer(max_epochs=1 if arguments.brief else 8, default_root_dir="runs/robot_policy")
    trainer.fit(policy, ReplayDataModule(train, val_buffer=val))

    with torch.no_grad():
        ours, constant = errors(policy.cpu().eval(), val, normalize)
    print(f"Absolute error on new episodes: {ours:.4f}, against {constant:.4f} for the mean action")


if __name__ == "__main__":
    main()
