"""Fills a replay buffer from Gymnasium environments."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch

from rbpipe.arguments import amount, count, optional_count
from rbpipe.integrations.environments import Environments, EnvSource, EnvWrapper, Step
from rbpipe.integrations.rollout import Policy, Rollout
from rbpipe.integrations.spaces import map_leaves
from rbpipe.settings import FixedArguments

_RECENT_EPISODES = 20


class GymCollector(FixedArguments):
    """Steps Gymnasium environments with a policy and writes the transitions to a buffer.

    Give it to `ReplayDataModule(collector=...)`, or call `collect` from a loop of your own.
    A step is one transition of one environment, so it is one row.

    Args:
        env: An environment id, an environment (single or vector), or a function that builds one.
        num_envs: How many copies to run side by side. An id then goes to `gymnasium.make_vec`.
        env_kwargs: Keywords for `gymnasium.make`, `gymnasium.make_vec` or the function.
        wrappers: Applied in order to each single environment.
        policy: Maps a batch of observations, one per environment, to a batch of actions. Under
            a `ReplayDataModule` the default is the LightningModule's `act` method.
        warmup_steps: How many steps are taken at random before the policy acts.
        steps_per_batch: Steps per training batch under a `ReplayDataModule`; may be a fraction.
        frame_stack: Show the policy this many recent observations, as `FrameStack` does in a
            batch. Rows still hold single frames.
        state_shape: The shape of a recurrent policy's state. It is then called as
            `action, state = policy(observation, state)`, with zeros at the start of an episode,
            and rows hold the state that it was given as `recurrent_state`.
        stream: The streams of an `ndim=2` storage to write to, one per environment. The default
            is all of them.
        seed: Seeds the environments and the random steps. The default is drawn from torch's
            global generator.
    """

    _fixed_arguments = (
        *("env", "num_envs", "env_kwargs", "wrappers", "policy", "warmup_steps"),
        *("steps_per_batch", "frame_stack", "state_shape", "stream", "seed"),
    )

    def __init__(
        self,
        env: EnvSource,
        *,
        num_envs: int | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: Sequence[EnvWrapper] = (),
        policy: Policy | None = None,
        warmup_steps: int = 0,
        steps_per_batch: float = 1.0,
        frame_stack: int | None = None,
        state_shape: Sequence[int] | None = None,
        stream: int | Sequence[int] | None = None,
        seed: int | None = None,
    ) -> None:
        num_envs = optional_count("num_envs", num_envs)
        self._env_arguments = (env, num_envs, env_kwargs, tuple(wrappers))
        self._policy = policy
        self._warmup_steps = count("warmup_steps", warmup_steps, least=0)
        self._steps_per_batch = amount("steps_per_batch", steps_per_batch)
        self._frame_stack = optional_count("frame_stack", frame_stack)
        self._state_shape = state_shape
        self._streams = None if stream is None else np.atleast_1d(stream).tolist()
        self._seed = int(torch.randint(2**62, ())) if seed is None else count("seed", seed, least=0)
        self._rank = 0

        self._steps = 0
        self._steps_owed = 0.0
        self._episodes = 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_EPISODES)

        self._rollout: Rollout | None = None
        self._buffer: Any = None
        self._training: tuple[Any, Policy] | None = None

    def collect(self, buffer: Any, steps: int, policy: Policy | None = None) -> int:
        """Writes `steps` rows to `buffer`, and returns how many it wrote.

        Environments step together, so that can be up to `num_envs - 1` more. Episodes go on from
        one call to the next. `policy` replaces the collector's own for this call.
        """
        steps = count("steps", steps, least=0)
        policy = self._policy if policy is None else policy
        if policy is None and steps > max(self._warmup_steps - self._steps, 0):
            raise ValueError(
                "GymCollector has no policy for the steps after its warm-up. Pass policy=, or "
                "raise warmup_steps to act at random throughout."
            )
        rollout = self._attach(buffer)
        written = 0
        while written < steps:
            step = rollout.step(policy if self._steps >= self._warmup_steps else None)
            # Should the write fail, the next call must not bridge the gap that it leaves.
            self._buffer = None
            self._write(buffer, step)
            self._buffer = buffer
            written += self._tally(rollout, step)
        return written

    def start(self, buffer: Any, policy: Policy | None = None, *, rank: int = 0) -> None:
        """Prepares for `before_batch`: resets the environments and finishes the warm-up.

        The collector's own policy wins over `policy`. Each `rank` gets other episodes.
        """
        policy = policy if self._policy is None else self._policy
        if policy is None:
            raise ValueError(
                "GymCollector has no policy. Give the LightningModule an act(observation) method "
                "that returns actions, or pass GymCollector(policy=...)."
            )
        self.close()
        self._rank = rank
        self.collect(buffer, max(self._warmup_steps - self._steps, 0), policy)
        self._training = (buffer, policy)

    def before_batch(self) -> None:
        """Takes one training batch's share of steps."""
        if self._training is None:
            raise RuntimeError("Call start(buffer, policy) before before_batch().")
        buffer, policy = self._training
        self._steps_owed += self._steps_per_batch
        if self._steps_owed > 0:
            self._steps_owed -= self.collect(buffer, math.ceil(self._steps_owed), policy)

    def stats(self) -> dict[str, float]:
        """Totals, and the mean return and length of the last 20 episodes once one has ended."""
        stats = {"env_steps": float(self._steps), "episodes": float(self._episodes)}
        if self._recent:
            returns, lengths = zip(*self._recent, strict=True)
            stats |= {"episode_return": fmean(returns), "episode_length": fmean(lengths)}
        return stats

    def state_dict(self) -> dict[str, Any]:
        """The counters and the seed, from which every later random choice is derived."""
        return {
            "seed": self._seed,
            "steps": self._steps,
            "steps_owed": self._steps_owed,
            "episodes": self._episodes,
            "recent": list(self._recent),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the counters. Environments cannot be saved, so they start new episodes."""
        self.close()
        self._seed = state["seed"]
        self._steps = state["steps"]
        self._steps_owed = state["steps_owed"]
        self._episodes = state["episodes"]
        self._recent = deque(state["recent"], maxlen=_RECENT_EPISODES)

    def close(self) -> None:
        """Closes the environments that the collector built. A later call builds them again."""
        if self._rollout is not None:
            self._rollout.envs.close()
        self._rollout = self._buffer = self._training = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _attach(self, buffer: Any) -> Rollout:
        if self._rollout is None:
            # The streams are part of the seed so that forked actors do not play the same episodes.
            key = (self._rank, self._steps, *(self._streams or ()))
            self._rollout = Rollout(
                Environments(*self._env_arguments),
                np.random.SeedSequence(self._seed, spawn_key=key),
                self._frame_stack,
                self._state_shape,
            )
        if buffer is not self._buffer:
            self._check_layout(buffer, self._rollout.envs.num_envs)
            # What the buffer already holds is not continued by the rows to come.
            buffer.end_episodes(stream=self._streams)
            self._buffer = buffer
        return self._rollout

    def _check_layout(self, buffer: Any, num_envs: int) -> None:
        if buffer.storage.ndim == 2:
            if self._streams is not None and len(self._streams) != num_envs:
                raise ValueError(
                    f"stream={self._streams} names {len(self._streams)} stream(s) for {num_envs} "
                    "environment(s). Give one stream per environment."
                )
        elif self._streams is not None:
            raise ValueError("stream= needs a storage with ndim=2. Set that, or leave stream out.")
        elif num_envs > 1 and buffer.needs_episodes:
            raise ValueError(
                f"The steps of {num_envs} environments would be interleaved in this flat storage, "
                "but its sampler, views or share_next read consecutive rows as one episode. "
                "Build the storage with ndim=2, which gives each environment its own stream."
            )

    def _write(self, buffer: Any, step: Step) -> None:
        if not step.valid.any():
            return
        if buffer.storage.ndim == 2:
            buffer.add(step.rows, stream=self._streams, mask=step.valid)
        elif step.valid.all():
            buffer.extend(step.rows)
        else:
            buffer.extend(map_leaves(lambda leaf: _select(leaf, step.valid), step.rows))

    def _tally(self, rollout: Rollout, step: Step) -> int:
        for position in np.flatnonzero(step.rows["next"]["done"]):
            self._episodes += 1
            self._recent.append((float(rollout.returns[position]), int(rollout.lengths[position])))
        written = int(np.count_nonzero(step.valid))
        self._steps += written
        return written


def _select(leaf: Any, mask: np.ndarray) -> Any:
    if isinstance(leaf, list):
        return [text for text, keep in zip(leaf, mask, strict=True) if keep]
    return leaf[mask]
