import gc
import inspect
import io
import math
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from rbpipe import FrameStack, GymCollector, LazyTensorStorage, ReplayBuffer, SliceSampler


class Counter(gymnasium.Env):
    """Observes (length, episode, step). Even episodes terminate and odd ones are truncated."""

    observation_space = spaces.Box(0, 1000, (3,), np.int64)
    action_space = spaces.Discrete(1000)

    def __init__(self, length=3):
        self.length, self.episode, self.closed = length, -1, False

    def observe(self):
        return np.array([self.length, self.episode, self.time])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        ended, odd = self.time == self.length, self.episode % 2 == 1
        return self.observe(), self.time, ended and not odd, ended and odd, {}

    def close(self):
        self.closed = True


class Errand(Counter):
    observation_space = spaces.Dict(
        mission=spaces.Text(20, charset="step 0123456789"),
        pair=spaces.Tuple([Counter.observation_space, spaces.Discrete(10)]),
    )
    action_space = spaces.Dict(move=spaces.Discrete(10), grip=spaces.Tuple([spaces.Box(0, 9)]))

    def observe(self):
        return {"mission": f"step {self.time}", "pair": (super().observe(), self.time)}


def counters(mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, env=Counter):
    return kind([partial(env, 2), partial(env, 3)], autoreset_mode=mode, copy=False)


def say_the_step(observation):
    return observation[:, 2]


def make_buffer(ndim=1, streams=None, share_next=False, **keywords):
    storage = LazyTensorStorage(600, ndim=ndim, streams=streams, share_next=share_next)
    return ReplayBuffer(storage=storage, seed=0, **keywords)


def stream_rows(buffer):
    """All rows, found by drawing, since slots of an uneven `ndim=2` storage have gaps."""
    batch = buffer.sample(4000)
    _, first = np.unique(batch["row_id"], return_index=True)
    assert len(first) == len(buffer)
    return batch[torch.from_numpy(first)]


def assert_true_transitions(rows, lengths):
    observation, outcome = rows["observation"], rows["next"]
    length, episode, step = observation.unbind(-1)
    assert torch.equal(outcome["observation"], observation + torch.tensor([0, 0, 1]))
    assert torch.equal(rows["action"], step)
    assert torch.equal(outcome["reward"], step[:, None] + 1.0)
    ended = (step + 1 == length)[:, None]
    assert torch.equal(outcome["done"], ended)
    assert torch.equal(outcome["terminated"], ended & (episode[:, None] % 2 == 0))
    assert torch.equal(outcome["truncated"], ended & (episode[:, None] % 2 == 1))
    for own_length in lengths:
        positions = (episode * length + step)[length == own_length].tolist()
        assert positions == list(range(len(positions)))
        assert len(positions) > 2 * own_length


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("ndim", "share_next"), [(1, False), (2, False), (2, True)])
def test_every_autoreset_mode_gives_each_true_transition_once(mode, ndim, share_next):
    buffer = make_buffer(ndim, share_next=share_next)
    collector = GymCollector(counters(mode), policy=say_the_step)
    written = collector.collect(buffer, 13) + collector.collect(buffer, 17)
    assert 30 <= written == len(buffer) <= 32
    assert_true_transitions(stream_rows(buffer), lengths=[2, 3])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_environments_in_processes_give_true_transitions(mode):
    buffer, envs = make_buffer(), counters(mode, AsyncVectorEnv)
    GymCollector(envs).collect(buffer, 30, say_the_step)
    envs.close()
    assert_true_transitions(buffer[:], lengths=[2, 3])


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("build", [Counter, lambda: Counter], ids=["instance", "factory"])
def test_a_single_environment_gives_true_transitions(build, ndim):
    buffer = make_buffer(ndim, share_next=True)
    assert GymCollector(build()).collect(buffer, 10, say_the_step) == 10
    assert_true_transitions(stream_rows(buffer), lengths=[3])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_dict_tuple_and_text_spaces_become_nested_fields(mode):
    def policy(observation):
        step = torch.tensor([int(mission.split()[1]) for mission in observation["mission"]])
        return {"move": observation["pair", "1"], "grip": (step[:, None],)}

    buffer = make_buffer()
    GymCollector(counters(mode, env=Errand)).collect(buffer, 20, policy)
    rows = buffer[:]
    steps = rows["observation", "pair", "0"][:, 2].tolist()
    assert list(rows["observation", "mission"]) == [f"step {step}" for step in steps]
    assert list(rows["next", "observation", "mission"]) == [f"step {step + 1}" for step in steps]
    assert (rows["next", "observation", "pair", "1"] - 1).tolist() == steps
    assert rows["action", "move"].tolist() == rows["action", "grip", "0"][:, 0].tolist() == steps


def test_babyai_missions_are_stored_per_row():
    buffer = make_buffer()
    GymCollector("minigrid:BabyAI-GoToLocal-v0", num_envs=2, warmup_steps=200, seed=0).collect(
        buffer, 200
    )
    missions = set(buffer[:]["observation", "mission"])
    assert len(missions) > 1
    assert all(mission.startswith("go to ") for mission in missions)


@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize(
    "limit",
    [{"env_kwargs": {"max_episode_steps": 2}}, {"wrappers": [lambda env: TimeLimit(env, 2)]}],
)
def test_an_id_is_built_with_its_keywords_and_wrappers(num_envs, limit):
    collector = GymCollector("CartPole-v1", num_envs=num_envs, warmup_steps=12, **limit)
    collector.collect(make_buffer(), 12)
    expected = {"env_steps": 12, "episodes": 6, "episode_return": 2, "episode_length": 2}
    assert collector.stats() == expected


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_policy_sees_the_stacks_that_batches_hold(mode):
    seen = {}

    def policy(stacks):
        seen.update({tuple(stack[-1].tolist()): stack for stack in stacks})
        return say_the_step(stacks[:, -1])

    buffer = make_buffer(2, views=[FrameStack("observation", 3)])
    GymCollector(counters(mode), frame_stack=3).collect(buffer, 30, policy)
    for stack in stream_rows(buffer)["observation"]:
        assert torch.equal(stack, seen[tuple(stack[-1].tolist())])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_recurrent_state_is_stored_and_restarts_with_each_episode(mode):
    buffer = make_buffer()
    collector = GymCollector(counters(mode), state_shape=[1])
    collector.collect(buffer, 30, lambda observation, state: (state[:, 0].long(), state.add_(1)))
    rows = buffer[:]
    assert_true_transitions(rows, lengths=[2, 3])
    assert torch.equal(rows["recurrent_state"][:, 0].long(), rows["observation"][:, 2])


def test_a_policy_that_works_in_place_does_not_change_the_rows():
    buffer = make_buffer()
    GymCollector(Counter).collect(buffer, 10, lambda observation: observation.add_(1)[:, 2] - 1)
    assert_true_transitions(buffer[:], lengths=[3])


def test_collectors_share_a_buffer_by_streams():
    buffer = make_buffer(2, streams=3, share_next=True)
    pair = GymCollector(counters(), stream=[2, 0], policy=say_the_step)
    single = GymCollector(Counter(4), stream=1, policy=say_the_step)
    for _ in range(10):
        pair.collect(buffer, 3)
        single.collect(buffer, 1)
    assert_true_transitions(stream_rows(buffer), lengths=[2, 3, 4])


def test_warm_up_is_random_and_then_the_policy_acts():
    buffer = make_buffer()
    collector = GymCollector(Counter, warmup_steps=20, seed=0)
    collector.start(buffer, lambda observation: [999])
    assert len(buffer) == 20
    collector.before_batch()
    *warm_up, first = buffer[:]["action"].tolist()
    assert len(set(warm_up)) > 15
    assert first == 999


@pytest.mark.parametrize("steps", [3, 16, 21])
def test_a_call_pays_back_the_steps_that_the_last_one_took_too_many(steps):
    buffer = ReplayBuffer(storage=LazyTensorStorage(5000))
    with GymCollector("CartPole-v1", num_envs=16, warmup_steps=10**6, seed=0) as collector:
        for calls in range(1, 201):
            collector.collect(buffer, steps)
            assert len(buffer) == math.ceil(calls * steps / 16) * 16


def test_an_emptied_or_another_buffer_gets_all_the_steps_asked_for():
    first, second = make_buffer(), make_buffer()
    GymCollector(Counter).collect(second, 1, say_the_step)
    collector = GymCollector(Counter, num_envs=4, policy=say_the_step)
    assert [collector.collect(first, 1) for _ in range(2)] == [4, 0]
    first.empty()
    assert collector.collect(first, 1) == 4
    assert collector.collect(second, 1) == 4


def test_the_warm_up_is_finished_by_start_whatever_is_owed():
    buffer = make_buffer()
    collector = GymCollector(Counter, num_envs=4, warmup_steps=9, policy=say_the_step)
    collector.collect(buffer, 1)
    collector.start(buffer)
    assert len(buffer) == 12


def test_the_collectors_own_policy_wins_over_the_modules():
    buffer = make_buffer()
    collector = GymCollector(Counter, policy=lambda observation: [7])
    collector.start(buffer, lambda observation: [8])
    collector.before_batch()
    assert buffer[:]["action"].tolist() == [7]


@pytest.mark.parametrize("steps_per_batch", [0, 0.25, 1, 3])
def test_steps_keep_pace_with_batches(steps_per_batch):
    buffer = make_buffer()
    collector = GymCollector(counters(), steps_per_batch=steps_per_batch)
    collector.start(buffer, say_the_step)
    for batches in range(1, 40):
        collector.before_batch()
        assert 0 <= len(buffer) - batches * steps_per_batch < 2


def played(rank=0, state=None, **keywords):
    buffer = make_buffer()
    collector = GymCollector("CartPole-v1", warmup_steps=5, steps_per_batch=5, **keywords)
    if state is not None:
        collector.load_state_dict(state)
    collector.start(buffer, lambda observation: [0], rank=rank)
    collector.before_batch()
    return buffer[:]["observation"].tolist(), collector


def test_episodes_follow_the_seed_and_the_rank():
    assert played(seed=1)[0] == played(seed=1)[0]
    assert played(seed=1)[0] != played(seed=2)[0]
    assert played(seed=1, rank=1)[0] not in (played(seed=1)[0], played(seed=2)[0])


def test_exact_resume_changes_no_episode():
    rows = []
    for exact_resume in (False, True):
        collector = GymCollector(
            "CartPole-v1", num_envs=3, warmup_steps=300, seed=0, exact_resume=exact_resume
        )
        collector.collect(buffer := make_buffer(), 300)
        rows.append(buffer[:]["observation"].tolist())
    assert rows[0] == rows[1]


def test_the_default_seed_comes_from_torch():
    torch.manual_seed(0)
    first, second = played()[0], played()[0]
    torch.manual_seed(0)
    assert second != first == played()[0]


def test_a_resume_keeps_counts_skips_the_warm_up_and_plays_new_episodes():
    before, collector = played(seed=0, env_kwargs={"max_episode_steps": 4})
    file = io.BytesIO()
    torch.save(collector.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    after, resumed = played(state=state)
    assert len(after) == 5
    assert after[0] not in before
    assert after == played(state=state)[0]
    assert resumed.stats() == collector.stats() | {"env_steps": 15}


def test_no_slice_joins_the_episodes_before_and_after_a_restart():
    buffer = make_buffer(sampler=SliceSampler(slice_len=2, output_layout="batch_time"))
    collector = GymCollector(Counter(100), policy=say_the_step)
    collector.collect(buffer, 3)
    collector.load_state_dict(collector.state_dict())
    collector.collect(buffer, 3)
    assert set(map(tuple, buffer.sample(200)["action"].tolist())) == {(0, 1), (1, 2)}


def test_no_slice_bridges_steps_that_went_to_another_buffer():
    buffer = make_buffer(sampler=SliceSampler(slice_len=2, output_layout="batch_time"))
    collector = GymCollector(Counter(100), policy=say_the_step)
    for destination in (buffer, make_buffer(), buffer):
        collector.collect(destination, 2)
    assert set(map(tuple, buffer.sample(200)["action"].tolist())) == {(0, 1), (4, 5)}


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_no_row_spans_a_step_in_which_an_environment_raised(fault):
    class Failing(Counter):
        def step(self, action):
            outcome = super().step(action)
            if (self.episode, self.time) == (0, 2):
                raise fault
            return outcome

    buffer, collector = make_buffer(), GymCollector(Failing(9), policy=say_the_step)
    with pytest.raises(fault):
        collector.collect(buffer, 3)
    collector.collect(buffer, 1)
    assert buffer[:]["observation"][:, 1:].tolist() == [[0, 0], [1, 0]]
    assert buffer[:]["next", "observation"][:, 1:].tolist() == [[0, 1], [1, 1]]
    assert [len(episode) for episode in buffer.episodes()] == [1, 1]


def test_refused_actions_leave_the_episode_and_the_recurrent_state_as_they_were():
    buffer, collector = make_buffer(), GymCollector(Counter(9), state_shape=[1])
    collector.collect(buffer, 1, lambda _, state: ([0], state + 1))
    with pytest.raises(TypeError, match="needs integers"):
        collector.collect(buffer, 1, lambda _, state: ([0.5], state + 1))
    collector.collect(buffer, 1, lambda _, state: ([0], state + 1))
    assert buffer[:]["recurrent_state"].tolist() == [[0], [1]]
    assert [len(episode) for episode in buffer.episodes()] == [2]


def test_only_environments_that_the_collector_built_are_closed():
    lent, built = Counter(), Counter()
    for env in (lent, lambda: built):
        with GymCollector(env) as collector:
            collector.collect(make_buffer(), 1, say_the_step)
    gc.collect()  # Gymnasium 1.2 closes a vector environment that is collected
    assert (lent.closed, built.closed) == (False, True)


@pytest.mark.parametrize(
    ("keywords", "buffer_keywords", "message"),
    [
        ({"policy": None}, {}, "no policy"),
        ({"num_envs": 2}, {"share_next": True}, "ndim=2"),
        ({"stream": 0}, {}, "ndim=2"),
        ({"stream": [0, 1]}, {"ndim": 2}, "one stream per environment"),
        ({"policy": lambda observation: 1}, {}, r"shape \[\].*need \[1\]"),
        ({"policy": lambda observation: [0.7]}, {}, "needs integers"),
        ({"policy": lambda _, state: ([0], state[0]), "state_shape": [2]}, {}, "state_shape"),
        ({"state_shape": 8}, {}, "state_shape is a list"),
        ({"env": Counter(), "num_envs": 2}, {}, "already exists"),
        ({"env": counters, "num_envs": 2}, {}, "already a vector"),
        ({"env": dict}, {}, "returned dict"),
        ({"warmup_steps": -1}, {}, "warmup_steps"),
        ({"steps_per_batch": float("nan")}, {}, "steps_per_batch"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(keywords, buffer_keywords, message):
    buffer = make_buffer(**buffer_keywords)
    with pytest.raises((ValueError, TypeError), match=message):
        GymCollector(**{"env": Counter, "policy": say_the_step} | keywords).collect(buffer, 1)
    assert len(buffer) == 0


def test_training_without_a_policy_fails_before_the_warm_up():
    buffer = make_buffer()
    with pytest.raises(ValueError, match=r"act\(observation\)"):
        GymCollector(Counter, warmup_steps=5).start(buffer, None)
    assert len(buffer) == 0


def test_neither_the_collector_nor_inspect_loads_lightning():
    program = (
        "import sys, contextlib; from rbpipe import GymCollector, cli\n"
        "with contextlib.suppress(SystemExit): cli.main(['inspect', '--help'])\n"
        "sys.exit('lightning' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "rbpipe inspect" in result.stdout


@pytest.mark.parametrize("name", list(inspect.signature(GymCollector).parameters))
def test_an_argument_cannot_be_assigned_afterwards(name):
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(GymCollector("CartPole-v1"), name, None)


def test_wrappers_from_an_iterator_reach_every_environment_each_time_that_they_are_built():
    wrappers = iter([lambda env: gymnasium.wrappers.TransformReward(env, lambda _: 7)])
    collector = GymCollector("CartPole-v1", num_envs=2, wrappers=wrappers, warmup_steps=8)
    buffer = ReplayBuffer(storage=LazyTensorStorage(8))
    for _ in range(2):
        with collector:
            collector.collect(buffer, 4)
    assert buffer[:]["next", "reward"].flatten().tolist() == [7] * 8


def test_wrappers_given_in_two_places_are_refused():
    wrappers = [gymnasium.wrappers.FlattenObservation]
    keywords = {"wrappers": wrappers, "env_kwargs": {"wrappers": wrappers}, "warmup_steps": 2}
    with pytest.raises(ValueError, match="wrappers too"):
        GymCollector("CartPole-v1", num_envs=2, **keywords).collect(
            ReplayBuffer(storage=LazyTensorStorage(8)), 2
        )
