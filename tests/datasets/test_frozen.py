import pickle
import resource

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rbpipe import (
    CheckpointError,
    FrameStack,
    LazyTensorStorage,
    NStep,
    ReplayBuffer,
    ReplayLoader,
    SliceSampler,
)
from rbpipe.datasets import frozen
from rbpipe.datasets.frozen import FrozenStorage, FrozenWriter

WIDE = 64  # float32 values: enough for a field to be stored once with its twin


def steps(current, following, done):
    def observations(values):
        values = np.float32(values)[:, None]
        return {"wide": values.repeat(WIDE, 1), "wider": -values.repeat(2 * WIDE, 1), "x": values}

    outcome = {"reward": np.float32(current)[:, None], "terminated": np.array(done)[:, None]}
    return {
        "observation": observations(current),
        "next": {"observation": observations(following), **outcome},
    }


def freeze(folder, *runs, **options):
    folder.mkdir(exist_ok=True)
    with FrozenWriter(folder) as writer:
        for rows, ends_episode in runs:
            writer.append(rows)
            if ends_episode:
                writer.end_episode()
    return ReplayBuffer(storage=FrozenStorage(folder), **options)


step = st.tuples(st.integers(0, 1), st.integers(0, 1), st.booleans())
run = st.tuples(st.lists(step, min_size=1, max_size=9), st.booleans())


@settings(max_examples=40)
@given(runs=st.lists(run, min_size=1, max_size=4), block_bytes=st.sampled_from([1, 2500, 1 << 20]))
def test_frozen_rows_read_like_those_of_a_plain_buffer(tmp_path_factory, runs, block_bytes):
    runs = [(steps(*zip(*rows, strict=True)), ends) for rows, ends in runs]
    views = [NStep(2, 0.5), FrameStack(("observation", "wide"), 2)]
    options = {"views": views, "batch_size": 16, "seed": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frozen, "_BLOCK_BYTES", block_bytes)
        ours = freeze(tmp_path_factory.mktemp("rows"), *runs, **options)
    plain = ReplayBuffer(storage=LazyTensorStorage(len(ours)), **options)
    for rows, ends_episode in runs:
        plain.extend(rows)
        if ends_episode:
            plain.end_episodes()
    assert (ours[:] == plain[:]).all()
    assert list(map(len, ours.episodes())) == list(map(len, plain.episodes()))
    assert (ours.sample() == plain.sample()).all()


def test_wide_next_observations_take_no_room_and_survive_copies(tmp_path):
    rows = steps(range(1000), range(1, 1001), [False] * 1000)
    buffer = freeze(tmp_path / "rows", (rows, True), sampler=SliceSampler(slice_len=2))
    size = sum(file.stat().st_size for file in (tmp_path / "rows").iterdir())
    assert size < 1.1 * 1000 * 3 * WIDE * 4
    assert len(pickle.dumps(buffer)) < size / 10
    buffer.dumps(tmp_path / "saved")
    loaded = ReplayBuffer(storage=LazyTensorStorage(1000))
    loaded.loads(tmp_path / "saved")
    for copy in (pickle.loads(pickle.dumps(buffer)), loaded):
        assert torch.equal(copy[:]["next", "observation", "wide"][:, 0], torch.arange(1.0, 1001))


def test_a_position_does_not_load_into_other_next_observations(tmp_path):
    ours = freeze(tmp_path / "ours", (steps([0, 1], [1, 2], [False, True]), True), batch_size=1)
    theirs = freeze(tmp_path / "theirs", (steps([0, 1], [1, 3], [False, True]), True), batch_size=1)
    with pytest.raises(CheckpointError):
        ReplayLoader(theirs).load_state_dict(ReplayLoader(ours).state_dict())


def test_a_write_that_fails_in_the_background_is_raised(tmp_path):
    rows = steps(range(9000), range(1, 9001), [False] * 9000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    freeze(tmp_path / "with room", (rows, True))
    resource.setrlimit(resource.RLIMIT_FSIZE, (6_000_000, limits[1]))  # as a full disk would
    try:
        with pytest.raises(OSError, match="too large"):
            freeze(tmp_path / "without", (rows, True))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
