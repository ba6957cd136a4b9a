"""Fills a replay buffer from Gymnasium environments."""

import math
import warnings
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict

from rbpipe.arguments import amount, count, flag, optional_count
from rbpipe.integrations.environments import Environments, EnvSource, EnvWrapper, Step
from rbpipe.integrations.infos import InfoKeys, info_defaults
from rbpipe.integrations.player import Player
from rbpipe.integrations.policies import Policy
from rbpipe.integrations.replaying import Recorder
from rbpipe.integrations.rollouts import RolloutGrid
from rbpipe.integrations.seeded import Origin, SeededEnvironments
from rbpipe.integrations.spaces import map_leaves
from rbpipe.settings import FixedArguments

_RECENT_EPISODES = 20


class GymCollector(FixedArguments):
    """Steps Gymnasium environments with a policy and writes the transitions to a buffer.

    Give it to `ReplayDataModule(collector=...)`, or call `collect` or `rollout` from a loop of
    your own. A step is one transition of one environment, so it is one row.

    Example:
        >>> from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(1000))
        >>> with GymCollector("CartPole-v1", seed=0) as collector:
        ...     collector.collect(buffer, 100, lambda observation: (observation[:, 2] > 0).long())
        100
        >>> buffer.sample(32)["next", "observation"].shape
        torch.Size([32, 4])

    Args:
        env: An environment id, an environment (single or vector), or a function that builds one.
        num_envs: How many copies to run side by side. An id then goes to `gymnasium.make_vec`.
        env_kwargs: Keywords for `gymnasium.make`, `gymnasium.make_vec` or the function.
        wrappers: Applied in order to each single environment.
        policy: Maps a batch of observations, one per environment, to a batch of actions, or to a
            dict of `"action"` and further fields for the rows. Under a `ReplayDataModule` the
            default is the LightningModule's `act` method.
        warmup_steps: How many steps are taken at random before the policy acts.
        steps_per_batch: Steps per training batch under a `ReplayDataModule`; may be a fraction.
        frame_stack: Show the policy this many recent observations, as `FrameStack` does in a
            batch. Rows still hold single frames.
        state_shape: The shape of a recurrent policy's state. It is then called as
            `action, state = policy(observation, state)`, with zeros at the start of an episode,
            and rows hold the state that it was given as `recurrent_state`.
        info_keys: Keys of the environments' `info`, which rows hold under `info` and
            `("next", "info")`. A policy with a parameter `info` is given them. As a dict, it also
            has each key's value for steps that do not report it; that is otherwise zero.
        stream: The streams of an `ndim=2` storage to write to, one per environment. The default
            is all of them.
        seed: Seeds the environments and the random steps. The default is drawn from torch's
            global generator.
        exact_resume: Seed each episode by itself and keep the actions of the unfinished ones, so
            that they are replayed and go on after `load_state_dict` or `close`.
    """

    _fixed_arguments = (
        *("env", "num_envs", "env_kwargs", "wrappers", "policy", "warmup_steps"),
        *("steps_per_batch", "frame_stack", "state_shape", "info_keys", "stream", "seed"),
        "exact_resume",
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
        info_keys: InfoKeys = (),
        stream: int | Sequence[int] | None = None,
        seed: int | None = None,
        exact_resume: bool = False,
    ) -> None:
        num_envs = optional_count("num_envs", num_envs)
        self._env_arguments = (env, num_envs, env_kwargs, tuple(wrappers), info_defaults(info_keys))
        self._policy = policy
        self._warmup_steps = count("warmup_steps", warmup_steps, least=0)
        self._steps_per_batch = amount("steps_per_batch", steps_per_batch)
        self._frame_stack = optional_count("frame_stack", frame_stack)
        self._state_shape = state_shape
        self._streams = None if stream is None else np.atleast_1d(stream).tolist()
        self._seed = int(torch.randint(2**62, ())) if seed is None else count("seed", seed, least=0)
        self._rank = 0
        self._recorder = Recorder(self._streams) if flag("exact_resume", exact_resume) else None

        self._steps = 0
        self._steps_owed = 0.0
        self._dropped_steps = 0
        self._episodes = 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_EPISODES)

        self._envs: Environments | None = None
        self._player: Player | None = None
        self._buffer: Any = None
        self._training: tuple[Any, Policy] | None = None
        self._rollout_policy: Policy | None = None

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
        player = self._attach(buffer)
        try:
            return self._collect(player, buffer, steps, policy)
        except BaseException:
            # The environments may be ahead of the player, or of the record that is replayed.
            if player.is_mid_step or self._recorder is not None:
                self._close_envs()
            raise

    def _collect(self, player: Player, buffer: Any, steps: int, policy: Policy | None) -> int:
        written = 0
        while written < steps:
            step = player.step(policy if self._steps >= self._warmup_steps else None)
            # Should the step not be written, the next call must not bridge the gap that it leaves.
            self._buffer = None
            if step.extra_keys and self._warmup_steps:
                raise ValueError(
                    f"The policy adds {list(step.extra_keys)} to its rows, which the random steps "
                    "of the warm-up cannot have. Set warmup_steps=0, and let the policy explore."
                )
            self._write(buffer, step)
            rows = int(np.count_nonzero(step.valid))
            self._note(player, rows)
            self._buffer = buffer
            self._count_episodes(player, step)
            self._steps += rows
            written += rows
        return written

    def rollout(self, steps: int, policy: Policy | None = None) -> TensorDict:
        """The next `steps` transitions of each environment, shaped `[envs, steps]`.

        All are made in this call, and episodes go on from one call to the next. Where resets cost
        some environments a step, the others run on meanwhile. Those steps are dropped, and the
        row before them is marked as truncated. `policy` replaces the collector's own for this call.
        """
        steps = count("steps", steps)
        if policy is None:
            policy = self._policy if self._rollout_policy is None else self._rollout_policy
        if policy is None:
            raise ValueError("GymCollector has no policy for a rollout. Pass policy=.")
        if self._steps < self._warmup_steps:
            raise ValueError(
                "Every step of a rollout is the policy's, and the random warm-up is not over. "
                "Leave warmup_steps out, or collect() those steps first."
            )
        player = self._playing()
        grid = RolloutGrid(player.envs.num_envs, steps)
        self._buffer = None  # these steps are missing from it
        try:
            while not grid.is_full:
                step = player.rollout_step(policy)
                grid.add(step)
                self._count_episodes(player, step)
            rollout = grid.finish()
            self._note(player)
        except BaseException:
            self._close_envs()  # no episode may go on past the steps that are lost
            raise
        self._steps += rollout.numel()
        self._dropped_steps += int(grid.dropped.sum())
        return rollout

    def count_envs(self) -> int:
        """How many environments there are. It builds them if it has to."""
        return self._built().num_envs

    def start(self, buffer: Any, policy: Policy | None = None, *, rank: int = 0) -> None:
        """Prepares for `before_batch`: resets the environments and finishes the warm-up.

        The collector's own policy wins over `policy`. Each `rank` gets other episodes.
        """
        policy = self._begin_training(policy, rank)
        self.collect(buffer, max(self._warmup_steps - self._steps, 0), policy)
        self._training = (buffer, policy)

    def start_rollouts(self, policy: Policy | None = None, *, rank: int = 0) -> None:
        """As `start`, for training by `rollout`, which then needs no policy of its own."""
        given = {
            "warmup_steps": self._warmup_steps > 0,
            "steps_per_batch": self._steps_per_batch != 1,
            "stream": self._streams is not None,
        }
        if unused := [name for name, is_given in given.items() if is_given]:
            raise ValueError(
                f"The collector's {' and '.join(unused)} would have no effect: the policy makes "
                "each rollout in one go, and it fills the whole buffer. Leave that out."
            )
        self._rollout_policy = self._begin_training(policy, rank)
        if self._recorder is not None:
            self._playing()  # now, before a trainer restores the global generators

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
        if self._dropped_steps:
            stats["dropped_steps"] = float(self._dropped_steps)
        if self._recent:
            returns, lengths = zip(*self._recent, strict=True)
            stats |= {"episode_return": fmean(returns), "episode_length": fmean(lengths)}
        return stats

    def state_dict(self) -> dict[str, Any]:
        """The counters and the seed, from which every later random choice is derived.

        With `exact_resume`, it also has the actions of the unfinished episodes.
        """
        state = {
            "seed": self._seed,
            "steps": self._steps,
            "steps_owed": self._steps_owed,
            "dropped_steps": self._dropped_steps,
            "episodes": self._episodes,
            "recent": list(self._recent),
        }
        if self._recorder is not None:
            state["unfinished"] = self._recorder.state(self._buffer)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the counters. Without `exact_resume`, the environments start new episodes."""
        if self._recorder is not None and "unfinished" not in state and state["steps"]:
            warnings.warn(
                "The collector's state was saved without exact_resume, so it starts new episodes. "
                "States saved from now on resume exactly.",
                stacklevel=2,
            )
        self._leave_episodes()
        if self._recorder is not None:
            self._recorder.load(state.get("unfinished"))
            if self._recorder.record is not None:
                self._rank = self._recorder.record.origin.rank
        self._seed = state["seed"]
        self._steps = state["steps"]
        self._steps_owed = state["steps_owed"]
        self._dropped_steps = state.get("dropped_steps", 0)
        self._episodes = state["episodes"]
        self._recent = deque(state["recent"], maxlen=_RECENT_EPISODES)

    def close(self) -> None:
        """Closes the environments that the collector built. A later call builds them again."""
        self._close_envs()
        self._training = self._rollout_policy = None

    @property
    def internals(self) -> Recorder | None:
        """For rbpipe's own use. There is one only with `exact_resume`."""
        return self._recorder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin_training(self, policy: Policy | None, rank: int) -> Policy:
        policy = policy if self._policy is None else self._policy
        if policy is None:
            raise ValueError(
                "GymCollector has no policy. Give the LightningModule an act(observation) method "
                "that returns actions, or pass GymCollector(policy=...)."
            )
        self._leave_episodes()
        if self._recorder is not None and rank != self._rank:
            self._recorder.load(None)  # those episodes are another rank's
        self._rank = rank
        return policy

    def _leave_episodes(self) -> None:
        """Environments that were only counted are kept, since building them can be slow."""
        if self._player is not None:
            self.close()

    def _close_envs(self) -> None:
        envs, self._envs = self._envs, None
        self._player = self._buffer = None
        if envs is not None:
            envs.close()

    def _built(self) -> Environments:
        if self._envs is None:
            kind = Environments if self._recorder is None else SeededEnvironments
            self._envs = kind(*self._env_arguments)
        return self._envs

    def _playing(self) -> Player:
        if self._player is None and self._recorder is not None and self._recorder.record:
            try:
                self._player = self._recorder.replay(self._new_player(self._recorder.record.origin))
            finally:
                if self._player is None:
                    self._close_envs()  # a replay that failed may have broken them
        if self._player is None:
            player = self._new_player(Origin(self._rank, self._steps, tuple(self._streams or ())))
            self._note(player)
            self._player = player
        return self._player

    def _new_player(self, origin: Origin) -> Player:
        return Player(self._built(), origin.seeds(self._seed), self._frame_stack, self._state_shape)

    def _note(self, player: Player, rows_written: int | None = None) -> None:
        if self._recorder is not None:
            self._recorder.note(player, rows_written)

    def _attach(self, buffer: Any) -> Player:
        player = self._playing()
        if buffer is not self._buffer:
            self._check_layout(buffer, player.envs.num_envs)
            if self._recorder is None or not self._recorder.continues(buffer):
                # What the buffer already holds is not continued by the rows to come.
                buffer.end_episodes(stream=self._streams)
            if self._recorder is not None:
                self._recorder.write_to(buffer)
            self._buffer = buffer
        return player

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

    def _count_episodes(self, player: Player, step: Step) -> None:
        for position in np.flatnonzero(step.rows["next"]["done"]):
            self._episodes += 1
            self._recent.append((float(player.returns[position]), int(player.lengths[position])))


def recorder_of(collector: object) -> Recorder | None:
    """None unless this is a collector with `exact_resume`."""
    return collector.internals if isinstance(collector, GymCollector) else None


def _select(leaf: Any, mask: np.ndarray) -> Any:
    if isinstance(leaf, list):
        return [text for text, keep in zip(leaf, mask, strict=True) if keep]
    return leaf[mask]
