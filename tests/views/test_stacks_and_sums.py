import gymnasium
import numpy as np
import pytest
import torch

from rbpipe import (
    FrameStack,
    LazyTensorStorage,
    NStep,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
)
from tests.support import filled, plain, transitions


def in_order(rows, capacity=None, **keywords):
    sampler = SamplerWithoutReplacement(shuffle=False)
    return filled(rows, capacity, sampler=sampler, **keywords).sample(100)


def test_an_n_step_sum_stops_at_the_newest_row():
    batch = in_order(transitions(6, episode=100), capacity=4, views=[NStep(3, 0.5)])
    assert batch["next", "reward"].tolist() == [[6.25], [8], [8], [6]]
    assert batch["discount"].tolist() == [[0.125], [0.125], [0.25], [0.5]]
    assert batch["steps_to_next_obs"].tolist() == [[3], [3], [2], [1]]
    assert batch["next", "observation"].tolist() == [[5], [6], [6], [6]]


def test_termination_zeroes_the_discount_and_truncation_does_not():
    rows = transitions(4, episode=2)
    rows["next", "terminated"][3], rows["next", "truncated"][3] = False, True
    batch = in_order(rows, views=NStep(3, 0.5))
    assert batch["discount"].flatten().tolist() == [0, 0, 0.25, 0.5]
    assert batch["next", "reward"].flatten().tolist() == [2, 2, 5, 4]


def test_integer_rewards_sum_to_fractions():
    rows = transitions(2)
    rows["next", "reward"] = torch.ones(2, 1, dtype=torch.int64)
    assert in_order(rows, views=NStep(2, 0.5))["next", "reward"].tolist() == [[1.5], [1]]


class Screens(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        screen = self.np_random.integers(256, size=(84, 84), dtype=np.uint8)
        return screen, 0.0, self.np_random.random() < 0.02, False, {}


@pytest.mark.parametrize("nstep", [[], [NStep(3, 0.9)]])
def test_frames_stored_once_give_the_batches_of_full_stacks_in_little_more_than_raw_bytes(nstep):
    lean = ReplayBuffer(
        storage=LazyTensorStorage(500, share_next=True),
        views=[FrameStack("observation", 4), *nstep],
        seed=0,
    )
    full = ReplayBuffer(storage=LazyTensorStorage(500), views=nstep, seed=0)
    env = gymnasium.wrappers.FrameStackObservation(Screens(), 4)
    stack, _ = env.reset(seed=0)
    for _ in range(1234):
        following, reward, terminated, _, _ = env.step(0)
        for buffer, part in ((lean, -1), (full, slice(None))):
            outcome = {"observation": following[part], "reward": reward, "terminated": terminated}
            buffer.add({"observation": stack[part], "next": outcome})
        stack = env.reset()[0] if terminated else following
    for _ in range(10):
        assert (lean.sample(256) == full.sample(256)).all()
    assert lean.stats()["bytes"] <= 1.1 * 500 * 84 * 84


@pytest.mark.parametrize("share_next", [False, True])
@pytest.mark.parametrize("count", range(4, 11))
def test_the_oldest_row_has_its_history_after_a_write_of_about_the_capacity(count, share_next):
    buffer = filled(
        transitions(3, episode=99),
        storage=LazyTensorStorage(5, share_next=share_next),
        sampler=SamplerWithoutReplacement(shuffle=False),
        views=FrameStack("observation", 4),
    )
    buffer.extend(transitions(count, start=3, episode=99))
    expected = [[max(x - back, 0) for back in (3, 2, 1, 0)] for x in range(count - 2, count + 3)]
    assert buffer.sample(5)["observation"].squeeze(2).tolist() == expected


def test_a_time_limit_keeps_its_final_observation():
    buffer = ReplayBuffer(storage=LazyTensorStorage(9, share_next=True))
    for observation, following, truncated in [(10, 11, False), (11, 12, True), (50, 51, False)]:
        outcome = {"observation": following, "truncated": truncated, "terminated": False}
        buffer.add({"observation": observation, "next": outcome})
    assert plain(buffer[:]["next"]) == {
        "observation": [11, 12, 51],
        "truncated": [False, True, False],
        "terminated": [False] * 3,
    }


@pytest.mark.parametrize("at_once", [False, True])
def test_a_next_value_that_differs_from_the_following_row_is_kept_with_a_warning(at_once):
    rows = transitions(4)
    rows["next", "observation"][1] = 77
    buffer = ReplayBuffer(storage=LazyTensorStorage(9, share_next=["observation"]))
    with pytest.warns(UserWarning, match="kept as written"):
        for part in [rows] if at_once else rows.split(1):
            buffer.extend(part)
    assert buffer[:]["next", "observation"].flatten().tolist() == [1, 77, 3, 4]


def rows_with(**fields):
    return transitions(3).update({name: torch.zeros(3) for name in fields})


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        (rows_with(), {"views": [FrameStack("pixels", 2)]}, "FrameStack names the field 'pixels'"),
        (rows_with(), {"views": [FrameStack("x", 2), FrameStack("x", 3)]}, "once"),
        (rows_with(discount=1), {"views": [NStep(2, 1)]}, "discount_key"),
        (rows_with().exclude(("next", "terminated")), {"views": [NStep(2, 1)]}, "termination"),
        (rows_with(), {"storage": LazyTensorStorage(3, share_next=["x"])}, "no twin for 'x'"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(rows, keywords, message):
    with pytest.raises(ValueError, match=message):
        filled(rows, **keywords)


def test_a_shared_field_cannot_be_updated():
    buffer = filled(transitions(3), storage=LazyTensorStorage(3, share_next=True))
    with pytest.raises(ValueError, match="stored once"):
        buffer.update_rows(buffer[:], "observation")


def test_what_a_view_or_a_slice_computed_is_not_written_back():
    summed = filled(transitions(9), views=NStep(3, 0.5))
    sliced = filled(transitions(9), sampler=SliceSampler(slice_len=2))
    for buffer, message in ((summed, "later rows"), (sliced, "cut episodes")):
        with pytest.raises(ValueError, match=message):
            buffer.update_rows(buffer.sample(4), "next")
        assert plain(buffer[:]["next"]) == plain(transitions(9)["next"])
    assert summed.update_rows(summed[:2], "next") == 2


def test_nstep_takes_a_nested_key_for_the_discount():
    batch = filled(transitions(1), views=NStep(2, 0.5, discount_key=("next", "gamma"))).sample(1)
    assert batch["next", "gamma"] == 0.5


def test_sums_are_refused_without_their_discount_too_and_a_single_frame_is_not():
    buffer = filled(transitions(5), views=[NStep(3, 0.9), FrameStack("observation", 2)])
    batch = buffer.read([1])
    with pytest.raises(ValueError, match="later rows"):
        buffer.update_rows(batch.exclude("discount"), ("next", "reward"))
    assert buffer.update_rows(batch.set("observation", torch.ones(1, 1)), "observation") == 1
