"""Environments whose every step can be told from its observation, in each kind of vector."""

import io
from functools import partial

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

# Its number differs between Gymnasium's releases.
TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi-"))


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Game(gymnasium.Env):
    """Observes (length, episode, step). Even episodes terminate and odd ones are truncated.

    Its mask allows the one action ``step % 3``, and none at the end. Only steps report a score, and
    only last steps a success.
    """

    observation_space = spaces.Box(0, 10_000, (3,), np.int64)
    action_space = spaces.Discrete(3)

    def __init__(self, length=3):
        self.length, self.episode = length, -1

    def observe(self):
        return np.array([self.length, self.episode, self.time])

    def mask(self):
        return (np.arange(3) == self.time % 3) & (self.time < self.length)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {"action_mask": self.mask()}

    def step(self, action):
        self.time += 1
        ended, odd = self.time == self.length, self.episode % 2 == 1
        info = {"action_mask": self.mask(), "game": {"score": self.time / 2}}
        if ended:
            info["success"] = np.bool_(not odd)
        return self.observe(), self.time, ended and not odd, ended and odd, info


def games(mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, lengths=(2, 5), env=Game, **keywords):
    return kind([partial(env, length) for length in lengths], autoreset_mode=mode, **keywords)


def wrapped_games(**keywords):
    """Behind a wrapper, an environment has to spend a step on its reset."""
    return VectorWrapper(games(**keywords))


def legal_action(observation):
    return observation[:, 2] % 3


class Walk(gymnasium.Env):
    """Its course follows from the seed and every action. An action that its mask forbids raises.

    Observes (a number for the episode, step, a sum of the actions). Only steps report a score.
    """

    observation_space = spaces.Box(0, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, longest=9, is_strict=True):
        self.longest, self.is_strict = longest, is_strict

    def observe(self):
        self.forbidden = int(self.np_random.integers(3))
        observation = np.array([self.name, self.time, self.total], np.float32)
        return observation, {"action_mask": np.arange(3) != self.forbidden}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.time, self.total = self.np_random.random(), 0, 0.0
        self.length = self.np_random.integers(1, self.longest + 1)
        return self.observe()

    def step(self, action):
        if self.is_strict and action == self.forbidden:
            raise ValueError("an illegal move")
        self.time, self.total = self.time + 1, self.total / 2 + action
        (observation, info), ended = self.observe(), self.time == self.length
        early = self.name < 0.5
        reward = self.np_random.random()
        return observation, reward, ended and early, ended and not early, info | {"score": reward}


def walks(mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, **keywords):
    return games(mode, kind, lengths=(2, 9, 30), env=Walk, **keywords)
