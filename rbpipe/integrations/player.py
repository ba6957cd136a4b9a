"""Runs a policy in environments, keeping what it must remember within an episode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rbpipe.integrations.environments import Environments, Step
from rbpipe.integrations.policies import Decision, Policy, takes_info, to_decision
from rbpipe.integrations.spaces import Fields, map_leaves, to_numpy


class Player:
    """Holds each environment's recent frames, recurrent state and running return."""

    def __init__(
        self,
        envs: Environments,
        seeds: np.random.SeedSequence,
        frame_stack: int | None,
        state_shape: Sequence[int] | None,
    ) -> None:
        if state_shape is not None and np.ndim(state_shape) != 1:
            raise TypeError(f"state_shape is a list of sizes, such as [64], not {state_shape!r}.")
        envs.reset(seeds)
        self.envs = envs
        self.returns = np.zeros(envs.num_envs)
        self.lengths = np.zeros(envs.num_envs, dtype=np.int64)
        self._ended = np.zeros(envs.num_envs, dtype=bool)
        self._frames = None
        if frame_stack is not None:
            self._frames = map_leaves(lambda leaf: _repeat(leaf, frame_stack), envs.observation)
        self.recurrent_state: np.ndarray | None = None  # replaced, and never changed in place
        if state_shape is not None:
            self.recurrent_state = np.zeros((envs.num_envs, *state_shape), dtype=np.float32)
        self.is_mid_step = False  # stays true if the environments' step raises
        self._inspected: Policy | None = None
        self._inspected_takes_info = False

    def step(self, policy: Policy | None) -> Step:
        """Acts at random without a policy. `returns` and `lengths` then include this step."""
        state = self.recurrent_state
        decision = Decision(self.envs.random_actions(), {}) if policy is None else self._act(policy)
        return self._advance(decision, state)

    def repeat(self, actions: Any) -> None:
        """Takes a step that was decided earlier."""
        self._advance(Decision(actions, {}), None)

    def restart(self, restarted: np.ndarray) -> None:
        """These environments were reset in the middle of an episode."""
        self._forget(restarted)
        self._ended = self._ended | restarted

    def _advance(self, decision: Decision, state: np.ndarray | None) -> Step:
        self.is_mid_step = True
        step = self.envs.step(decision.actions)
        if decision.extras:
            step = step._replace(rows=step.rows | decision.extras, extra_keys=(*decision.extras,))
        if state is not None:
            step.rows["recurrent_state"] = state
        if self._frames is not None:
            self._frames = map_leaves(_push, self._frames, self.envs.observation)
        self._forget(step.restarted)
        outcome = step.rows["next"]
        self.returns[self._ended] = self.lengths[self._ended] = 0
        self.returns += outcome["reward"][:, 0] * step.valid
        self.lengths += step.valid
        self._ended = outcome["done"][:, 0]
        self.is_mid_step = False
        return step

    def rollout_step(self, policy: Policy) -> Step:
        """Spends no step on a reset that it can avoid. The rows hold whole stacks of frames."""
        self._forget(self.envs.reset_early())
        if self._frames is None:
            return self.step(policy)
        seen = map_leaves(_copy, self._frames)
        step = self.step(policy)
        outcome = step.rows["next"]
        step.rows["observation"] = seen
        outcome["observation"] = map_leaves(_push, map_leaves(_copy, seen), outcome["observation"])
        return step

    def _forget(self, restarted: np.ndarray) -> None:
        """The current observations of these environments open an episode."""
        if not restarted.any():
            return
        if self.recurrent_state is not None:
            self.recurrent_state = self.recurrent_state.copy()  # a row may hold the old one
            self.recurrent_state[restarted] = 0
        if self._frames is not None:
            self._frames = map_leaves(
                lambda stack, leaf: _refill(stack, leaf, restarted),
                self._frames,
                self.envs.observation,
            )

    @torch.no_grad()
    def _act(self, policy: Policy) -> Decision:
        fields = self.envs.observation if self._frames is None else self._frames
        observation = _to_torch(fields, self.envs.num_envs)
        if self.recurrent_state is None:
            output = self._call(policy, observation)
            return to_decision(self.envs.action_space, output, self.envs.num_envs)
        pair = self._call(policy, observation, torch.from_numpy(self.recurrent_state.copy()))
        if isinstance(pair, Mapping):
            raise TypeError(
                "With state_shape, the policy must return a pair, and it returned only a "
                'dict. Return ({"action": ..., ...}, state).'
            )
        output, state = pair
        if tuple(state.shape) != self.recurrent_state.shape:
            raise ValueError(
                f"The policy returned a state of shape {list(state.shape)}, but was given "
                f"{list(self.recurrent_state.shape)}. Set state_shape to one environment's state."
            )
        decision = to_decision(self.envs.action_space, output, self.envs.num_envs)
        self.recurrent_state = to_numpy(state).astype(np.float32)  # once nothing can be refused
        return decision

    def _call(self, policy: Policy, *arguments: Any) -> Any:
        envs = self.envs
        if not envs.info_reader.has_keys:
            try:
                return policy(*arguments)
            except TypeError as error:
                if "argument: 'info'" in str(error):
                    raise TypeError("The policy needs info. Choose it with info_keys=.") from error
                raise
        if policy is not self._inspected:
            self._inspected, self._inspected_takes_info = policy, takes_info(policy)
        if not self._inspected_takes_info:
            return policy(*arguments)
        try:
            return policy(*arguments, info=_to_torch(envs.info, envs.num_envs))
        except KeyError:
            envs.info_reader.check_found()  # names the likely cause
            raise


def _to_torch(fields: Fields, num_envs: int) -> Any:
    # Copied, so that a policy that normalises in place cannot change what is stored.
    leaves = map_leaves(
        lambda leaf: list(leaf) if isinstance(leaf, list) else torch.from_numpy(leaf.copy()), fields
    )
    return TensorDict(leaves, batch_size=[num_envs]) if isinstance(leaves, dict) else leaves


def _repeat(leaf: Any, count: int) -> Any:
    """Text is not stacked."""
    return leaf if isinstance(leaf, list) else np.repeat(leaf[:, None], count, axis=1)


def _copy(leaf: Any) -> Any:
    return leaf.copy()


def _push(stack: Any, leaf: Any) -> Any:
    if isinstance(leaf, list):
        return leaf
    stack[:, :-1] = stack[:, 1:]
    stack[:, -1] = leaf
    return stack


def _refill(stack: Any, leaf: Any, restarted: np.ndarray) -> Any:
    if isinstance(leaf, list):
        return leaf
    stack[restarted] = leaf[restarted, None]
    return stack
