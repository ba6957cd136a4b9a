"""Makes every kind of Gymnasium environment look like one batch of environments."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rbpipe.arguments import optional_count
from rbpipe.integrations.infos import InfoKeys, InfoReader
from rbpipe.integrations.spaces import Fields, overwrite, to_fields

EnvSource = str | gymnasium.Env | VectorEnv | Callable[[], gymnasium.Env | VectorEnv]
EnvWrapper = Callable[[gymnasium.Env], gymnasium.Env]


class Step(NamedTuple):
    """One step of every environment. Each mask has one entry per environment."""

    rows: dict[str, Fields]
    valid: np.ndarray  # False where the environment spent the step on a reset.
    restarted: np.ndarray  # True where the current observation now opens an episode.
    extra_keys: tuple[str, ...] = ()  # Of the fields that the policy added.


class _ResetOptions(dict[str, Any]):
    """Gymnasium pops the mask, and a wrapper that looks for it afterwards would clear its
    statistics of every environment."""

    def __init__(self, mask: np.ndarray) -> None:
        super().__init__(reset_mask=mask)
        self._mask = mask

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *([self._mask] if key == "reset_mask" else default))


# By ready-made environment, those of its workers that will still reset in their next step.
_left_resetting: weakref.WeakKeyDictionary[VectorEnv, np.ndarray] = weakref.WeakKeyDictionary()


class Environments:
    """Steps environments and reports true transitions, whatever their autoreset mode."""

    def __init__(
        self,
        env: EnvSource,
        num_envs: int | None,
        env_kwargs: dict[str, Any] | None,
        wrappers: Sequence[EnvWrapper],
        info_keys: InfoKeys = (),
    ) -> None:
        num_envs = optional_count("num_envs", num_envs)
        self._envs = _build(env, num_envs, env_kwargs or {}, tuple(wrappers))
        self._owned = not isinstance(env, gymnasium.Env | VectorEnv)
        if "autoreset_mode" not in self._envs.metadata:
            self.close()
            raise ValueError(
                f"{self._envs} does not say how it resets, so its final observations cannot be "
                'found. Set its metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
            )
        self._mode = AutoresetMode(self._envs.metadata["autoreset_mode"])
        self.num_envs = self._envs.num_envs
        self.action_space = self._envs.single_action_space
        self._observation_space = self._envs.single_observation_space
        self.info_reader = InfoReader(
            info_keys, self.num_envs, self._envs is not self._envs.unwrapped
        )
        # Without shared memory, a worker's own reset is not called off by one that is asked for.
        bare = self._envs.unwrapped
        self._resets_regardless = isinstance(bare, AsyncVectorEnv) and not bare.shared_memory

    def reset(self, seeds: np.random.SeedSequence) -> None:
        # The Atari emulator takes int32 seeds, to which it adds the environment's position.
        env_seed, action_seed = (int(seed) >> 2 for seed in seeds.generate_state(2))
        self._envs.action_space.seed(action_seed)
        self._reset_all(env_seed)

    def _reset_all(self, seed: Any, options: dict[str, Any] | None = None) -> None:
        keywords = {} if options is None else {"options": options}
        observation, info = self._envs.reset(seed=seed, **keywords)
        self.observation = to_fields(self._observation_space, observation)
        self._info = self.info_reader.read_first(info)
        self._resetting = _left_resetting.get(self._envs, np.zeros(self.num_envs, dtype=bool))

    @property
    def info(self) -> Fields:
        """The chosen keys of the info that came with ``observation``."""
        return self.info_reader.fields(self._info)

    def random_actions(self) -> Any:
        return self._envs.action_space.sample()

    def step(self, actions: Any) -> Step:
        action_fields = to_fields(self.action_space, actions)
        observation, reward, terminated, truncated, info = self._envs.step(actions)
        terminated, truncated = np.array(terminated, dtype=bool), np.array(truncated, dtype=bool)
        valid = ~self._resetting
        done = (terminated | truncated) & valid
        successor = to_fields(self._observation_space, observation)
        rows: dict[str, Fields] = {
            "observation": self.observation,
            "action": action_fields,
            "next": {
                "observation": successor,
                "reward": np.array(reward, dtype=np.float32)[:, None],
                "terminated": terminated[:, None],
                "truncated": truncated[:, None],
                "done": done[:, None],
            },
        }
        if self.info_reader.has_keys:
            rows["info"], rows["next"]["info"] = self._advance_info(info, done)
        self.observation = successor
        if self._mode is AutoresetMode.NEXT_STEP:
            restarted, self._resetting = self._resetting, done
            if self._resets_regardless:
                _left_resetting[self._envs] = done
            return Step(rows, valid, restarted)
        if done.any() and self._mode is AutoresetMode.DISABLED:
            self._reset_some(done)
        elif done.any():
            for position in np.flatnonzero(done).tolist():
                final = info["final_obs"][position]
                overwrite(self._observation_space, successor, position, final)
            self.observation = to_fields(self._observation_space, observation)
        return Step(rows, valid, done)

    def reset_early(self) -> np.ndarray:
        """Resets those that would spend the next step on it, if that is safe. Returns which."""
        ended, nobody = self._resetting, np.zeros(self.num_envs, dtype=bool)
        if not ended.any() or not _can_reset_early(self._envs):
            return nobody
        self._reset_some(ended)
        self._resetting = nobody
        return ended

    def _reset_some(self, envs: np.ndarray, seeds: list[int | None] | None = None) -> None:
        mask = envs.copy()
        options = _ResetOptions(mask) if self.info_reader.has_keys else {"reset_mask": mask}
        keywords: dict[str, Any] = {} if seeds is None else {"seed": seeds}
        observation, info = self._envs.reset(options=options, **keywords)
        self.observation = to_fields(self._observation_space, observation)
        reader = self.info_reader
        self._info = reader.choose(envs, reader.read(info, envs), self._info)

    def _advance_info(self, info: dict[str, Any], done: np.ndarray) -> tuple[Fields, Fields]:
        """Returns the info before the step, and the step's own."""
        reader, before = self.info_reader, self._info
        if done.any() and self._mode is AutoresetMode.SAME_STEP:
            own, self._info = reader.read_same_step(info, done)
        else:
            own = reader.read(info)
            # A final action mask may allow nothing, yet the policy is asked during a reset step.
            self._info = reader.choose(done, before, own)
        reader.check_found()
        return reader.fields(before), reader.fields(own)

    def close(self) -> None:
        """An environment that was handed over ready-made stays open for its owner."""
        if self._owned:
            self._envs.close()


def _can_reset_early(envs: VectorEnv) -> bool:
    """Whether a ``reset_mask`` is known to take the place of the reset in the next step.

    Others may ignore the mask, as CartPole's own vector environment does, or clear the statistics
    of every environment, as vector wrappers do. Without shared memory, a worker would reset twice.
    """
    return type(envs) is SyncVectorEnv or (type(envs) is AsyncVectorEnv and envs.shared_memory)


def _build(
    env: EnvSource, num_envs: int | None, kwargs: dict[str, Any], wrappers: Sequence[EnvWrapper]
) -> VectorEnv:
    def wrap(single: gymnasium.Env) -> gymnasium.Env:
        for wrapper in wrappers:
            single = wrapper(single)
        return single

    if isinstance(env, str):
        if num_envs is not None:
            if wrappers and "wrappers" in kwargs:
                raise ValueError("env_kwargs has wrappers too. Give them all as wrappers=.")
            # An environment's own vector implementation cannot take per-environment wrappers.
            wrapping: dict[str, Any] = {"vectorization_mode": "sync", "wrappers": wrappers}
            return gymnasium.make_vec(env, num_envs, **(wrapping | kwargs if wrappers else kwargs))
        built = [gymnasium.make(env, **kwargs)]
    elif isinstance(env, gymnasium.Env | VectorEnv):
        if num_envs is not None or kwargs:
            raise ValueError(
                "num_envs and env_kwargs cannot change an environment that already exists. Leave "
                "them out, or pass an environment id or a function that builds the environment."
            )
        built = [env]  # type: ignore[list-item]
    else:
        built = [env(**kwargs) for _ in range(num_envs or 1)]  # type: ignore[misc]

    if isinstance(built[0], VectorEnv):
        if num_envs is not None or wrappers:
            raise ValueError(
                "num_envs and wrappers apply to single environments, but this one is already a "
                "vector environment. Leave them out, and wrap it where it is built."
            )
        return built[0]
    if not isinstance(built[0], gymnasium.Env):
        raise TypeError(
            f"The env function returned {type(built[0]).__name__}. It must return a "
            "gymnasium.Env or a gymnasium.vector.VectorEnv."
        )
    return SyncVectorEnv(
        [lambda single=single: wrap(single) for single in built],
        copy=False,
        autoreset_mode=AutoresetMode.DISABLED,
    )
