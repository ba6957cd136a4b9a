"""``GymCollector(exact_resume=True)`` in a loop of one's own."""

import itertools
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TransformReward

from rbpipe import CheckpointError, FrameStack, GymCollector, LazyTensorStorage, NStep, ReplayBuffer
from tests.gym.games import Walk, through_a_file, walks
from tests.support import plain

pytestmark = pytest.mark.filterwarnings("error::UserWarning:rbpipe", "error:The collector")

lenient = partial(Walk, is_strict=False)


def new_buffer(views=True, **storage):
    views = [FrameStack("observation", 3), NStep(3, gamma=0.5)] if views else []
    storage = LazyTensorStorage(6000, ndim=2, share_next=True, **storage)
    return ReplayBuffer(storage=storage, views=views)


def exact(env=lenient, **keywords):
    return GymCollector(env, **{"exact_resume": True, "seed": 0} | keywords)


def contents(buffer):
    rows = buffer[:]
    viewed = buffer.read(rows["row_id"]) if len(buffer) > 30 else rows
    return plain(rows), plain(viewed), lengths(buffer)


def lengths(buffer):
    return [len(episode) for episode in buffer.episodes()]


def by_the_step(observation):
    return observation[:, 1].long() % 3


def remembering(stacks, state, info):
    """Uses all that a collector keeps for a policy."""
    state = state / 2 + stacks.sum((1, 2))[:, None] + info.get("score", torch.ones(1))[:, None]
    preferences = (state + torch.arange(3)).sin() + 2
    return {"action": (preferences * info["action_mask"]).argmax(1), "stacks": stacks}, state


def resumed(collector, buffer, new_collector, new_buffer=new_buffer):
    states = through_a_file([collector.state_dict(), buffer.state_dict()])
    collector.close()
    collector, buffer = new_collector(seed=1), new_buffer()
    collector.load_state_dict(states[0])
    buffer.load_state_dict(states[1])
    return collector, buffer


def assert_resumes(new_collector, new_buffer=new_buffer, calls=40, steps=3):
    with new_collector() as unbroken:
        whole = new_buffer()
        for _ in range(calls):
            unbroken.collect(whole, steps)
    collector, buffer = new_collector(), new_buffer()
    for _ in range(calls):
        collector, buffer = resumed(collector, buffer, new_collector, new_buffer)
        collector.collect(buffer, steps)
    collector.close()
    assert contents(buffer) == contents(whole)
    assert collector.stats() == unbroken.stats()
    assert unbroken.stats()["episodes"] > 2


with_memory = partial(
    exact, policy=remembering, frame_stack=2, state_shape=[1], info_keys=["action_mask", "score"]
)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_resume_after_every_step_gives_the_unbroken_rows(mode):
    assert_resumes(partial(with_memory, partial(walks, mode)))


@pytest.mark.parametrize(
    ("mode", "shared_memory"),
    [
        (AutoresetMode.NEXT_STEP, True),
        (AutoresetMode.SAME_STEP, False),
        (AutoresetMode.DISABLED, False),
    ],
)
def test_environments_in_other_processes_resume(mode, shared_memory):
    env = partial(walks, mode, AsyncVectorEnv, shared_memory=shared_memory)
    assert_resumes(partial(with_memory, env), calls=3, steps=21)


def test_steps_beyond_those_asked_for_are_paid_back_after_a_resume():
    assert_resumes(partial(with_memory, walks), steps=2)


@pytest.mark.parametrize("mode", [None, "async"])
def test_normalizing_wrappers_resume_exactly(mode):
    options = {"vectorization_mode": mode, "max_episode_steps": 15}
    keywords = {"wrappers": [NormalizeObservation, NormalizeReward], "env_kwargs": options}
    new_collector = partial(exact, "CartPole-v1", num_envs=3, warmup_steps=999, **keywords)
    assert_resumes(new_collector, calls=8, steps=21)


def test_a_pair_of_recurrent_states_resumes():
    def policy(observation, state):
        hidden, cell = state[0] + 1, state[1] + observation[:, 1:]
        return (hidden[:, 0] + cell[:, 1]).long() % 3, (hidden, cell)

    assert_resumes(partial(exact, num_envs=3, policy=policy, state_shape=[[1], [2]]), calls=12)


def test_an_info_key_that_only_steps_report_is_known_at_an_episodes_start():
    assert_resumes(partial(with_memory, partial(Walk, 3)), calls=15, steps=1)


def test_the_random_warm_up_resumes_and_does_not_repeat_its_actions():
    new_collector = partial(exact, "CartPole-v1", num_envs=3, warmup_steps=1000)
    assert_resumes(new_collector, calls=10, steps=20)
    new_collector().collect(buffer := new_buffer(), 300)
    assert len(buffer[:]["action"].reshape(3, -1).unique(dim=1).T) == 2**3


class Chat(Walk):
    observation_space = spaces.Dict(said=spaces.Text(60, charset="aé"), walk=Walk.observation_space)
    action_space = spaces.Dict(
        say=spaces.Text(4, charset="aé"),
        move=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2, 2), np.float64)]),
        flags=spaces.MultiBinary(2),
    )

    def reset(self, **keywords):
        walk, info = super().reset(**keywords)
        self.said = "a"
        return {"said": self.said, "walk": walk}, info

    def step(self, action):
        walk, *rest = super().step(action["move"][0] + action["move"][1][0, 1] + action["flags"][1])
        self.said += action["say"]
        return {"said": self.said, "walk": walk}, *rest


def test_nested_spaces_and_text_resume():
    new_collector = partial(exact, partial(Chat, is_strict=False), num_envs=2, warmup_steps=100)
    assert_resumes(new_collector, partial(new_buffer, views=False), calls=15, steps=2)


def test_rollouts_resume_and_one_that_failed_is_made_again():
    calls = itertools.count()

    def failing(*arguments, info):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return remembering(*arguments, info)

    unbroken, collector = with_memory(walks), with_memory(walks)
    for _ in range(4):
        assert plain(collector.rollout(5)) == plain(unbroken.rollout(5))
        state, collector = through_a_file(collector.state_dict()), with_memory(walks, seed=1)
        collector.load_state_dict(state)
    with pytest.raises(KeyboardInterrupt):
        collector.rollout(5, failing)
    assert plain(collector.rollout(5)) == plain(unbroken.rollout(5))


def test_episodes_go_on_after_close_and_start():
    whole, buffer, collector = new_buffer(), new_buffer(), with_memory(walks, steps_per_batch=3)
    with_memory(walks).collect(whole, 60)
    for _ in range(10):
        collector.close()
        collector.start(buffer)
        collector.before_batch()
        collector.start(buffer)
        collector.before_batch()
    assert contents(buffer) == contents(whole)


def test_every_episode_rank_and_stream_has_a_seed_of_its_own():
    buffer = new_buffer(streams=4)
    for rank, stream in itertools.product([0, 1], [[0, 1], [2, 3]]):
        collector = exact(num_envs=2, stream=stream, warmup_steps=60)
        collector.start(buffer, by_the_step, rank=rank)
    observations = buffer[:]["observation"].reshape(-1, 3)
    names = observations[observations[:, 1] == 0, 0]
    assert len(names.unique()) == len(names) > 30


def test_a_state_of_another_rank_gives_new_episodes():
    first, buffer = exact(partial(lenient, 10**6), policy=by_the_step), new_buffer()
    first.collect(buffer, 3)
    second, buffer = resumed(first, buffer, partial(exact, partial(lenient, 10**6)))
    second.start(buffer, by_the_step, rank=1)
    second.collect(buffer, 2, by_the_step)
    assert lengths(buffer) == [3, 2]


def test_the_state_does_not_grow_with_finished_episodes():
    collector, buffer = exact(num_envs=2, policy=by_the_step), new_buffer()
    sizes = []
    for steps in (60, 5000):
        collector.collect(buffer, steps)
        sizes.append(len(pickle.dumps(collector.state_dict())))
    assert sizes[1] < sizes[0] + 400  # 5,000 actions would be 40,000 bytes


# Where the rows cannot go on. These episodes never end, so every boundary is a cut.

endless = partial(exact, partial(lenient, 10**6), policy=by_the_step)


def after_three_steps(new_collector=endless, **storage):
    collector, buffer = new_collector(), new_buffer(**storage)
    collector.collect(buffer, 3)
    return collector, buffer


class Unseeded(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class NoisyReward(Walk):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.default_rng().random(), *rest


@pytest.mark.parametrize("kind", [Unseeded, NoisyReward])
def test_an_environment_that_does_not_repeat_is_refused_at_every_try(kind):
    new_collector = partial(exact, partial(kind, 10**9, False), policy=by_the_step)
    collector, buffer = resumed(*after_three_steps(new_collector), new_collector)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"environment 0 did not repeat.*=False"):
            collector.collect(buffer, 2)
    assert lengths(buffer) == [3]

    collector, buffer = resumed(collector, buffer, partial(new_collector, exact_resume=False))
    collector.collect(buffer, 2)
    assert lengths(buffer) == [3, 2]
    assert buffer[:]["observation"].reshape(-1, 3)[:, 1].tolist() == [0, 1, 2, 0, 1]


def test_a_wrapper_that_remembers_earlier_episodes_is_refused():
    def paying_more_and_more(env):
        steps = itertools.count()
        return TransformReward(env, lambda _: next(steps))

    new_collector = partial(exact, "CartPole-v1", wrappers=[paying_more_and_more], warmup_steps=99)
    collector, buffer = new_collector(), new_buffer()
    collector.collect(buffer, 90)
    collector, buffer = resumed(collector, buffer, new_collector)
    with pytest.raises(CheckpointError, match="did not repeat"):
        collector.collect(buffer, 1)


def test_a_replay_in_which_the_environment_raises_is_refused():
    collector, buffer = endless(), new_buffer()
    collector.collect(buffer, 30)
    strict = partial(exact, partial(Walk, 10**6), info_keys="action_mask")
    collector, buffer = resumed(collector, buffer, strict)
    with pytest.raises(CheckpointError, match=r"cannot resume.*an illegal move"):
        collector.start(buffer, by_the_step)


@pytest.mark.parametrize(
    ("before", "after", "name"),
    [
        ({"stream": 0}, {"stream": 1}, "stream"),
        ({"stream": 0}, {"stream": [0, 1], "num_envs": 2}, "number of environments"),
        ({"stream": 0}, {"stream": 0, "state_shape": [1]}, "state_shape"),
    ],
)
def test_a_resume_with_other_arguments_is_refused(before, after, name):
    collector, buffer = after_three_steps(partial(endless, **before), streams=2)
    collector, buffer = resumed(collector, buffer, partial(endless, **after), lambda: buffer)
    with pytest.raises(CheckpointError, match=f"another {name}"):
        collector.start(buffer)


def test_a_buffer_saved_at_another_moment_is_refused_until_the_right_one_is_loaded():
    collector, buffer = after_three_steps()
    earlier = buffer.state_dict()
    collector.collect(buffer, 1)
    collector, buffer = resumed(collector, buffer, endless)
    right = buffer.state_dict()
    buffer.load_state_dict(earlier)
    with pytest.raises(CheckpointError, match="4 rows written, and this one has had 3"):
        collector.collect(buffer, 2)
    assert lengths(buffer) == [3]
    buffer.load_state_dict(right)
    collector.collect(buffer, 2)
    assert lengths(buffer) == [6]


def test_rows_that_another_wrote_before_both_were_saved_cut_the_episode():
    collector, buffer = after_three_steps()
    collector.close()
    endless(seed=5).collect(buffer, 1)
    collector, buffer = resumed(collector, buffer, endless)
    collector.collect(buffer, 2)
    assert lengths(buffer) == [3, 1, 2]


def test_a_buffer_that_was_empty_at_the_save_need_not_be_loaded():
    collector, buffer = after_three_steps()
    buffer.empty()
    collector, _ = resumed(collector, buffer, endless)
    collector.collect(buffer := new_buffer(), 2)
    assert buffer[:]["observation"].reshape(-1, 3)[:, 1].tolist() == [3, 4]


def test_a_collector_can_be_saved_after_its_buffer_was_closed():
    collector, buffer = after_three_steps()
    rows = buffer.state_dict()
    collector.close()
    buffer.close()
    state, collector, buffer = collector.state_dict(), endless(), new_buffer()
    collector.load_state_dict(state)
    buffer.load_state_dict(rows)
    collector.collect(buffer, 2)
    assert lengths(buffer) == [5]


def test_another_buffer_with_as_many_rows_is_cut():
    collector, first = after_three_steps()
    collector.collect(new_buffer(), 3)
    collector.collect(first, 2)
    assert lengths(first) == [3, 2]


def test_steps_that_went_to_a_rollout_cut_the_buffers_episode():
    collector, buffer = after_three_steps()
    collector.rollout(2)
    collector, buffer = resumed(collector, buffer, endless)
    collector.collect(buffer, 2)
    assert lengths(buffer) == [3, 2]


def test_a_state_saved_without_exact_resume_loads_with_a_warning():
    usual = partial(endless, exact_resume=False)
    with pytest.warns(UserWarning, match="saved without exact_resume"):
        collector, buffer = resumed(*after_three_steps(usual), endless)
    collector.collect(buffer, 2)
    assert lengths(buffer) == [3, 2]


def test_a_collector_without_exact_resume_leaves_the_saved_episodes():
    collector, buffer = resumed(*after_three_steps(), partial(endless, exact_resume=False))
    collector.collect(buffer, 2)
    assert lengths(buffer) == [3, 2]


@pytest.mark.parametrize(("was_written", "expected"), [(False, [5]), (True, [4, 2])])
@pytest.mark.parametrize("is_saved", [False, True])
def test_an_interrupted_write_is_repeated_and_never_joined_to_itself(
    was_written, expected, is_saved
):
    class Interrupted(ReplayBuffer):
        writes = itertools.count()

        def add(self, *arguments, **keywords):
            is_due = next(self.writes) == 3
            if was_written or not is_due:
                super().add(*arguments, **keywords)
            if is_due:
                raise KeyboardInterrupt

    buffer = Interrupted(storage=LazyTensorStorage(100, ndim=2))
    collector = endless()
    with pytest.raises(KeyboardInterrupt):
        collector.collect(buffer, 5)
    if is_saved:
        collector, buffer = resumed(collector, buffer, endless, lambda: buffer)
    collector.collect(buffer, 2)
    assert lengths(buffer) == expected
    assert buffer[:]["observation"].reshape(-1, 3)[-2:, 1].tolist() == [3, 4]


def test_actors_that_share_a_buffer_resume_if_all_load_before_any_writes():
    buffer = new_buffer(streams=2)
    actors = [endless(stream=stream) for stream in (0, 1)]
    for actor in actors:
        actor.collect(buffer, 3)
    for actor, state in [(actor, actor.state_dict()) for actor in actors]:
        actor.load_state_dict(state)
        actor.start(buffer)
    for actor in actors:
        actor.collect(buffer, 2)
    assert lengths(buffer) == [5, 5]


def test_exact_resume_is_a_fixed_flag():
    with pytest.raises(TypeError, match="True or False"):
        exact(exact_resume="no")
    with pytest.raises(AttributeError, match="exact_resume is fixed"):
        exact().exact_resume = False
