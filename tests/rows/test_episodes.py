"""One rule says where episodes end, however the rows arrive."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbpipe import (
    LazyTensorStorage,
    ReplayBuffer,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    load_dataset,
)
from tests.support import TorchStorage, filled, transitions, values

STEPS = torch.arange(20)


def lengths(buffer):
    return [len(slots) for slots in buffer.episodes()]


def sliced(storage=LazyTensorStorage, **keys):
    sampler = SliceSamplerWithoutReplacement(slice_len=3, shuffle=False, truncated_key=None, **keys)
    return ReplayBuffer(storage=storage(40), sampler=sampler, batch_size=3)


def by_extend(rows, tmp_path, storage=LazyTensorStorage):
    buffer = sliced(storage)
    buffer.extend(rows)
    return buffer


def by_add(rows, tmp_path):
    buffer = sliced()
    for row in rows:
        buffer.add(row)
    return buffer


def by_update(rows, tmp_path):
    buffer = by_extend(rows.apply(torch.zeros_like), tmp_path)
    batch = buffer[:].update(rows)
    buffer.update_rows(batch, list(rows.keys()))
    return buffer


def by_load(rows, tmp_path):
    buffer = sliced()
    buffer.load_state_dict(filled(rows, 40).state_dict())
    return buffer


def by_import(rows, tmp_path):
    filled(rows).dumps(tmp_path)
    return load_dataset(tmp_path)


def on_a_device(rows, tmp_path):
    return by_extend(rows, tmp_path, TorchStorage)


def agents(first, second):
    """A flag that each of two agents has from its own step on, in episodes of 10."""
    return torch.stack([first <= STEPS % 10, second <= STEPS % 10], dim=1)


FLAGS = {
    "one agent dies early": {"next": {"terminated": agents(4, 99), "done": STEPS % 10 == 9}},
    "both die": {"next": {"done": agents(4, 9)}},
    "wide elements": {"next": {"done": agents(4, 9).float()[..., None]}},
    "each for its own reason": {"terminated": agents(4, 99), "truncated": agents(99, 9)},
    "a dotted name": {"next.done": STEPS % 10 == 9},
    "a dotted name before one at the top": {"next.done": STEPS % 10 == 9, "done": STEPS == 2},
}


@pytest.mark.parametrize("arrive", [by_extend, by_add, by_update, by_load, by_import, on_a_device])
@pytest.mark.parametrize("flags", FLAGS)
def test_an_episode_ends_when_it_has_for_every_agent(flags, arrive, tmp_path):
    assert lengths(arrive(TensorDict({"x": STEPS, **FLAGS[flags]}, [20]), tmp_path)) == [10, 10]


def test_a_load_ends_episodes_by_its_own_key_and_keeps_only_the_cuts():
    rows = {"x": torch.arange(40), "done": torch.arange(40) % 10 == 9}
    rows = TensorDict({**rows, "game_over": torch.arange(40) % 20 == 19}, [40])
    plain, written = ReplayBuffer(storage=LazyTensorStorage(40)), sliced(end_key="game_over")
    for buffer in (plain, written):
        buffer.extend(rows[:25])
        buffer.end_episodes()
        buffer.extend(rows[25:])
    loaded = sliced(end_key="game_over")
    loaded.load_state_dict(plain.state_dict())
    assert lengths(loaded) == [20, 5, 15]
    assert values(loaded) == values(written)


def test_a_whole_episode_given_to_add_is_refused_and_pointed_to_extend():
    buffer = sliced()
    with pytest.raises(ValueError, match=r"whole episode of 5 steps.*extend\(\)"):
        buffer.add(transitions(5))
    buffer.extend(transitions(5))
    with pytest.raises(ValueError, match=r"extend\(\)"):
        buffer.add(transitions(5))
    assert lengths(buffer) == [5]


def test_a_draw_of_one_step_episodes_reads_a_bounded_number_of_rows(monkeypatch):
    rows = {"episode": np.arange(100_000), "done": np.ones(100_000, bool)}
    sampler = SliceSampler(slice_len=4, strict_length=False)
    buffer = filled(rows, 100_000, sampler=sampler, batch_size=16)
    timeline, read = buffer._store.table.timeline, []
    cells_of = timeline.cells_of
    monkeypatch.setattr(buffer._store.table.episodes, "runs", None)
    monkeypatch.setattr(timeline, "cells_of", lambda ids: read.append(len(ids)) or cells_of(ids))
    for step in range(50):
        buffer.add({"episode": -step, "done": True})
        assert buffer.sample()["collector", "mask"].sum() == 4
    assert 0 < sum(read) < 50_000


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("at_once", [1, 6])
def test_a_flag_of_negative_zero_ends_no_episode(dtype, at_once):
    buffer = ReplayBuffer(storage=LazyTensorStorage(9))
    for flags in torch.tensor([-0.0, 0.0, 1.0, -0.0, -0.0, -2.0], dtype=dtype).split(at_once):
        buffer.extend({"next": {"terminated": flags}})
    assert [len(episode) for episode in buffer.episodes()] == [3, 3]


@pytest.mark.parametrize(
    ("ends", "added"),
    [
        ({"done": [False, True, False, True]}, {"next": {"truncated": False}}),
        ({"episode": [0, 0, 1, 1]}, {"collector": {"traj_ids": 0}}),
    ],
)
def test_a_new_field_that_ends_episodes_joins_none_that_are_held(ends, added):
    buffer, restored = (ReplayBuffer(storage=LazyTensorStorage(9)) for _ in range(2))
    buffer.extend(ends)
    buffer.add_fields(added)
    buffer.add({name: values[0] for name, values in ends.items()} | added)
    restored.load_state_dict(buffer.state_dict())
    for each in (buffer, restored):
        assert [len(episode) for episode in each.episodes()] == [2, 2, 1]
