"""Views over flat keys, over agents, and over rows that mix several environments."""

import gc
import warnings

import pytest
import torch
from tensordict import TensorDict

import rbpipe
from rbpipe import FrameStack, LazyTensorStorage, NStep, ReplayBuffer, Timestep
from tests.support import everything, filled, transitions

FLAT = {"reward_key": "rewards", "truncated_key": "truncations"}


def flat_rows(dones):
    """Episodes of two steps: the first terminates, and the second runs out of time."""
    steps = torch.arange(4.0)
    rows = {"observations": steps, "next_observations": steps + 1, "rewards": steps + 1}
    return TensorDict(rows | {"dones": dones, "truncations": [0, 0, 0, 1]}, [4])


@pytest.mark.parametrize(
    ("flag", "dones"), [("done_key", [0.0, 1.0, 0.0, 1.0]), ("terminated_key", [0, 1, 0, 0])]
)
def test_nstep_takes_flat_keys_and_ends_episodes_by_them(flag, dones):
    batch = everything(filled(flat_rows(dones), views=NStep(3, 0.5, **FLAT, **{flag: "dones"})))
    assert batch["rewards"].tolist() == [2, 2, 5, 4]
    assert batch["discount"].tolist() == [0, 0, 0.25, 0.5]
    assert batch["next_observations"].tolist() == [2, 2, 4, 4]
    assert batch["observations"].tolist() == [0, 1, 2, 3]
    assert batch["truncations"].tolist() == [0, 0, 1, 1]
    assert batch["dones"].tolist() == [dones[1]] * 2 + [dones[3]] * 2


def test_next_fields_of_other_names_must_be_named():
    rows = flat_rows([0, 1, 0, 1]).rename_key_("next_observations", "obs2")
    with pytest.raises(ValueError, match=r"next_keys=\["):
        filled(rows, views=NStep(2, 1, **FLAT, done_key="dones"))
    view = NStep(2, 1, **FLAT, done_key="dones", next_keys=["obs2"])
    assert everything(filled(rows, views=view))["obs2"].tolist() == [2, 2, 4, 4]


def test_next_keys_add_to_the_usual_ones_and_a_tuple_is_one_key():
    rows = transitions(3).set(("later", "x"), torch.arange(3))
    batch = filled(rows, views=NStep(3, 1, next_keys=("later", "x"))).read([0])
    assert (batch["x"], batch["later", "x"], batch["next", "observation"]) == (0, 2, 3)


def test_the_usual_flags_beside_a_named_one_come_from_the_last_step_too():
    flags = {"terminated": [False] * 2, "truncated": [False, True], "done": [False, True]}
    rows = {"reward": [1.0, 1.0], "next_obs": [1, 2], **flags}
    view = NStep(3, 0.5, reward_key="reward", terminated_key="terminated")
    row = filled(rows, 2, views=view).read(0)
    assert row["done"] and row["truncated"] and row["discount"] == 0.25


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reward_key": "rewards", "done_key": "dones"}, "both done_key= and truncated_key="),
        ({**FLAT, "done_key": "over"}, "NStep names the field 'over'"),
        ({"terminated_key": "dones"}, r"NStep names the field \('next', 'reward'\)"),
    ],
)
def test_keys_that_do_not_tell_enough_are_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        filled(flat_rows([0, 1, 0, 1]), views=NStep(2, 1, **keys))


def team(stays_set):
    """Five steps of two agents, of which the first terminates at step 1."""
    rows, steps = transitions(5), torch.arange(5)[:, None, None]
    seen = (steps + torch.tensor([[0], [10]])).float()
    ended = torch.cat([steps >= 1 if stays_set else steps == 1, steps == 4], dim=1)
    following = {"observation": seen + 1, "reward": seen + 1, "terminated": ended}
    rows["agents"] = TensorDict({"observation": seen}, [5, 2])
    return rows.set(("next", "agents"), TensorDict(following, [5, 2]))


@pytest.mark.parametrize("stays_set", [False, True])
def test_each_agent_has_its_own_sum_discount_and_frames(stays_set):
    keys = {"reward_key": "next.agents.reward", "terminated_key": "next.agents.terminated"}
    views = [NStep(3, 0.5, **keys), FrameStack(("agents", "observation"), 2)]
    row = filled(team(stays_set), views=views).read([0])[0]
    assert row["next", "agents", "reward"].tolist() == [[1 + 1], [11 + 6 + 3.25]]
    assert row["discount"].tolist() == [[0], [0.125]]
    assert row["next", "agents", "terminated"].tolist() == [[True], [False]]
    assert row["agents", "observation"].tolist() == [[[0], [0]], [[10], [10]]]
    assert row["next", "agents", "observation"].tolist() == [[[2], [3]], [[12], [13]]]
    assert row["agents"].shape == row["next", "agents"].shape == (2,)


def test_a_goal_has_its_agents_and_frames_in_the_order_of_the_observation():
    key = "agents", "observation"
    views = [FrameStack(key, 2), rbpipe.Goal(key, "goal", future=0, current=1)]
    batch = filled(team(True), views=views).read([2])
    assert batch["goal"].equal(batch[key])


def test_each_agent_of_a_row_gets_its_own_hindsight_reward():
    rows = torch.stack([transitions(3), transitions(3, 10)], dim=1)
    goals = {"achieved": "observation", "desired": "observation", "strategy": "final"}
    view = rbpipe.Hindsight(lambda a, d: (a * d).sum(-1), fraction=1, **goals)
    assert filled(rows, views=view).read([0])["next", "reward"].tolist() == [[[3], [11 * 13]]]


def test_rows_may_have_batch_dimensions_of_their_own():
    rows = torch.stack([transitions(5), transitions(5, 10)], dim=1)
    views = [NStep(2, 0.5), FrameStack("observation", 2), Timestep(), rbpipe.ReturnToGo()]
    batch = filled(rows, views=views).read([1, 4])
    assert batch.shape == batch["timestep"].shape == batch["row_id"].shape == (2, 2)
    assert batch["observation"][0].tolist() == [[[0], [1]], [[10], [11]]]
    assert batch["next", "reward"].tolist() == [[[3.5], [18.5]], [[5], [15]]]
    assert batch["discount"].tolist() == [[[0.25]] * 2, [[0]] * 2]
    assert batch["steps_to_next_obs"].tolist() == [[[2]] * 2, [[1]] * 2]
    assert batch["return_to_go"][0].tolist() == [[14], [54]]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_n_and_gamma_anneal_at_every_step_from_the_next_batch_planned(prefetch):
    rows = transitions(200, episode=999)
    rows["next", "reward"][:] = 1
    sampler = rbpipe.SamplerWithoutReplacement(shuffle=False)
    view, schedule = NStep(10, 0.9), [(10 - step, 0.9 + step / 100) for step in range(10)]
    buffer = filled(rows, views=view, sampler=sampler, batch_size=2, prefetch=prefetch)
    for step in range(10):
        view.n, view.gamma = schedule[step]
        batch, (n, gamma) = buffer.sample(), schedule[max(step - prefetch, 0)]
        assert batch["discount"][0].item() == pytest.approx(gamma**n)
        assert batch["next", "reward"][0].item() == pytest.approx(sum(gamma**k for k in range(n)))


def environments(named):
    each = [transitions(40, 1000 * env, episode=20) for env in range(3)]
    return torch.stack([rows.set("episode", rows["x"] // 20) if named else rows for rows in each])


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("turn", [1, 3])
@pytest.mark.parametrize(
    "keywords",
    [
        lambda: {"views": NStep(3, 0.9)},
        lambda: {"views": Timestep()},
        lambda: {"sampler": rbpipe.SliceSampler(slice_len=2, cross_episodes=True)},
    ],
)
def test_environments_that_take_turns_in_one_stream_are_pointed_to_ndim_2(keywords, turn, named):
    buffer = ReplayBuffer(storage=LazyTensorStorage(999), batch_size=2, **keywords())
    gc.collect()  # or earlier garbage could add a ResourceWarning
    with pytest.warns(UserWarning, match=r"several environments.*ndim=2") as caught:
        for steps in environments(named).split(turn, dim=1):
            buffer.extend(steps.reshape(-1))
            buffer.sample()
    assert len(caught) == 1


@pytest.mark.parametrize("named", [False, True])
def test_streams_whole_episodes_and_noisy_observations_bring_no_warning(named):
    rows = environments(named)
    noisy = rows.reshape(-1).clone()
    noisy["observation"] += torch.rand(120, 1)
    with warnings.catch_warnings(action="error"):
        for data, ndim in ((rows, 2), (rows.reshape(-1), 1), (noisy, 1)):
            filled(data, storage=LazyTensorStorage(120, ndim=ndim), views=NStep(3, 0.9)).sample(9)


def test_episode_numbers_that_are_just_used_again_bring_no_warning():
    rows = transitions(40, episode=99).set("episode", torch.arange(40) // 10 % 2)
    with warnings.catch_warnings(action="error"):
        filled(rows, views=Timestep()).sample(9)
