import multiprocessing

import numpy as np
import pytest
import torch

from rbpipe import (
    FrameStack,
    Goal,
    Hindsight,
    LazyTensorStorage,
    Mixture,
    NStep,
    ReplayLoader,
    SamplerWithoutReplacement,
    SliceSampler,
    Window,
)
from tests.ranks import on_two_ranks
from tests.support import TorchStorage, everything, filled, plain, transitions

DRAWS = 40_000
DESIRED, ACHIEVED = ("observation", "desired_goal"), ("next", "observation", "achieved_goal")


def shares(values, count):
    return (values.flatten().long().bincount(minlength=count) / values.numel()).tolist()


def from_row(row, view, rows=None):
    return filled(transitions(10) if rows is None else rows, views=view).read([row] * DRAWS)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1 / 4, 1 / 4, 1 / 4, 1 / 4, 0]),
        ({"discount": 0.5}, [0, 0, 1 / 2, 1 / 4, 1 / 4, 0]),
        ({"discount": 0}, [0, 0, 1, 0, 0, 0]),
        ({"future": 0, "current": 1}, [0, 1, 0, 0, 0, 0]),
        ({"future": 0, "random": 1}, [0.1] * 6),
        ({"future": 0.4, "current": 0.1, "random": 0.5}, [0.05, 0.25, 0.15, 0.15, 0.15, 0.05]),
    ],
)
def test_goals_have_the_distribution_asked_for(options, expected):
    batch = from_row(1, Goal("x", "goal", **options))
    assert shares(batch["goal"], 10)[:6] == pytest.approx(expected, abs=0.01)
    assert [share == 0 for share in shares(batch["goal"], 10)[:6]] == [not p for p in expected]
    random = batch["goal_steps"] == -1
    assert random.float().mean() == pytest.approx(options.get("random", 0), abs=0.01)
    assert (batch["goal"] - batch["goal_steps"])[~random].eq(1).all()


def test_a_goal_may_be_a_node_or_a_stack_and_is_no_window():
    views = [
        Window({"observation": [0, 1]}),
        Goal("observation", ("goal", "seen"), discount=0),
        Goal("next", "outcome", discount=0),
        FrameStack("observation", 2),
    ]
    batch = filled(transitions(5), views=views).read([1])
    assert batch["goal", "seen"].tolist() == [[[1], [2]]]
    assert batch["goal", "seen_steps"] == batch["outcome_steps"] == 1
    assert batch["outcome", "reward"] == 3


def test_two_goals_are_drawn_independently():
    batch = from_row(0, [Goal("x", "value_goal"), Goal("x", "actor_goal")])
    assert (batch["value_goal"] == batch["actor_goal"]).float().mean() == pytest.approx(
        0.2, abs=0.01
    )


def test_goal_probabilities_can_be_annealed_one_by_one():
    buffer = filled(transitions(5), views=(view := Goal("x", "goal")), batch_size=50)
    view.future = 0
    with pytest.raises(ValueError, match="sum to 1"):
        buffer.sample()
    view.current = 1
    assert not buffer.sample()["goal_steps"].any()


def test_a_half_changed_view_can_be_mended_after_another_process_has_moved_the_rows():
    storage, view = LazyTensorStorage(99, shared=True, share_next=True), Goal("x", "goal")
    buffer = filled(transitions(5), storage=storage, views=view)
    view.future = 0
    rows = transitions(90, episode=1).to_dict()
    writer = multiprocessing.get_context("fork").Process(target=buffer.extend, args=[rows])
    writer.start()
    writer.join()
    view.current = 1
    assert len(buffer) == 95 and not buffer.sample(50)["goal_steps"].any()


def walks(count, start=0, episode=3):
    """Step ``t`` goes from state ``t`` to ``t + 1``, towards a goal of 99."""
    rows = transitions(count, start, episode)
    for node, state in ((rows, rows["x"]), (rows["next"], rows["x"] + 1)):
        state = state[:, None].float()
        del node["observation"]
        node["observation"] = {"achieved_goal": state, "desired_goal": torch.full_like(state, 99)}
    rows["next", "reward"] = -torch.ones(count, 1)
    rows["next", "truncated"] = rows["next", "terminated"].clone()
    rows["next", "terminated"][:] = False
    return rows


def reached(achieved, desired):
    return (achieved == desired).all(-1)


def sparse(achieved, desired):
    return reached(achieved, desired).float() - 1


@pytest.mark.parametrize(
    "storage", [LazyTensorStorage(3), LazyTensorStorage(3, share_next=True), TorchStorage(3)]
)
def test_the_final_goal_is_the_last_next_state_and_the_last_step_succeeds(storage):
    view = Hindsight(sparse, strategy="final", fraction=1)
    with filled(walks(3), storage=storage, views=view) as buffer:
        batch = everything(buffer)
    assert batch[DESIRED].flatten().tolist() == [3, 3, 3]
    assert batch["next"][DESIRED].flatten().tolist() == [3, 3, 3]
    assert batch["next", "reward"].flatten().tolist() == [-1, -1, 0]
    assert not batch["next", "terminated"].any()


def test_a_fraction_of_the_rows_get_one_of_their_future_states():
    batch = from_row(1, Hindsight(sparse, fraction=0.6), walks(8, episode=4))
    found = shares(batch[DESIRED], 100)
    assert [*found[2:5], found[99]] == pytest.approx([0.2, 0.2, 0.2, 0.4], abs=0.01)
    assert set(batch[DESIRED].unique().tolist()) == {2, 3, 4, 99}
    assert batch["next", "reward"].equal((batch[DESIRED] == 2).float() - 1)


def test_termination_follows_the_new_goal_and_a_time_limit_stays():
    rows = walks(6)
    rows["next", "terminated"][2], rows["next", "truncated"][2] = True, False
    buffer = filled(rows, views=Hindsight(sparse, terminated=reached, fraction=0.5))
    batch = buffer.sample(500)
    new, following = batch[DESIRED] != 99, batch["next"]
    stored = rows["next", "terminated"][batch["x"]]
    assert following["terminated"].equal(
        torch.where(new, batch[DESIRED] == batch[ACHIEVED], stored)
    )
    assert following["done"].equal(following["terminated"] | following["truncated"])
    assert following["truncated"].flatten().equal(batch["x"] == 5)


@pytest.mark.parametrize("terminated", [None, reached])
def test_with_nstep_each_reward_is_recomputed_for_the_one_goal(terminated):
    views = [NStep(3, 0.5), Hindsight(sparse, terminated=terminated, fraction=1)]
    batch = from_row(0, views, walks(5, episode=5))[:200]
    outcome = batch[DESIRED], batch["next", "reward"], batch["discount"], batch["next", "done"]
    found = {goal: rest for goal, *rest in torch.cat(outcome, dim=1).tolist()}
    missed = {goal: [-1.75, 0.125, False] for goal in (4, 5)}
    if terminated:
        assert found == {1: [0, 0, True], 2: [-1, 0, True], 3: [-1.5, 0, True], **missed}
    else:
        sums = {1: -0.75, 2: -1.25, 3: -1.5}
        assert found == {goal: [total, 0.125, False] for goal, total in sums.items()} | missed
    assert batch["next"][DESIRED].equal(batch[DESIRED])


def test_stacks_windows_and_slices_show_one_goal_throughout():
    rows = walks(8, episode=8)
    views = [FrameStack(DESIRED, 3), Window({"next.reward": [-1, 0, 9]}, pad="zero")]
    batch = from_row(3, [*views, Hindsight(sparse, fraction=1)], rows)[:100]
    goals = batch[DESIRED][:, :1]
    assert batch[DESIRED].eq(goals).all() and batch["next"][DESIRED].eq(goals).all()
    rewards = [[-1, -(goal != 4), 0] for goal in goals.flatten().tolist()]
    assert batch["next", "reward"].squeeze().tolist() == rewards
    sampler = SliceSampler(slice_len=3, output_layout="batch_time")
    slices = filled(rows, views=Hindsight(sparse), sampler=sampler).sample(300)
    assert slices[DESIRED].eq(slices[DESIRED][:, :1]).all()
    assert (slices[DESIRED][:, -1] >= slices[ACHIEVED][:, -1]).all()


@pytest.mark.parametrize("shared", [False, True])
def test_goals_never_come_from_another_episode_or_an_earlier_step_beside_writes(shared):
    def batches(prefetch):
        views = [Hindsight(sparse, fraction=1), Goal("x", "goal")]
        storage = LazyTensorStorage(15, shared=shared)
        buffer = filled(
            walks(20, 0, 10), storage=storage, views=views, batch_size=32, prefetch=prefetch
        )
        for step in range(20, 80, 2):
            yield buffer.sample()
            buffer.extend(walks(2, step, 10))

    for batch in (first := list(batches(4))):
        for goal in (batch["goal"], batch[DESIRED].flatten().long() - 1):
            assert (goal >= batch["x"]).all() and (goal // 10).equal(batch["x"] // 10)
    assert list(map(plain, first)) == list(map(plain, batches(4)))


def goal_distances(rank):
    sampler = SamplerWithoutReplacement(shuffle=False)
    buffer = filled(
        transitions(64, episode=999),
        views=Goal("x", "goal", discount=0.5),
        sampler=sampler,
        batch_size=16,
    )
    return next(iter(ReplayLoader(buffer)))["goal_steps"].tolist()


def test_ranks_draw_different_goals_in_an_epoch():
    first, second = on_two_ranks(goal_distances)
    assert first != second


def test_each_buffer_of_a_mixture_has_its_own_goals():
    def member(start, fraction):
        return filled(walks(6, start), views=Hindsight(sparse, fraction=fraction, strategy="final"))

    batch = Mixture([member(0, 1), member(30, 0), member(60, 1)], [1, 1, 1], 30).sample()
    expected = torch.where(batch["buffer_id"] == 1, 99, batch["x"] // 3 * 3 + 3)
    assert batch[DESIRED].flatten().long().equal(expected)


def test_a_reward_function_may_return_an_array():
    view = Hindsight(lambda a, d: np.ones(len(a)), fraction=1)
    rewards = filled(walks(3), views=view).sample(2)["next", "reward"]
    assert rewards.equal(torch.ones(2, 1))


def test_relabelled_rows_are_not_written_back_and_stored_ones_are():
    buffer = filled(walks(3), views=Hindsight(sparse))
    with pytest.raises(ValueError, match="Hindsight has put other values"):
        buffer.update_rows(buffer.sample(2), ("next", "reward"))
    assert buffer.update_rows(buffer[:2], ("next", "reward")) == 2
    assert buffer.update_rows(buffer.read([0]), "x") == 1


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (lambda: Goal("x", "goal", current=0.2), "must sum to 1"),
        (lambda: Goal("x", "goal", future=1.5, random=-0.5), "none may be negative"),
        (lambda: Goal("x", "goal", future=float("nan")), "must sum to 1"),
        (lambda: Goal("x", "goal", discount=1), "below 1"),
        (lambda: Goal("x", "goal", future=0, current=1, discount=0.9), "draws none"),
        (lambda: Goal("state", "goal"), "Goal names the field 'state'"),
        (lambda: Goal("x", "observation"), "another out"),
        (lambda: Hindsight(0), "functions of"),
        (lambda: Hindsight(sparse, fraction=4), "from 0 to 1"),
        (lambda: Hindsight(sparse, strategy="episode"), "'future' or 'final'"),
        (lambda: Hindsight(sparse, achieved="state"), "Hindsight names the field .*'state'"),
        (lambda: Hindsight(sparse, desired="x"), "of one shape and type"),
        (lambda: Hindsight(lambda a, d: (a - d).norm()), r"reward returned shape \[\] for 4 rows"),
        (lambda: Hindsight(lambda a, d: a - d.T), r"reward returned shape \[4, 4\]"),
        (lambda: Hindsight(sparse, terminated=lambda a, d: a + 0.5), "cannot hold"),
    ],
)
def test_bad_input_is_an_error_that_names_the_cause(views, message):
    with pytest.raises((ValueError, TypeError), match=message):
        filled(walks(3), views=views()).sample(4)
