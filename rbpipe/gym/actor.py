"""Runs a policy in environments: seeds each episode, and keeps what the policy must remember."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rbpipe.gym.environments import Environments, Step
from rbpipe.gym.policies import Policy, takes_info, to_decision, to_state
from rbpipe.gym.spaces import Fields, map_leaves, redraw
from rbpipe.gym.wrappers import Statistics

_EPISODE_SEEDS, _ACTION_SEEDS = 0, 1


class Actor:
    """Every seed follows from ``seeds`` and a place in an episode, so no generator is saved."""

    def __init__(self, envs: Environments, seeds: np.random.SeedSequence) -> None:
        self.envs, self._seeds = envs, seeds
        self.numbers = np.zeros(envs.num_envs, dtype=np.int64)  # of each one's episode
        self._lengths = np.zeros(envs.num_envs, dtype=np.int64)
        self._returns = np.zeros(envs.num_envs)
        self.finished: list[tuple[float, int]] = []  # the returns and lengths of the last step's
        self.statistics_at_reset: Statistics = {}  # noted for an exact resume
        self.is_mid_step = False  # stays true if the environments' step raises
        self._inspected: tuple[Policy | None, bool] = None, False
        # Rows hold these two, so they are replaced, and never changed in place.
        self.frames: Fields = None
        self.state: Fields = None
        if (shapes := envs.config.state_shape) is not None:
            self.state = map_leaves(lambda own: np.zeros((envs.num_envs, *own), "f4"), shapes)

    def reset(self, envs: np.ndarray | None = None) -> None:
        """Begins the episodes that ``numbers`` has for these environments, or for all."""
        envs = np.ones(self.envs.num_envs, dtype=bool) if envs is None else envs
        if self.envs.exact_resume:
            self.statistics_at_reset = self.envs.normalizers.read()
        seeds = [
            self._seed(_EPISODE_SEEDS, at, number) if envs[at] else None
            for at, number in enumerate(self.numbers.tolist())
        ]
        self.envs.reset(envs, seeds)
        self._forget(envs)

    def step(self, policy: Policy | None) -> Step:
        """Acts at random without a policy."""
        state = self.state
        actions, extras = (self._random_actions(), {}) if policy is None else self._act(policy)
        step = self.advance(actions)
        step.rows.update(extras)
        if state is not None:
            step.rows["recurrent_state"] = state
        return step

    def advance(self, actions: Any) -> Step:
        self.is_mid_step = True
        step = self.envs.step(actions)
        self._returns += step.rows["next"]["reward"][:, 0] * step.valid
        self._lengths += step.valid
        ended = self._returns[step.done].tolist(), self._lengths[step.done].tolist()
        self.finished = list(zip(*ended, strict=True))
        if self.frames is not None:
            self.frames = map_leaves(pushed, self.frames, self.envs.observation)
        if self.envs.reset_themselves and step.restarted.any():
            self.numbers += step.restarted
            self._forget(step.restarted)
        elif not self.envs.reset_themselves and self.finished:
            self.numbers += step.done
            self.reset(step.done)
        self.is_mid_step = False
        return step

    def _forget(self, envs: np.ndarray) -> None:
        """The current observations of these environments open an episode."""
        self._returns[envs] = self._lengths[envs] = 0
        if self.state is not None:
            self.state = map_leaves(lambda part: _replaced(part, envs, 0), self.state)
        if (size := self.envs.config.frame_stack) is None:
            return

        def refilled(leaf: Any, stack: Any = None) -> Any:
            if isinstance(leaf, list):  # text is not stacked
                return leaf
            fresh = np.repeat(leaf[envs, None], size, axis=1)
            return fresh if stack is None else _replaced(stack, envs, fresh)

        stacks = () if self.frames is None else (self.frames,)
        self.frames = map_leaves(refilled, self.envs.observation, *stacks)

    def _seed(self, *key: int) -> int:
        seeds = np.random.SeedSequence(self._seeds.entropy, spawn_key=self._seeds.spawn_key + key)
        return int(seeds.generate_state(1)[0]) >> 1  # some environments take only an int32

    def _random_actions(self) -> Any:
        # No two steps have the same number and length of the first environment's episode.
        seed = self._seed(_ACTION_SEEDS, int(self.numbers[0]), int(self._lengths[0]))
        actions = self.envs.random_actions(seed)
        for fields in (self.envs.observation, self.envs.info):
            if isinstance(fields, dict) and "action_mask" in fields:
                rng = np.random.default_rng(seed)
                redraw(self.envs.action_space, actions, fields["action_mask"], rng)
        return actions

    @torch.no_grad()
    def _act(self, policy: Policy) -> tuple[Any, dict[str, Fields]]:
        envs = self.envs
        observation = self._to_torch(envs.observation if self.frames is None else self.frames)
        if self.state is None:
            return to_decision(envs.action_space, self._call(policy, observation), envs.num_envs)
        state = map_leaves(torch.tensor, self.state)
        state = tuple(state.values()) if isinstance(state, dict) else state
        pair = self._call(policy, observation, state)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                "With state_shape, the policy must return a pair: (actions, state), or "
                '({"action": ..., ...}, state) to store more.'
            )
        decision = to_decision(envs.action_space, pair[0], envs.num_envs)
        self.state = to_state(pair[1], self.state)  # last, so that a refusal changes nothing
        return decision

    def _call(self, policy: Policy, *arguments: Any) -> Any:
        infos = self.envs.infos
        if infos.keys and policy is not self._inspected[0]:
            self._inspected = policy, takes_info(policy)
        keywords = {"info": self._to_torch(self.envs.info)} if self._inspected[1] else {}
        try:
            return policy(*arguments, **keywords)
        except KeyError:
            if keywords:
                infos.check_found()  # names the likely cause
            raise
        except TypeError as error:
            if not infos.keys and "argument: 'info'" in str(error):
                raise TypeError("The policy needs info. Choose it with info_keys=.") from error
            raise

    def _to_torch(self, fields: Fields) -> Any:
        # Copied, so that a policy that normalises in place cannot change what is stored.
        leaves = map_leaves(
            lambda leaf: list(leaf) if isinstance(leaf, list) else torch.from_numpy(leaf.copy()),
            fields,
        )
        return TensorDict(leaves, [self.envs.num_envs]) if isinstance(leaves, dict) else leaves


def pushed(stack: Any, leaf: Any) -> Any:
    return leaf if isinstance(leaf, list) else np.concatenate([stack[:, 1:], leaf[:, None]], axis=1)


def _replaced(array: np.ndarray, envs: np.ndarray, values: Any) -> np.ndarray:
    array = array.copy()
    array[envs] = values
    return array
