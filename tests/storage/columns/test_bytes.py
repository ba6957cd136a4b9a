import os

import numpy as np
import pytest

import rbpipe
from rbpipe import LazyMemmapStorage, LazyTensorStorage, ListStorage, ReplayBuffer
from tests.support import filled, transitions

BLOBS = [b"", b"\0", b"ends in zeros\0\0", b"\xff" * 100_000]


@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("shared", [False, True])
def test_bytes_come_back_as_they_were_written(kind, shared):
    buffer = filled({"blob": BLOBS}, storage=kind(5, shared=shared), text="ids")
    buffer.add({"blob": b"one"})
    assert buffer[:]["blob"] == [*BLOBS, b"one"]
    assert buffer[2]["blob"] == BLOBS[2]


def test_a_row_may_have_several_and_a_window_reads_them():
    rows = transitions(4).to_dict() | {"blob": BLOBS, "pair": [[blob, b"b"] for blob in BLOBS]}
    batch = filled(rows, 4, views=rbpipe.Window({"blob": [0, 1]})).read([1, 3])
    assert batch.get("blob").tolist() == [BLOBS[1:3], BLOBS[3:] * 2]
    assert batch.get("pair").tolist() == [[BLOBS[1], b"b"], [BLOBS[3], b"b"]]


def test_their_memory_follows_the_rows_held():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    for _ in range(2000):
        buffer.add({"blob": os.urandom(10_000)})
    assert 1_000_000 < buffer.stats()["bytes"] < 1_200_000


def test_they_are_updated_saved_and_opened_as_a_dataset(tmp_path):
    buffer = filled({"blob": BLOBS}, capacity=4)
    buffer.update_rows({"row_id": [1], "blob": [b"new"]}, "blob")
    expected = [BLOBS[0], b"new", *BLOBS[2:]]
    buffer.dumps(tmp_path / "saved")
    loaded, listed = (ReplayBuffer(storage=kind(4)) for kind in (LazyMemmapStorage, ListStorage))
    loaded.loads(tmp_path / "saved")
    listed.loads(tmp_path / "saved")
    assert loaded[:]["blob"] == [row["blob"] for row in listed[:]] == expected
    assert rbpipe.load_dataset(tmp_path / "saved")[:]["blob"] == expected


@pytest.mark.parametrize(("first", "then"), [(b"a", "a"), ("a", b"a"), (b"a", np.int64(1))])
def test_bytes_do_not_mix_with_other_values(first, then):
    buffer = filled({"value": [first]}, capacity=2)
    with pytest.raises(TypeError, match="same kind of value"):
        buffer.add({"value": then})
