"""Records Pendulum episodes of mixed quality as an .npz file, for configs/iql_pendulum.yaml.

A scripted controller drives, but in each episode a share of its actions, from none to all, is
replaced by random ones. The good behaviour is in the data, and a learner has to pick it out.
"""

import argparse
from pathlib import Path

import gymnasium
import numpy as np


def controller(observation):
    """Pumps in the energy of the upright position, and balances once it is near."""
    cosine, sine, speed = observation
    if cosine > 0.85:
        torque = -10 * np.arctan2(sine, cosine) - 2 * speed
    else:
        torque = speed * (15 * (1 - cosine) - speed**2 / 2)
    return np.clip([torque], -2, 2).astype(np.float32)


def steps(episodes):
    with gymnasium.make("Pendulum-v1") as env:
        rng = np.random.default_rng(0)
        env.action_space.seed(0)
        for episode in range(episodes):
            observation, _ = env.reset(seed=episode)
            random_share, done = np.sqrt(rng.random()), False
            while not done:
                at_random = rng.random() < random_share
                action = env.action_space.sample() if at_random else controller(observation)
                successor, reward, terminated, truncated, _ = env.step(action)
                yield observation, action, successor, np.float32(reward), terminated, truncated
                observation, done = successor, terminated or truncated


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/pendulum.npz"))
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--episodes", type=int, default=300)
    size.add_argument("--brief", action="store_const", dest="episodes", const=10, help="only 10")
    arguments = parser.parse_args(argv)
    if arguments.episodes < 1:
        parser.error("--episodes must be at least 1")
    if arguments.out.suffix != ".npz" or arguments.out.exists():
        parser.error(f"--out must name a new .npz file, and {arguments.out} is not one")

    names = ("observations", "actions", "next_observations", "rewards", "terminals", "timeouts")
    columns = map(np.array, zip(*steps(arguments.episodes), strict=True))
    arrays = dict(zip(names, columns, strict=True))
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    np.savez(arguments.out, **arrays)
    mean_return = arrays["rewards"].sum() / arguments.episodes
    print(f"{arguments.out}: {len(arrays['rewards'])} steps, mean return {mean_return:.1f}")


if __name__ == "__main__":
    main()
