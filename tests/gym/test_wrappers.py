"""The statistics of normalizing wrappers outlast a resume, and the environments' rebuilding."""

from functools import partial

import gymnasium
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer
from tests.gym.games import through_a_file


class Steady(gymnasium.Env):
    """Observes ``level`` and 2 more by turns, and pays the same at each step."""

    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), 5.0, self.time == 10, False, {}

    def observe(self):
        return self.observation_space.low + self.level + 2 * (self.time % 2)


def each_wrapped(kind, level, count=2):
    return kind([lambda: NormalizeReward(NormalizeObservation(Steady(level)))] * count)


def wrapped_as_one(level, count=2):
    envs = gymnasium.vector.SyncVectorEnv([partial(Steady, level)] * count)
    return vector.NormalizeReward(vector.NormalizeObservation(envs))


BUILDS = {
    "sync": partial(each_wrapped, gymnasium.vector.SyncVectorEnv),
    "async": partial(each_wrapped, gymnasium.vector.AsyncVectorEnv),
    "vector wrappers": wrapped_as_one,
}


def collector_of(build, **keywords):
    return GymCollector(build, env_kwargs={"level": 0} | keywords, warmup_steps=10**6)


def next_rows(collector, steps):
    buffer = ReplayBuffer(storage=LazyTensorStorage(steps + 8))
    collector.collect(buffer, steps)
    return buffer[:]


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
@pytest.mark.parametrize("count", [2, 3])
def test_normalizing_wrappers_go_on_with_their_statistics_after_a_resume(build, count):
    with collector_of(build) as collector:
        reward = next_rows(collector, 2000)["next", "reward"][-1].item()
        state = through_a_file(collector.state_dict())
    with collector_of(build, level=3, count=count) as resumed:
        resumed.load_state_dict(state)
        rows = next_rows(resumed, count)
    assert rows["next", "reward"].flatten().tolist() == pytest.approx([reward] * count, rel=0.02)
    # The observations so far were 0 and 2, so their mean is about 1 and their deviation 1.
    assert rows["observation"].flatten().tolist() == pytest.approx([2.1] * count, abs=0.05)


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_the_statistics_outlast_close(build):
    with collector_of(build) as collector:
        reward = next_rows(collector, 2000)["next", "reward"][-1].item()
    with collector_of(build) as resumed:
        resumed.load_state_dict(collector.state_dict())
        assert next_rows(resumed, 2)["next", "reward"][0].item() == pytest.approx(reward, rel=0.02)
    with collector:
        assert next_rows(collector, 2)["next", "reward"][0] == pytest.approx(reward, rel=0.02)


def test_statistics_that_two_environments_share_stay_shared():
    training, scoring = (NormalizeObservation(Steady(0)) for _ in range(2))
    scoring.obs_rms = training.obs_rms
    collector = GymCollector(training, warmup_steps=100)
    next_rows(collector, 5)
    state = collector.state_dict()
    next_rows(collector, 20)
    collector.load_state_dict(state)
    next_rows(collector, 1)
    assert scoring.obs_rms.count == pytest.approx((1 + 5) + (1 + 1), abs=0.01)  # resets and steps
