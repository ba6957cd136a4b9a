"""Fills a replay buffer from Gymnasium environments."""

import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict

from rbpipe.arguments import amount, count, flag
from rbpipe.gym.actor import Actor
from rbpipe.gym.environments import EnvConfig, Environments, EnvSource, EnvWrapper, StateShape, Step
from rbpipe.gym.episodes import Recorder
from rbpipe.gym.infos import InfoKeys
from rbpipe.gym.policies import COLLECTORS_KEYS, Policy, frozen_statistics
from rbpipe.gym.rollouts import lay_out, with_stacks
from rbpipe.gym.spaces import map_leaves
from rbpipe.gym.upgrade import upgraded
from rbpipe.gym.wrappers import Statistics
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
        num_envs: How many copies to run side by side.
        env_kwargs: Keywords for `gymnasium.make`, `gymnasium.make_vec` or the function.
        wrappers: Applied in order to each single environment.
        policy: Maps a batch of observations, one per environment, to a batch of actions, or to a
            dict of `"action"` and further fields for the rows. Under a `ReplayDataModule` the
            default is the LightningModule's `act` method.
        warmup_steps: How many steps are taken at random before the policy acts. They follow an
            `action_mask` in the observation or in `info_keys`.
        steps_per_batch: Steps per training batch under a `ReplayDataModule`; may be a fraction.
        frame_stack: Show the policy this many recent observations, as `FrameStack` does in a
            batch. Rows still hold single frames.
        state_shape: The shape of a recurrent policy's state, or a list of shapes for a tuple. It is
            then called as `action, state = policy(observation, state)`, with zeros at the start of
            an episode, and rows hold the state that it was given as `recurrent_state`.
        info_keys: Keys of the environments' `info`, which rows hold under `info` and
            `("next", "info")`. A policy with a parameter `info` is given them. As a dict, it also
            has each key's value for steps that do not report it; that is otherwise zero.
        stream: The streams of an `ndim=2` storage to write to, one per environment. The default
            is all of them.
        seed: Seeds the environments and the random steps. The default is drawn from torch's
            global generator.
        exact_resume: Keep the actions of the unfinished episodes, so that they are replayed and go
            on after `load_state_dict` or `close`.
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
        state_shape: StateShape | None = None,
        info_keys: InfoKeys = (),
        stream: int | Sequence[int] | None = None,
        seed: int | None = None,
        exact_resume: bool = False,
    ) -> None:
        self._config = EnvConfig(
            env, num_envs, env_kwargs, wrappers, frame_stack, state_shape, info_keys
        )
        self._policy = policy
        self._warmup_steps = count("warmup_steps", warmup_steps, least=0)
        self._steps_per_batch = amount("steps_per_batch", steps_per_batch)
        self._streams = None if stream is None else np.atleast_1d(stream).tolist()
        self._seed = int(torch.randint(2**62, ())) if seed is None else count("seed", seed, least=0)
        self._rank = 0
        self._recorder = Recorder(self._streams) if flag("exact_resume", exact_resume) else None

        self._steps = self._dropped_steps = self._episodes = 0
        self._steps_owed = 0.0  # below zero after steps beyond those asked for
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_EPISODES)
        self._statistics: Statistics = {}  # for the next environments that it builds

        self._envs: Environments | None = None
        self._actor: Actor | None = None
        self._buffer: Any = None  # the one whose newest rows the next step continues
        self._training: tuple[Any, Policy] | None = None
        self._rollout_policy: Policy | None = None

    def collect(self, buffer: Any, steps: int, policy: Policy | None = None) -> int:
        """Writes `steps` rows to `buffer`, and returns how many it wrote.

        Environments step together, so a call can write up to `num_envs - 1` more. The next call
        writes that many fewer, unless the buffer is another or is empty. Episodes go on from one
        call to the next. `policy` replaces the collector's own for this call.
        """
        due: float = count("steps", steps, least=0)
        if self._steps_owed and (self._buffer is None or self._buffer is buffer) and len(buffer):
            due += self._steps_owed
        written = self._collect(buffer, due, self._policy if policy is None else policy)
        self._steps_owed = due - written
        return written

    def _collect(self, buffer: Any, steps: float, policy: Policy | None) -> int:
        if policy is None and steps > max(self._warmup_steps - self._steps, 0):
            raise ValueError(
                "GymCollector has no policy for the steps after its warm-up. Pass policy=, or "
                "raise warmup_steps to act at random throughout."
            )
        actor, before = self._acting(), self._steps
        self._attach(buffer, actor.envs.num_envs)
        try:
            with frozen_statistics(policy):
                while self._steps - before < steps:
                    is_warm = self._steps >= self._warmup_steps
                    self._write(buffer, actor, self._step(actor, policy if is_warm else None))
        except BaseException:
            # The environments may be ahead of the actor, or of the record that is replayed.
            if actor.is_mid_step or self._recorder is not None:
                self._close_envs()
            raise
        return self._steps - before

    def _step(self, actor: Actor, policy: Policy | None) -> Step:
        step = actor.step(policy)
        self._buffer = None  # until it has this step, no later one may bridge the gap
        if self._recorder is not None:
            self._recorder.follow(actor, step)
        return step

    def _write(self, buffer: Any, actor: Actor, step: Step) -> None:
        if self._warmup_steps and (extras := sorted(step.rows.keys() - COLLECTORS_KEYS)):
            raise ValueError(
                f"The policy adds {extras} to its rows, which the random steps of the warm-up "
                "cannot have. Set warmup_steps=0, and let the policy explore."
            )
        rows = int(np.count_nonzero(step.valid))
        if rows and buffer.storage.ndim == 2:
            buffer.add(step.rows, stream=self._streams, mask=step.valid)
        elif rows == len(step.valid):
            buffer.extend(step.rows)
        elif rows:
            buffer.extend(map_leaves(lambda leaf: _select(leaf, step.valid), step.rows))
        self._buffer = buffer
        self._commit(actor, rows, actor.finished, rows_written=rows)

    def _commit(
        self, actor: Actor, steps: int, finished: list[tuple[float, int]], rows_written: int | None
    ) -> None:
        if self._recorder is not None:
            self._recorder.commit(actor, rows_written)
        self._steps += steps
        self._episodes += len(finished)
        self._recent.extend(finished)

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
        actor, made, finished = self._acting(), [], []
        transitions = np.zeros(actor.envs.num_envs, dtype=np.int64)
        try:
            with frozen_statistics(policy):
                while transitions.min() < steps:
                    frames = actor.frames
                    made.append(with_stacks(self._step(actor, policy), frames))
                    transitions += made[-1].valid
                    finished += actor.finished
            rollout = lay_out(made, steps)
            self._commit(actor, rollout.numel(), finished, rows_written=None)
        except BaseException:
            self._close_envs()  # no episode may go on past the steps that are lost
            raise
        self._dropped_steps += int(transitions.sum()) - rollout.numel()
        return rollout

    def count_envs(self) -> int:
        """How many environments there are. It builds them if it has to."""
        return self._built().num_envs

    def start(self, buffer: Any, policy: Policy | None = None, *, rank: int = 0) -> None:
        """Prepares for `before_batch`: resets the environments and finishes the warm-up.

        The collector's own policy wins over `policy`. Each `rank` gets other episodes.
        """
        policy = self._begin_training(policy, rank)
        self._collect(buffer, self._warmup_steps - self._steps, policy)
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
            self._acting()  # now, before a trainer restores the global generators

    def before_batch(self) -> None:
        """Takes one training batch's share of steps."""
        if self._training is None:
            raise RuntimeError("Call start(buffer, policy) before before_batch().")
        buffer, policy = self._training
        due = self._steps_owed + self._steps_per_batch
        self._steps_owed = due - self._collect(buffer, due, policy) if due > 0 else due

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
        """The counters, the wrappers' statistics, and the seed of every later random choice.

        With `exact_resume`, it also has the actions of the unfinished episodes.
        """
        if self._actor is not None:
            self._statistics = self._actor.envs.normalizers.read()
        state = {
            "seed": self._seed,
            "steps": self._steps,
            "steps_owed": self._steps_owed,
            "dropped_steps": self._dropped_steps,
            "episodes": self._episodes,
            "recent": list(self._recent),
            "statistics": self._statistics,
        }
        if self._recorder is not None:
            state["unfinished"] = self._recorder.state(is_attached=self._buffer is not None)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the counters. Without `exact_resume`, the environments start new episodes."""
        state = upgraded(state)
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
                self._rank = self._recorder.record.origin[0]
        self._seed = state["seed"]
        self._steps = state["steps"]
        self._steps_owed = state["steps_owed"]
        self._dropped_steps = state["dropped_steps"]
        self._episodes = state["episodes"]
        self._recent = deque(state["recent"], maxlen=_RECENT_EPISODES)
        self._statistics = state["statistics"]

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
        if self._actor is not None:
            self.close()

    def _close_envs(self) -> None:
        if self._actor is not None:
            with suppress(Exception):  # a worker that has died leaves the last ones that were read
                self._statistics = self._actor.envs.normalizers.read()
        envs, self._envs = self._envs, None
        self._actor = self._buffer = None
        if envs is not None:
            envs.close()

    def _built(self) -> Environments:
        if self._envs is None:
            self._envs = Environments(self._config, exact_resume=self._recorder is not None)
        return self._envs

    def _acting(self) -> Actor:
        """Begins new episodes, or replays the recorded ones, unless some are running."""
        if self._actor is not None:
            return self._actor
        envs, recorder = self._built(), self._recorder
        record = None if recorder is None else recorder.record
        # The streams count so that forked actors do not play the same episodes.
        origin = record.origin if record else (self._rank, self._steps, *(self._streams or ()))
        actor = Actor(envs, np.random.SeedSequence(self._seed, spawn_key=origin))
        try:
            if recorder and record:
                recorder.replay(actor)
            else:
                envs.normalizers.write(self._statistics)
                actor.reset()
                if recorder:
                    recorder.begin(actor, origin)
        except BaseException:
            self._close_envs()  # they are neither new nor where an actor knows them to be
            raise
        self._actor = actor
        return actor

    def _attach(self, buffer: Any, num_envs: int) -> None:
        if buffer is self._buffer:
            return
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
        if self._recorder is None:
            buffer.end_episodes(stream=self._streams)  # the rows to come do not continue them
        else:
            self._recorder.attach(buffer)
        self._buffer = buffer


def recorder_of(collector: object) -> Recorder | None:
    """None unless this is a collector with `exact_resume`."""
    return collector.internals if isinstance(collector, GymCollector) else None


def _select(leaf: Any, mask: np.ndarray) -> Any:
    if isinstance(leaf, list):
        return [text for text, keep in zip(leaf, mask, strict=True) if keep]
    return leaf[mask]
