import gc
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbpipe import (
    CheckpointError,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SliceSampler,
)
from tests.support import filled, numbered, plain, transitions


def test_a_memmap_saved_twice_loads_into_a_new_buffer(tmp_path):
    def make():
        return ReplayBuffer(
            storage=LazyMemmapStorage(10000), prefetch=None, batch_size=40, pin_memory=True
        )

    rows = torch.arange(1000, dtype=torch.int32).view(10, 10, 10)
    gc.collect()  # or earlier garbage could add a ResourceWarning
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        buffer = make()
        buffer.extend(rows)
        assert buffer.sample().shape == buffer.sample().shape == (40, 10, 10)
    assert len(caught) == (0 if torch.cuda.is_available() else 1)
    buffer.dumps(tmp_path)
    buffer.dumps(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        loaded = make()
    loaded.loads(tmp_path)
    assert loaded[:].dtype == torch.int32
    assert loaded[:].equal(rows)


def test_a_checkpoint_and_its_buffer_are_independent(tmp_path):
    buffer = filled(numbered(4), storage=LazyMemmapStorage(4))
    buffer.dumps(tmp_path / "saved")
    state = buffer.state_dict()
    for load, saved in ((buffer.load_state_dict, state), (buffer.loads, tmp_path / "saved")):
        buffer.extend(numbered(3, start=50))
        load(saved)
        assert buffer[:]["x"].tolist() == [0, 1, 2, 3]
    shutil.rmtree(tmp_path / "saved")
    assert buffer[:]["x"].tolist() == [0, 1, 2, 3]


def test_a_state_dict_passes_through_a_weights_only_load(tmp_path):
    buffer = filled(numbered(50_000), batch_size=3, prefetch=2)
    buffer.sample()
    torch.save(buffer.state_dict(), tmp_path / "state")
    loaded = ReplayBuffer(storage=LazyTensorStorage(50_000), batch_size=3)
    loaded.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    assert plain(loaded.sample()) == plain(buffer.sample())


def test_loading_an_empty_buffers_state_empties_this_one():
    buffer = filled(numbered(4))
    buffer.load_state_dict(ReplayBuffer(storage=LazyTensorStorage(4)).state_dict())
    assert len(buffer) == 0


def test_rows_move_between_columns_and_a_list():
    first = filled(transitions(7).set("word", list("abcdefg")), capacity=5)
    as_list, again = (
        ReplayBuffer(storage=ListStorage(5)),
        ReplayBuffer(storage=LazyMemmapStorage(5)),
    )
    as_list.load_state_dict(first.state_dict())
    again.load_state_dict(as_list.state_dict())
    assert (as_list[2]["word"], as_list[2]["next", "reward"]) == ("c", 3)
    assert plain(again[:]) == plain(first[:])


def test_plain_objects_are_saved_as_they_are_and_others_are_refused_by_name(tmp_path):
    plain_rows = [None, (1, [2.5, "é"]), {3: b"\0", "s": {4}}, 2**80, float("inf"), np.float16(1)]
    arrays = [np.eye(2, dtype=">i2"), torch.ones(2, dtype=torch.bfloat16), TensorDict(a=[1], s="t")]
    buffer, loaded = (
        filled(plain_rows + arrays, storage=ListStorage(20)),
        ReplayBuffer(storage=ListStorage(20)),
    )
    buffer.dumps(tmp_path)
    buffer.add({"where": Path("x")})
    with pytest.raises(TypeError, match=r"\['where'\] is a pathlib.*PosixPath.*pickle"):
        buffer.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert list(map(repr, loaded[:])) == list(map(repr, plain_rows + arrays))


def test_rows_and_priorities_load_into_a_larger_buffer_with_another_sampler():
    saved = filled(transitions(6), capacity=4, sampler=PrioritizedSampler(), batch_size=2)
    saved.extend(transitions(1, start=6))
    saved.update_priority(saved[:], (saved[:]["x"] != 3).float())
    saved.sample()
    sampler = PrioritizedSliceSampler(slice_len=2, eps=0)
    larger = ReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler)
    with pytest.warns(UserWarning, match="begins afresh"):
        larger.load_state_dict(saved.state_dict())
    assert larger[:4]["x"].tolist() == [3, 4, 5, 6]
    assert larger.sample(20)["x"].tolist() == [5, 6] * 10


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: filled(numbered(2), capacity=3), "max_size=5"),
        (lambda: filled({"x": [0.5]}, capacity=9), r"'x' is float32\[\] here and int64\[\] there"),
        (lambda: filled({"x": [[1]]}, storage=LazyTensorStorage(9, ndim=2)), "ndim=1"),
        (
            lambda: filled({"x": [1], "episode": [1]}, 9, sampler=SliceSampler(slice_len=1)),
            "absent",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(make, message):
    buffer = make()
    before = plain(buffer[:])
    with pytest.raises(CheckpointError, match=message):
        buffer.load_state_dict(filled(numbered(5)).state_dict())
    assert plain(buffer[:]) == before
