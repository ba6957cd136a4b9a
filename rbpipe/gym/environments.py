"""Makes every kind of Gymnasium environment look like one batch of environments."""

import importlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rbpipe.arguments import Key, count, optional_count
from rbpipe.gym.infos import Info, InfoKeys, InfoReader, InfoValues, as_dict, info_defaults, paths
from rbpipe.gym.spaces import Fields, overwrite, to_fields
from rbpipe.gym.wrappers import Normalizers

EnvSource = str | gymnasium.Env | VectorEnv | Callable[[], gymnasium.Env | VectorEnv]
EnvWrapper = Callable[[gymnasium.Env], gymnasium.Env]
StateShape = Sequence[int] | Sequence[Sequence[int]]


class EnvConfig:
    """The arguments that a collector and an evaluation share, checked and in plain containers."""

    def __init__(
        self,
        env: EnvSource,
        num_envs: int | None,
        env_kwargs: Mapping[str, Any] | None,
        wrappers: Sequence[EnvWrapper],
        frame_stack: int | None,
        state_shape: StateShape | None,
        info_keys: InfoKeys,
    ) -> None:
        self.env = env
        self.num_envs = optional_count("num_envs", num_envs)
        self.env_kwargs = dict(env_kwargs or {})
        self.wrappers = tuple(wrappers)
        self.frame_stack = optional_count("frame_stack", frame_stack)
        self.state_shape = None if state_shape is None else _as_fields(state_shape)
        self.info_defaults = info_defaults(info_keys)


class Step(NamedTuple):
    """One step of every environment. Each mask has one entry per environment."""

    rows: dict[str, Fields]
    valid: np.ndarray  # False where the environment spent the step on a reset.
    done: np.ndarray
    restarted: np.ndarray  # True where the environment has reset itself.


class _ResetOptions(dict[str, Any]):
    """Gymnasium pops the mask, and a wrapper that looks for it afterwards would clear its
    statistics of every environment."""

    mask: np.ndarray

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *([self.mask] if key == "reset_mask" else default))


# By ready-made environment, those of its workers that will still reset in their next step.
_left_resetting: weakref.WeakKeyDictionary[VectorEnv, np.ndarray] = weakref.WeakKeyDictionary()


class Environments:
    """Steps environments and reports true transitions, whatever their autoreset mode.

    Unless they `reset_themselves`, the caller resets those whose episode has ended. With
    `exact_resume` they never do.
    """

    def __init__(self, config: EnvConfig, exact_resume: bool = False) -> None:
        self.config, self.exact_resume = config, exact_resume
        self._envs = envs = _build(config, exact_resume)
        self.num_envs, self.action_space = envs.num_envs, envs.single_action_space
        self.normalizers = Normalizers(envs)
        self.infos = InfoReader(config.info_defaults, self.num_envs)
        self.observation: Fields = None
        self._info: InfoValues = {}
        self._keys_of_resets: set[Key] = set()
        self._resetting = _left_resetting.get(envs, np.zeros(self.num_envs, dtype=bool))

        # Others may ignore a reset_mask, or clear every environment's statistics at one.
        self._takes_seeds = type(envs) in (SyncVectorEnv, AsyncVectorEnv)
        self._mode = _autoreset_mode(envs)
        # Without shared memory, a worker's own reset is not called off by one that is asked for.
        bare = envs.unwrapped
        self._resets_regardless = isinstance(bare, AsyncVectorEnv) and not bare.shared_memory
        if self._mode is AutoresetMode.NEXT_STEP:
            self.reset_themselves = self._resets_regardless or not self._takes_seeds
        else:  # in an exact resume, a second reset gives the episode its seed
            self.reset_themselves = self._mode is AutoresetMode.SAME_STEP and not exact_resume
        if refusal := self._refusal():
            self.close()
            raise ValueError(refusal)

    def _refusal(self) -> str | None:
        if self._mode is None:
            return (
                f"{self._envs} does not say how it resets, so its final observations cannot be "
                'found. Set its metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
            )
        if self.exact_resume and not self._takes_seeds:
            return (
                "exact_resume resets each environment by itself, and a "
                f"{type(self._envs).__name__} is not known to allow that. Use a plain "
                "SyncVectorEnv or AsyncVectorEnv, and wrap the single environments."
            )
        if self.exact_resume and self.reset_themselves:
            return (
                "exact_resume seeds each episode, and an AsyncVectorEnv without shared memory "
                "would reset again. Build it with autoreset_mode=AutoresetMode.DISABLED."
            )
        return None

    @property
    def info(self) -> Fields:
        """The chosen keys of the info that came with ``observation``."""
        return self.infos.fields(self._info)

    def random_actions(self, seed: int) -> Any:
        self._envs.action_space.seed(seed)
        return self._envs.action_space.sample()

    def reset(self, envs: np.ndarray, seeds: Any) -> None:
        """Resets these, which are all the first time. Some kinds take only the very first seed."""
        is_first = self.observation is None
        if self._takes_seeds:
            observation, info = self._envs.reset(seed=seeds, options={"reset_mask": envs.copy()})
        elif is_first:  # Atari takes an int32, to which it adds each environment's position
            observation, info = self._envs.reset(seed=seeds[0] >> 1)
        else:
            options = _ResetOptions(reset_mask=envs.copy())
            options.mask = envs.copy()
            observation, info = self._envs.reset(options=options)
        self.observation = to_fields(self._envs.single_observation_space, observation)
        self._info = self.infos.read(as_dict(info), envs, self._info)
        if is_first:
            self._keys_of_resets = set(paths(as_dict(info)))

    def step(self, actions: Any) -> Step:
        space = self._envs.single_observation_space
        action_fields = to_fields(self.action_space, actions)
        observation, reward, terminated, truncated, report = self._envs.step(actions)
        terminated, truncated = np.array(terminated, dtype=bool), np.array(truncated, dtype=bool)
        info, valid = as_dict(report), ~self._resetting
        done = (terminated | truncated) & valid
        outcome = {
            "observation": to_fields(space, observation),
            "reward": np.array(reward, dtype=np.float32)[:, None],
            "terminated": terminated[:, None],
            "truncated": truncated[:, None],
            "done": done[:, None],
        }
        rows = {"observation": self.observation, "action": action_fields, "next": outcome}
        if self.infos.keys:
            rows["info"], outcome["info"] = self._advance_info(info, done)
        self.observation, restarted = outcome["observation"], self._resetting
        if self._mode is AutoresetMode.SAME_STEP and done.any():
            self.observation, restarted = to_fields(space, observation), done
            for at in np.flatnonzero(done).tolist():
                overwrite(space, outcome["observation"], at, info["final_obs"][at])
        elif self._mode is AutoresetMode.NEXT_STEP and self.reset_themselves:
            self._resetting = done
            if self._resets_regardless:
                _left_resetting[self._envs] = done
        return Step(rows, valid, done, restarted)

    def _advance_info(self, info: Info, done: np.ndarray) -> tuple[Fields, Fields]:
        """Returns the info before the step, and the step's own."""
        infos, before = self.infos, self._info
        if self._mode is AutoresetMode.SAME_STEP and done.any():
            if "final_info" not in info:
                raise ValueError(
                    "This environment resets in the step that ends an episode and gives no "
                    "final_info, so info_keys cannot be read for that step. Build it with "
                    "AutoresetMode.NEXT_STEP."
                )
            own, self._info = infos.read(info, ~done, {}), infos.read(info, ~done, {})
            for key in infos.keys:
                # A vector wrapper reports on the step that ended in the same place as the reset.
                is_of_reset = key in self._keys_of_resets or self._envs is self._envs.unwrapped
                infos.take(self._info if is_of_reset else own, key, info, done)
                infos.take(own, key, info["final_info"], done)
        else:
            own = infos.read(info, np.ones_like(done), {})
            # A final action mask may allow nothing, yet the policy is asked during a reset step.
            self._info = infos.read(info, ~done, before) if done.any() else own
        infos.check_found()
        return infos.fields(before), infos.fields(own)

    def close(self) -> None:
        """An environment that was handed over ready-made stays open for its owner."""
        if self._envs is not self.config.env:
            self._envs.close()


def _autoreset_mode(envs: VectorEnv) -> AutoresetMode | None:
    """Atari, and Gymnasium before 1.4, write it into a ``metadata`` that a whole class shares."""
    bare, mode = envs.unwrapped, envs.metadata.get("autoreset_mode")
    if mode is None or envs.metadata is bare.metadata:  # otherwise a wrapper has declared its own
        mode = getattr(bare, "autoreset_mode", mode)
    return None if mode is None else AutoresetMode(mode)


def _build(config: EnvConfig, exact_resume: bool) -> VectorEnv:
    env, num_envs, kwargs = config.env, config.num_envs, config.env_kwargs
    is_lent = isinstance(env, gymnasium.Env | VectorEnv)
    if is_lent and (num_envs is not None or kwargs):
        raise ValueError(
            "num_envs and env_kwargs cannot change an environment that already exists. Leave "
            "them out, or pass an environment id or a function that builds the environment."
        )
    built: list[Any] = [env]
    if isinstance(env, str):
        if num_envs is not None:
            return _make_vec(env, num_envs, dict(kwargs), config.wrappers, exact_resume)
        built = [gymnasium.make(env, **kwargs)]
    elif not isinstance(env, gymnasium.Env | VectorEnv):
        built = [env(**kwargs) for _ in range(num_envs or 1)]

    if isinstance(built[0], VectorEnv):
        if num_envs is not None or config.wrappers:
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
    for wrapper in config.wrappers:
        built = list(map(wrapper, built))
    makers: list[Any] = [lambda single=single: single for single in built]
    envs = SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)
    envs.closed = is_lent  # so that neither close() nor Gymnasium 1.2's __del__ reaches it
    return envs


def _make_vec(
    env: str, num_envs: int, kwargs: dict[str, Any], wrappers: Sequence[Any], exact_resume: bool
) -> VectorEnv:
    if wrappers and kwargs.setdefault("wrappers", wrappers) is not wrappers:
        raise ValueError("env_kwargs has wrappers too. Give them all as wrappers=.")
    mode = kwargs.pop("vectorization_mode", None)
    if mode is None and (wrappers or exact_resume or not _has_vector_env_of_its_own(env)):
        mode = "sync"
    if getattr(mode, "value", mode) in ("sync", "async"):
        ours = {"autoreset_mode": AutoresetMode.DISABLED, "copy": False}
        kwargs["vector_kwargs"] = {**ours, **kwargs.get("vector_kwargs", {})}
    return gymnasium.make_vec(env, num_envs, mode, **kwargs)


def _has_vector_env_of_its_own(env: str) -> bool:
    """Such as Atari's, which also preprocesses. Gymnasium's own only lose steps to resets."""
    module, _, name = env.rpartition(":")
    if module:
        importlib.import_module(module)
    return any(
        spec.vector_entry_point and not str(spec.vector_entry_point).startswith("gymnasium.")
        for spec in gymnasium.registry.values()
        if name in (spec.id, spec.id.rpartition("-v")[0])
    )


def _as_fields(shape: Any) -> Fields:
    """A recurrent state's shape, or for a tuple of states a dict of theirs."""
    if not isinstance(shape, Sequence | np.ndarray):
        raise TypeError(f"state_shape is a list of sizes, such as [64], not {shape!r}.")
    if len(shape) and isinstance(shape[0], Sequence) and not isinstance(shape[0], str):
        return {str(at): _as_fields(part) for at, part in enumerate(shape)}
    return tuple(count("A size in state_shape", size) for size in shape)
