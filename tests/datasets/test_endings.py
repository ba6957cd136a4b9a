"""Where the episodes of an hdf5 or npz file end, beyond its plain flags."""

import warnings

import numpy as np
import pytest

from rbpipe import (
    LazyTensorStorage,
    NStep,
    ReplayBuffer,
    SliceSamplerWithoutReplacement,
    load_dataset,
    split_dataset,
)
from rbpipe.datasets.readers import common

pytestmark = pytest.mark.filterwarnings("ignore:.*table")
one_format = pytest.mark.parametrize("make_table", ["npz"], indirect=True)

JUMPING = np.float32([0, 1, 2, 50, 51, 52])


def transitions(observations):
    """Each next observation is one higher, and only the last row has a flag."""
    rows = len(observations)
    return {
        "observations": observations,
        "next_observations": observations + 1,
        "actions": np.zeros(rows),
        "rewards": np.ones(rows),
        "terminals": np.arange(rows) == rows - 1,
        "timeouts": np.zeros(rows, bool),
    }


def load_with_notes(path, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        buffer = load_dataset(path, **options)
    notes = [str(warning.message) for warning in caught if warning.category is UserWarning]
    return buffer, " ".join(notes)


def lengths(buffer):
    return [len(slots) for slots in buffer.episodes()]


def flagged(buffer, flag):
    return buffer[:]["next", flag].all(dim=1).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("run_bytes", [1, 52, 78, 104, 1000])
def test_a_jump_ends_an_episode_with_a_warning_and_no_flag(make_table, monkeypatch, run_bytes):
    monkeypatch.setattr(common, "RUN_BYTES", run_bytes)
    slices = SliceSamplerWithoutReplacement(slice_len=3, shuffle=False)
    path = make_table(**transitions(JUMPING))
    buffer, notes = load_with_notes(path, sampler=slices, batch_size=3)
    assert [batch["observation"].tolist() for batch in buffer] == [[0, 1, 2], [50, 51, 52]]
    assert buffer[:]["next", "observation"].tolist() == [1, 2, 3, 51, 52, 53]
    assert flagged(buffer, "done") == flagged(buffer, "terminated") == [5]
    assert flagged(buffer, "truncated") == []
    assert "At 1 of the rows with no end flag" in notes and "ignore_jumps=True" in notes


@one_format
def test_views_and_splits_stop_at_a_jump(make_table):
    path = make_table(**transitions(JUMPING))
    (batch,) = load_dataset(path, views=[NStep(9, 1.0)], batch_size=6)
    in_order = batch[batch["index"].argsort()]
    assert in_order["next", "reward"].flatten().tolist() == [3, 2, 1, 3, 2, 1]
    assert [lengths(part) for part in split_dataset(path, 0.5)] == [[3], [3]]


@one_format
def test_jumps_can_be_ignored(make_table):
    path = make_table(**transitions(JUMPING))
    assert lengths(load_dataset(path)) == [3, 3]
    buffer, notes = load_with_notes(path, ignore_jumps=True)
    assert (lengths(buffer), notes) == ([6], "")


@one_format
def test_a_file_in_which_most_rows_jump_is_not_cut(make_table):
    buffer, notes = load_with_notes(make_table(**transitions(JUMPING[[4, 0, 1, 3, 2, 5]])))
    assert lengths(buffer) == [6]
    assert "At 4 of the 5 rows" in notes and "shuffled or noisy" in notes


@one_format
@pytest.mark.parametrize(
    "rounded",
    [
        lambda values: values.astype(np.float32),
        lambda values: np.where(values == 5.1, np.nextafter(5.1, 0), values),
    ],
)
def test_rounding_and_nan_are_no_jumps(make_table, rounded):
    states = np.array([0.5, 1, np.nan, 2, np.inf, 3, 4, 5.1, 6])
    arrays = transitions(states[:-1]) | {"next_observations": rounded(states[1:])}
    buffer, notes = load_with_notes(make_table(**arrays))
    assert (lengths(buffer), notes) == ([8], "")


@one_format
def test_a_jump_in_any_member_of_an_observation_counts(make_table):
    rooms = np.array(list("aaaabb"))
    members = {"obs/x": JUMPING, "next_obs/x": JUMPING + 1, "obs/room": rooms}
    path = make_table(**members, **{"next_obs/room": rooms}, actions=np.zeros(6))
    assert lengths(load_dataset(path)) == [3, 1, 2]


@one_format
def test_a_time_limit_counts_from_the_last_jump(make_table):
    path = make_table(**transitions(np.float32([0, 1, 50, 51, 52, 90, 91])))
    buffer, notes = load_with_notes(path, max_episode_steps=3)
    assert lengths(buffer) == [2, 3, 2]
    assert flagged(buffer, "truncated") == [4] and flagged(buffer, "done") == [4, 6]
    assert "At 1 of the rows with no end flag" in notes


@pytest.mark.parametrize("with_dones", [False, True])
def test_episodes_can_end_at_time_outs_only(make_table, with_dones):
    step = np.arange(12)
    at_goal, timeouts = np.isin(step, [2, 3, 4, 5, 9, 10]), step % 6 == 5
    dones = {"dones": at_goal | timeouts} if with_dones else {}
    path = make_table(obs=step, actions=step, terminals=at_goal, timeouts=timeouts, **dones)
    buffer, notes = load_with_notes(path)
    assert lengths(buffer) == [3, 1, 1, 1, 4, 1, 1]
    assert "4 terminated rows follow another" in notes and "ignore_terminals=True" in notes

    buffer = load_dataset(path, ignore_terminals=True)
    assert lengths(buffer) == [6, 6]
    assert flagged(buffer, "done") == flagged(buffer, "truncated") == [5, 11]
    assert flagged(buffer, "terminated") == []
    assert buffer[:]["info", "terminals"].tolist() == at_goal.tolist()
    assert buffer[:]["next", "observation"].tolist() == [1, 2, 3, 4, 5, 5, 7, 8, 9, 10, 11, 11]


@one_format
def test_a_team_is_done_once_every_agent_has_terminated_or_timed_out(make_table):
    step = np.arange(8)
    terminals = np.stack([step % 4 >= 1, step == 3], axis=1)
    timeouts = np.stack([np.zeros(8, bool), step == 7], axis=1)
    path = make_table(obs=step, actions=step, terminals=terminals, timeouts=timeouts)
    rows = load_dataset(path)[:]
    assert rows["next", "terminated"].tolist() == terminals.tolist()
    assert rows["next", "truncated"].tolist() == timeouts.tolist()
    assert rows["next", "done"].tolist() == (step % 4 == 3)[:, None].tolist()
    assert rows["next", "observation"].tolist() == [1, 2, 3, 3, 5, 6, 7, 7]

    rows = load_dataset(path, drop_unobserved=True)[:]
    assert rows["observation"].tolist() == [0, 1, 2, 3, 4, 5, 6]
    assert rows["next", "truncated"][-1].tolist() == [False, True]


@one_format
@pytest.mark.parametrize("flag", ["done", "terminated", "truncated"])
@pytest.mark.parametrize("separator", "./")
def test_a_flag_named_with_next_ends_episodes_before_one_at_the_top(make_table, flag, separator):
    step = np.arange(6)
    flags = {f"next{separator}{flag}": step == 1, flag: step == 2}
    buffer = load_dataset(make_table(obs=step, actions=step, **flags))
    assert lengths(buffer) == [2, 4] and flagged(buffer, flag) == [1]


def sliced():
    slices = SliceSamplerWithoutReplacement(slice_len=2)
    return ReplayBuffer(storage=LazyTensorStorage(20), sampler=slices)


@one_format
@pytest.mark.parametrize("flags", [{}, {"terminals": [0, 0, 0]}])
def test_files_of_one_unflagged_episode_stay_apart_when_joined(make_table, flags):
    joined = sliced()
    for first in (0, 10, 20):
        path = make_table(obs=first + np.arange(3), actions=np.zeros(3), **flags)
        joined.extend(load_dataset(path)[:])
    assert lengths(joined) == [3, 3, 3]


@one_format
def test_a_copy_of_a_dataset_has_its_unflagged_ends_even_in_pieces(make_table):
    observations = np.array([0, 1, 2, 50, 51, 52])
    path = make_table(obs=observations, next_obs=observations + 1, actions=np.zeros(6))
    dataset, copy = load_dataset(path), sliced()
    copy.extend(dataset[:2])
    copy.extend(dataset[2:])
    assert lengths(copy) == [3, 3]


def test_a_checkpoint_as_a_dataset_has_the_episodes_of_its_samplers_keys(tmp_path):
    slices = SliceSamplerWithoutReplacement(slice_len=2, end_key="game_over")
    saver = ReplayBuffer(storage=LazyTensorStorage(9), sampler=slices)
    saver.extend({"game_over": np.arange(9) == 3})
    saver.dumps(tmp_path / "saved")
    assert lengths(load_dataset(tmp_path / "saved")) == [4, 5]
