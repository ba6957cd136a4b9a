"""Scores a policy by whole episodes."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from rbpipe.arguments import count
from rbpipe.gym.actor import Actor
from rbpipe.gym.environments import EnvConfig, Environments, EnvSource, EnvWrapper, StateShape
from rbpipe.gym.infos import InfoKeys
from rbpipe.gym.policies import Policy, frozen_statistics
from rbpipe.gym.wrappers import Statistics


def evaluate(
    policy: Policy,
    env: EnvSource,
    episodes: int = 20,
    *,
    seed: int | Sequence[int] = 0,
    num_envs: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[EnvWrapper] = (),
    frame_stack: int | None = None,
    state_shape: StateShape | None = None,
    info_keys: InfoKeys = (),
) -> np.ndarray:
    """Plays whole episodes and gives their returns. The keywords are those of `GymCollector`.

    Example:
        >>> from rbpipe.recipes.evaluation import evaluate
        >>> def balance(observation):
        ...     return (observation[:, 2] + observation[:, 3] > 0).long()
        >>> evaluate(balance, "CartPole-v1", episodes=3, env_kwargs={"max_episode_steps": 100})
        array([100., 100., 100.])
    """
    config = EnvConfig(env, num_envs, env_kwargs, wrappers, frame_stack, state_shape, info_keys)
    return play(policy, config, count("episodes", episodes), np.random.SeedSequence(seed), {})


def play(
    policy: Policy,
    config: EnvConfig,
    episodes: int,
    seeds: np.random.SeedSequence,
    statistics: Statistics,
) -> np.ndarray:
    with closing(Environments(config)) as envs, frozen_statistics(policy):
        envs.normalizers.write(statistics)
        actor = Actor(envs, seeds)
        actor.reset()
        # Each environment has a fixed share: taking the first to end would favour short episodes.
        remaining = np.bincount(np.arange(episodes) % envs.num_envs, minlength=envs.num_envs)
        returns = []
        while remaining.any():
            ended = np.flatnonzero(actor.step(policy).done)
            for at, (total, _) in zip(ended, actor.finished, strict=True):
                if remaining[at]:
                    returns.append(total)
                    remaining[at] -= 1
    return np.array(returns)
