"""How environments are built, and how their autoreset mode is found."""

from collections import UserDict, UserList
from contextlib import closing

import gymnasium
import pytest
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers import TransformReward

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer
from rbpipe.gym.evaluation import evaluate
from tests.gym.games import games, legal_action

PONG = "ale_py:ALE/Pong-v5"


def random_rows(env, steps, **keywords):
    buffer = ReplayBuffer(storage=LazyTensorStorage(steps))
    with GymCollector(env, warmup_steps=steps, seed=0, **keywords) as collector:
        collector.collect(buffer, steps)
    return buffer[:]


@pytest.fixture
def own_metadata(monkeypatch):
    """Atari writes its mode into the dict that all vector environments inherit."""
    monkeypatch.setattr(VectorEnv, "metadata", {})


@pytest.mark.usefixtures("own_metadata")
@pytest.mark.parametrize("modes", [("SameStep", "NextStep"), ("NextStep", "SameStep")])
def test_atari_is_read_in_its_own_mode_after_another_was_built(modes):
    options = {"max_num_frames_per_episode": 60, "noop_max": 0, "num_threads": 1}
    first, second = (gymnasium.make_vec(PONG, 1, autoreset_mode=mode, **options) for mode in modes)
    with closing(first), closing(second):
        rows = random_rows(first, 50)
    assert rows["next", "done"].flatten().nonzero().flatten().tolist() == [14, 29, 44]
    assert not rows["next", "observation"][14].equal(rows["observation"][15])


@pytest.mark.usefixtures("own_metadata")
@pytest.mark.parametrize("env", [PONG, PONG.removesuffix("-v5")])
@pytest.mark.filterwarnings("ignore:.*latest versioned environment")
def test_an_atari_id_gives_the_vector_environment_that_preprocesses(env):
    rows = random_rows(env, 4, num_envs=2, env_kwargs={"stack_num": 1})
    assert rows["observation"].shape == (4, 1, 84, 84)


def test_a_wrapper_that_changes_the_mode_is_believed():
    class ResettingAtOnce(VectorWrapper):
        def __init__(self, envs):
            super().__init__(envs)
            self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

        def step(self, actions):
            final, reward, terminated, truncated, _ = super().step(actions)
            done = terminated | truncated
            after = super().reset(options={"reset_mask": done})[0] if done.any() else final
            return after, reward, terminated, truncated, {"final_obs": final}

    collector = GymCollector(ResettingAtOnce(games(AutoresetMode.DISABLED, lengths=[2])))
    rows = collector.rollout(5, legal_action)[0]
    assert rows["observation"][:, 1:].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1], [2, 0]]


def test_a_vector_environment_with_no_mode_is_refused():
    class Silent(VectorEnv):
        metadata = {}  # noqa: RUF012
        num_envs, single_action_space = 1, gymnasium.spaces.Discrete(2)

    with pytest.raises(ValueError, match="does not say how it resets"):
        GymCollector(Silent).count_envs()


class DictConfig(UserDict):
    """As Hydra's: a mapping that is no dict, and takes ``|`` for the name of a key."""

    __or__ = __ror__ = None


@pytest.mark.parametrize("exact_resume", [False, True])
def test_arguments_may_be_in_hydras_containers(exact_resume):
    keywords = {
        "num_envs": 2,
        "env_kwargs": DictConfig(max_episode_steps=2, vector_kwargs=DictConfig(copy=True)),
        "wrappers": UserList([lambda env: TransformReward(env, lambda _: 7)]),
    }
    rows = random_rows("CartPole-v1", 4, exact_resume=exact_resume, **keywords)
    assert rows["next", "reward"].flatten().tolist() == [7] * 4
    assert rows["next", "done"].flatten().tolist() == [False, False, True, True]
    assert evaluate(lambda _: [0, 0], "CartPole-v1", 2, **keywords).tolist() == [14, 14]


@pytest.mark.parametrize("mode", [None, "async"])
def test_every_episode_is_reset_with_a_seed_of_its_own(mode):
    class ReportingSeeds(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"seed": -1 if seed is None else seed}

    options = {"max_episode_steps": 1, "vectorization_mode": mode}
    keywords = {"env_kwargs": options, "wrappers": [ReportingSeeds], "info_keys": ["seed"]}
    rows = random_rows("CartPole-v1", 30, num_envs=3, **keywords)
    assert len(rows["info", "seed"].unique()) == 30
