from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from tensordict import TensorDict

from rbpipe import (
    LazyTensorStorage,
    ListStorage,
    NothingToSample,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from tests.support import filled, flat, numbered, transitions


def episodes(*lengths, start=0, ended=True):
    done = torch.zeros(sum(lengths), 1, dtype=torch.bool)
    done[torch.tensor(lengths).cumsum(0) - 1] = True
    done[-1] = ended
    return numbered(sum(lengths), start).update({"next": {"done": done}})


def windows(buffer, length=3, key="x"):
    return Counter(map(tuple, buffer.sample(3000 * length)[key].view(-1, length).tolist()))


def test_a_ring_image_that_has_wrapped_joins_its_ends():
    trajectory = torch.tensor([[3, 3, 0, 1, 1, 1, 2, 2, 2, 3], list(range(10))])
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(20, ndim=2),
        sampler=SliceSampler(traj_key="trajectory", num_slices=2),
        batch_size=6,
        seed=0,
    )
    steps = torch.arange(10).expand(2, 10)
    slots = buffer.extend(TensorDict({"trajectory": trajectory, "steps": steps}, [2, 10]))
    assert buffer[slots]["trajectory"].equal(trajectory)
    batches = [buffer.sample() for _ in range(50)]
    assert {batch.batch_size for batch in batches} == {(6,)}
    found = {tuple(part) for batch in batches for part in batch["steps"].view(2, 3).tolist()}
    assert found == {(3, 4, 5), (6, 7, 8), (9, 0, 1)}


@pytest.mark.parametrize(
    ("ids", "capacity", "last_done"),
    [
        ([3, 3, 1, 1, 1, 3], 6, True),
        ([3, 3, 1, 1, 1, 3], 7, False),
        ([3, 3, 0, 1, 1, 1, 0, 3], 8, False),
        ([3, 3, 3, 3, 3, 3], 6, False),
        ([9, 3, 3, 1, 1, 1, 3], 6, False),
    ],
)
def test_nowhere_else_is_the_newest_row_joined_to_the_oldest(ids, capacity, last_done):
    rows = episodes(len(ids), ended=last_done).set("id", torch.tensor(ids))
    buffer = filled(rows, capacity, sampler=SliceSampler(slice_len=3, traj_key="id"))
    assert all(c == b + 1 == a + 2 for a, b, c in windows(buffer))


def test_a_trajectory_that_wraps_is_ordinary_and_windows_are_equally_likely():
    buffer = filled(episodes(8), capacity=10, sampler=SliceSampler(slice_len=3))
    buffer.extend(episodes(5, start=100))
    counts = windows(buffer)
    assert set(counts) == {(s, s + 1, s + 2) for s in (3, 4, 5, 100, 101, 102)}
    assert chisquare(list(counts.values())).pvalue > 0.01


def test_a_high_priority_does_not_make_an_illegal_start():
    buffer = filled(episodes(2, 4, 3), sampler=PrioritizedSliceSampler(slice_len=3, alpha=1))
    buffer.update_priority(torch.tensor([5, 3]), torch.tensor([1000.0, 2.0]))
    counts = {window[0]: count for window, count in windows(buffer, key="index").items()}
    assert set(counts) == {2, 3, 6}
    assert chisquare([counts[2], counts[3], counts[6]], [750, 1500, 750]).pvalue > 0.01


def test_no_slice_crosses_the_head_before_or_after_a_load(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(8), sampler=SliceSampler(slice_len=3), seed=0)
    for row in episodes(11, ended=False):
        buffer.add(row)
    buffer.dumps(tmp_path)
    loaded = ReplayBuffer(storage=LazyTensorStorage(8), sampler=SliceSampler(slice_len=3))
    loaded.loads(tmp_path)
    for each in (buffer, loaded):
        assert set(windows(each)) == {(s, s + 1, s + 2) for s in range(3, 9)}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", [SliceSampler, SliceSamplerWithoutReplacement])
def test_environments_need_streams_of_their_own(kind, strict):
    def sampler():
        return kind(slice_len=3, traj_key="env", strict_length=strict)

    streams = ReplayBuffer(storage=LazyTensorStorage(20, ndim=2), sampler=sampler(), seed=0)
    interleaved = ReplayBuffer(storage=LazyTensorStorage(20), sampler=sampler())
    for step in range(4):
        streams.add({"x": [step, 100 + step], "env": [0, 1]})
        interleaved.extend({"x": [step, 100 + step], "env": [0, 1]})
    assert set(windows(streams)) == {(s, s + 1, s + 2) for s in (0, 1, 100, 101)}
    with pytest.raises(ValueError, match=r"interleaved.*ndim=2"):
        interleaved.sample(3)


def test_short_trajectories_are_an_error_or_padded():
    with pytest.raises(NothingToSample, match="longest has 2"):
        filled(episodes(2, 1), sampler=SliceSampler(slice_len=3)).sample(3)
    buffer = filled(episodes(2, 1), sampler=SliceSampler(slice_len=3, strict_length=False))
    batch = buffer.sample(60)
    keys = ["x", ("collector", "mask"), "row_id", ("next", "truncated")]
    found = {tuple(tuple(batch[key].view(-1, 3)[i].tolist()) for key in keys) for i in range(20)}
    assert found == {
        ((0, 1, 1), (True, True, False), (0, 1, -1), (False, True, False)),
        ((2, 2, 2), (True, False, False), (2, -1, -1), (True, False, False)),
    }


def test_flat_slices_mark_their_ends_in_the_batch_and_not_in_the_storage():
    rows = transitions(10).set("is_init", torch.zeros(10, 1, dtype=torch.bool))
    buffer = filled(rows, sampler=SliceSampler(num_slices=20), batch_size=60)
    batch = buffer.sample()
    assert batch["next", "truncated"].flatten().tolist() == [False, False, True] * 20
    assert batch["next", "done"].equal(batch["next", "truncated"])
    assert batch["next", "terminated"].flatten().equal(batch["x"] % 5 == 4)
    assert batch["is_init"].flatten().tolist() == [True, False, False] * 20
    assert not buffer[:]["next", "truncated"].any()


def test_a_real_end_stays_visible_when_rows_have_only_done():
    batch = filled(episodes(4), sampler=SliceSampler(slice_len=3)).sample(60)
    assert batch["next", "terminated"].flatten().equal(batch["x"] == 3)


def test_batch_time_has_a_named_time_axis_and_leaves_the_flags_alone():
    sampler = SliceSampler(slice_len=3, output_layout="batch_time")
    batch = filled(transitions(10), sampler=sampler).sample(12)
    assert (batch.batch_size, batch.names) == ((4, 3), [None, "time"])
    assert batch["index"].equal(batch["x"])
    assert batch["collector", "slice_end"].squeeze(-1).tolist() == [[False, False, True]] * 4
    assert not batch["next", "truncated"].any()


def test_the_slice_length_follows_the_batch_size():
    buffer = filled(episodes(2, 4), sampler=SliceSampler(num_slices=50), batch_size=100)
    assert set(buffer.sample(200)["x"].tolist()) == {2, 3, 4, 5}
    assert set(buffer.sample()["x"][::2].tolist()) == {0, 2, 3, 4}


def test_a_priority_for_each_slice_goes_to_its_first_step():
    sampler = PrioritizedSliceSampler(alpha=1, eps=0, slice_len=2, output_layout="batch_time")
    buffer = filled(episodes(4), sampler=sampler)
    batch = buffer.sample(100)
    buffer.update_priority(batch, (batch["x"][:, 0] == 1).float())
    assert set(windows(buffer, 2)) == {(1, 2)}


def test_an_epoch_has_each_window_once_or_without_overlap_each_step():
    sampler = SliceSamplerWithoutReplacement(slice_len=3)
    starts = flat(filled(episodes(2, 5, 4), sampler=sampler, batch_size=6))[::3]
    assert sorted(starts) == [2, 3, 4, 7, 8]
    sampler = SliceSamplerWithoutReplacement(slice_len=3, overlap=False, strict_length=False)
    batches = filled(episodes(2, 5, 4), sampler=sampler, batch_size=6)
    assert sorted(flat(batch[batch["collector", "mask"]] for batch in batches)) == list(range(11))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SliceSampler(), "either num_slices or slice_len"),
        (lambda: SliceSampler(num_slices=1, slice_len=1), "either num_slices or slice_len"),
        (lambda: SliceSamplerWithoutReplacement(slice_len=2, overlap=False), "strict_length"),
        (lambda: filled(episodes(9), sampler=SliceSampler(slice_len=3), batch_size=8), "divide"),
        (lambda: filled(episodes(9), sampler=SliceSampler(num_slices=3)).sample(8), "divide"),
        (lambda: ReplayBuffer(storage=ListStorage(3), sampler=SliceSampler(slice_len=1)), "ListS"),
    ],
)
def test_settings_that_make_no_slices_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(("key", "message"), [("id", "traj_key names"), (None, "episodes end")])
def test_rows_that_do_not_show_their_episodes_are_refused(key, message):
    sampler = SliceSampler(slice_len=2, traj_key=key)
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler)
    with pytest.raises(ValueError, match=message):
        buffer.extend(numbered(4))
    buffer.extend(episodes(4).set("id", torch.zeros(4)))
    assert len(buffer) == 4


def test_a_stored_flag_can_be_updated_though_slices_mark_their_ends_in_it():
    buffer = filled(transitions(6, episode=9), sampler=SliceSampler(slice_len=2))
    stored = buffer[torch.tensor([2])].set(("next", "truncated"), torch.tensor([[True]]))
    assert buffer.update_rows(stored, ("next", "truncated")) == 1
    assert list(map(len, buffer.episodes())) == [3, 3]
