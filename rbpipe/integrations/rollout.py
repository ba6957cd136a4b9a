"""Runs a policy in environments, keeping what it must remember within an episode."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rbpipe.integrations.environments import Environments, Step
from rbpipe.integrations.spaces import Fields, map_leaves, to_actions, to_numpy

Policy = Callable[..., Any]


class Rollout:
    """Holds each environment's recent frames, recurrent state and running return."""

    def __init__(
        self,
        envs: Environments,
        seeds: np.random.SeedSequence,
        frame_stack: int | None,
        state_shape: Sequence[int] | None,
    ) -> None:
        envs.reset(seeds)
        self.envs = envs
        self.returns = np.zeros(envs.num_envs)
        self.lengths = np.zeros(envs.num_envs, dtype=np.int64)
        self._ended = np.zeros(envs.num_envs, dtype=bool)
        self._frames = None
        if frame_stack is not None:
            self._frames = map_leaves(lambda leaf: _repeat(leaf, frame_stack), envs.observation)
        self._state = None
        if state_shape is not None:
            self._state = np.zeros((envs.num_envs, *state_shape), dtype=np.float32)

    def step(self, policy: Policy | None) -> Step:
        """Acts at random without a policy. `returns` and `lengths` then include this step."""
        state = self._state
        step = self.envs.step(self.envs.random_actions() if policy is None else self._act(policy))
        if self._state is not None:
            step.rows["recurrent_state"] = state
            self._state = self._state.copy()
            self._state[step.restarted] = 0
        if self._frames is not None:
            self._frames = map_leaves(
                lambda stack, leaf: _push(stack, leaf, step.restarted),
                self._frames,
                self.envs.observation,
            )
        outcome = step.rows["next"]
        self.returns[self._ended] = self.lengths[self._ended] = 0
        self.returns += outcome["reward"][:, 0] * step.valid
        self.lengths += step.valid
        self._ended = outcome["done"][:, 0]
        return step

    @torch.no_grad()
    def _act(self, policy: Policy) -> Any:
        fields = self.envs.observation if self._frames is None else self._frames
        observation = _to_torch(fields, self.envs.num_envs)
        if self._state is None:
            output = policy(observation)
        else:
            output, state = policy(observation, torch.from_numpy(self._state.copy()))
            if tuple(state.shape) != self._state.shape:
                raise ValueError(
                    f"The policy returned a state of shape {list(state.shape)}, but was given "
                    f"{list(self._state.shape)}. Set state_shape to one environment's state."
                )
            self._state = to_numpy(state).astype(np.float32)
        return to_actions(self.envs.action_space, output, self.envs.num_envs)


def _to_torch(fields: Fields, num_envs: int) -> Any:
    # Copied, so that a policy that normalises in place cannot change what is stored.
    leaves = map_leaves(
        lambda leaf: list(leaf) if isinstance(leaf, list) else torch.from_numpy(leaf.copy()), fields
    )
    return TensorDict(leaves, batch_size=[num_envs]) if isinstance(leaves, dict) else leaves


def _repeat(leaf: Any, count: int) -> Any:
    """Text is not stacked."""
    return leaf if isinstance(leaf, list) else np.repeat(leaf[:, None], count, axis=1)


def _push(stack: Any, leaf: Any, restarted: np.ndarray) -> Any:
    if isinstance(leaf, list):
        return leaf
    stack[:, :-1] = stack[:, 1:]
    stack[:, -1] = leaf
    stack[restarted] = leaf[restarted, None]
    return stack
