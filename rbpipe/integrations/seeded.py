"""Environments in which an episode follows from its number and its actions alone."""

import io
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from rbpipe.integrations.environments import Environments, EnvSource, EnvWrapper, Step
from rbpipe.integrations.infos import InfoKeys
from rbpipe.integrations.spaces import Fields

_SPARE_ACTIONS = 64
_TEXT_SIZE_BYTES = 4
_EPISODE_SEEDS, _ACTION_SEEDS = 0, 1


class Origin(NamedTuple):
    """Where a collector's environments were first reset. With its seed, it gives all of theirs."""

    rank: int
    steps: int
    streams: tuple[int, ...]  # so that forked actors do not play the same episodes

    def seeds(self, seed: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(seed, spawn_key=(self.rank, self.steps, *self.streams))

    @classmethod
    def of(cls, seeds: np.random.SeedSequence) -> Self:
        rank, steps, *streams = map(int, seeds.spawn_key)
        return cls(rank, steps, tuple(streams))


class Episode(NamedTuple):
    """One environment's unfinished episode, at one moment."""

    number: int
    length: int
    checksum: int  # of its observations and rewards
    log: list[bytes]  # its actions; later moments append to the same list
    spare: list[bytes]  # how the episode before began, to keep the environment busy in a replay

    @property
    def actions(self) -> list[bytes]:
        return self.log[: self.length]


class SeededEnvironments(Environments):
    """Resets an environment as soon as its episode ends, with a seed for that episode."""

    def __init__(
        self,
        env: EnvSource,
        num_envs: int | None,
        env_kwargs: dict[str, Any] | None,
        wrappers: Sequence[EnvWrapper],
        info_keys: InfoKeys = (),
    ) -> None:
        if isinstance(env, str) and num_envs is not None:
            env_kwargs = {"vectorization_mode": "sync"} | (env_kwargs or {})
        super().__init__(env, num_envs, env_kwargs, wrappers, info_keys)
        if refusal := self._refusal():
            self.close()
            raise ValueError(f"exact_resume resets each environment by itself, and {refusal}")
        if self._mode is AutoresetMode.DISABLED:  # so that the base class leaves resets to this one
            self._mode, self._resets_regardless = AutoresetMode.NEXT_STEP, False
        self.episodes: tuple[Episode, ...] = ()

    def _refusal(self) -> str | None:
        if type(self._envs) not in (SyncVectorEnv, AsyncVectorEnv):
            return (
                f"a {type(self._envs).__name__} is not known to allow that. Use a plain "
                "SyncVectorEnv or AsyncVectorEnv, and wrap the single environments."
            )
        if self._resets_regardless and self._mode is AutoresetMode.NEXT_STEP:
            return (
                "an AsyncVectorEnv without shared memory would then reset it again, with no seed. "
                "Build it with autoreset_mode=AutoresetMode.DISABLED."
            )
        return None

    def reset(self, seeds: np.random.SeedSequence) -> None:
        self.seeds = seeds
        # With a mask, a first episode gets the same options as any other.
        options = {"reset_mask": np.ones(self.num_envs, dtype=bool)}
        self._reset_all([self._seed(_EPISODE_SEEDS, at, 0) for at in range(self.num_envs)], options)
        self.episodes = tuple(
            Episode(0, 0, zlib.crc32(seen), [], []) for seen in _pack(self.observation)
        )

    def begin(self, numbers: Mapping[int, int]) -> np.ndarray:
        """Starts these episodes, given by the environments' positions. Returns a mask of those."""
        mask = np.zeros(self.num_envs, dtype=bool)
        seeds: list[int | None] = [None] * self.num_envs
        for at, number in numbers.items():
            mask[at], seeds[at] = True, self._seed(_EPISODE_SEEDS, at, number)
        self._reset_some(mask, seeds)
        self._resetting = self._resetting & ~mask
        episodes, seen = list(self.episodes), _pack(self.observation)
        for at, number in numbers.items():
            spare = episodes[at].log[:_SPARE_ACTIONS]
            episodes[at] = Episode(number, 0, zlib.crc32(seen[at]), [], spare)
        self.episodes = tuple(episodes)
        return mask

    def random_actions(self) -> Any:
        clock = self.episodes[0]  # no two steps have the same number and length
        self._envs.action_space.seed(self._seed(_ACTION_SEEDS, clock.number, clock.length))
        return super().random_actions()

    def unpack(self, actions: Sequence[bytes]) -> Any:
        """From one logged action for each environment, what ``step`` takes."""
        space = self.action_space
        each = [_unpack(space, io.BytesIO(action)) for action in actions]
        batch: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, each, batch)

    def step(self, actions: Any) -> Step:
        step = super().step(actions)
        outcome = step.rows["next"]
        seen = _pack({key: outcome[key] for key in ("observation", "reward")})
        episodes = []
        for before, action, new in zip(
            self.episodes, _pack(step.rows["action"]), seen, strict=True
        ):
            number, length, checksum, log, spare = before
            log.append(action)
            episodes.append(Episode(number, length + 1, zlib.crc32(new, checksum), log, spare))
        self.episodes = tuple(episodes)
        done = outcome["done"][:, 0]
        if done.any():
            self.begin({at: episodes[at].number + 1 for at in np.flatnonzero(done).tolist()})
        return Step(step.rows, step.valid, done)

    def _seed(self, *key: int) -> int:
        seeds = np.random.SeedSequence(self.seeds.entropy, spawn_key=(*self.seeds.spawn_key, *key))
        return int(seeds.generate_state(1)[0]) >> 1  # some environments take only an int32


def _pack(fields: Fields) -> list[bytes]:
    """Each environment's entries, one after the other."""
    if isinstance(fields, dict):
        parts = [_pack(part) for part in fields.values()]
        return list(map(b"".join, zip(*filter(None, parts), strict=True)))
    if isinstance(fields, list):
        texts = [text.encode() for text in fields]
        return [len(text).to_bytes(_TEXT_SIZE_BYTES) + text for text in texts]
    whole, size = fields.tobytes(), fields.nbytes // len(fields)
    return [whole[at * size : (at + 1) * size] for at in range(len(fields))]


def _unpack(space: spaces.Space, packed: io.BytesIO) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _unpack(part, packed) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_unpack(part, packed) for part in space)
    if space.shape is None:
        return packed.read(int.from_bytes(packed.read(_TEXT_SIZE_BYTES))).decode()
    dtype = np.dtype(space.dtype)
    values = packed.read(math.prod(space.shape) * dtype.itemsize)
    return np.frombuffer(values, dtype).reshape(space.shape)
