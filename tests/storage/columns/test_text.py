import contextlib
import copy
import pickle
import shutil

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack
from torch.utils.data import DataLoader

from rbpipe import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer, ReplayLoader, SliceSampler
from tests.support import filled, plain, transitions

WORDS = ["", "go left", "向左走", "ﻳﺴﺎﺭ", "🙂", "nul\0", "\ud800", "line\nbreak", "x" * 5000]


def worded(start=0):
    return transitions(len(WORDS), start).set("word", WORDS)


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_strings_stay_with_their_rows_through_wrapping_slices_workers_and_checkpoints(
    storage, tmp_path
):
    def make():
        sampler = SliceSampler(slice_len=2, output_layout="batch_time")
        return ReplayBuffer(storage=storage(12), sampler=sampler, batch_size=40)

    first, buffer = make(), make()
    first.extend(worded())
    first.extend(worded(len(WORDS)))
    first.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert type(buffer[1]["word"]) is str
    loaders = buffer, ReplayLoader(buffer, num_workers=1), DataLoader(buffer, None, num_workers=1)
    for batch in (next(iter(loader)) for loader in loaders):
        expected = [[WORDS[x % len(WORDS)] for x in part] for part in batch["x"].tolist()]
        assert batch["word"] == expected
        assert batch[3, 1]["word"] == expected[3][1]


@pytest.mark.parametrize(
    "given", [["a", "bc"], ("a", "bc"), np.array(["a", "bc"]), np.array(["a", "bc"], object)]
)
def test_strings_come_in_lists_tuples_and_arrays(given):
    buffer = filled({"word": given}, capacity=9)
    buffer.add({"word": np.str_("d")})
    buffer.extend(buffer[:2])
    assert buffer[:]["word"] == ["a", "bc", "d", "a", "bc"]


def set_through_the_list(batch):
    batch["word"][1] = "changed"
    return batch


def set_a_row(batch):
    batch[0] = batch[2]
    return batch


@pytest.mark.parametrize(
    "use",
    [
        set_through_the_list,
        set_a_row,
        copy.deepcopy,
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: batch.clone(),
        lambda batch: batch.to("cpu"),
        lambda batch: batch[torch.tensor([2, 0])],
        lambda batch: batch[batch["x"] > 3],
        lambda batch: batch.reshape(3, 3),
        lambda batch: batch.unsqueeze(0),
        lambda batch: batch.lock_().split(4)[1],
        lambda batch: torch.cat([batch, batch]),
        lambda batch: torch.stack([batch, batch]),
        lambda batch: batch.set("word", torch.cat([batch.get("word")] * 2)[::2]),
        lambda batch: batch.set("word", type(batch.get("word"))(*"abcdefghi")),
    ],
)
def test_a_batchs_strings_behave_as_those_of_any_tensordict(use):
    ours, theirs = filled(worded())[:], filled(worded())[:].set("word", NonTensorStack(*WORDS))
    assert ours["word"] == WORDS
    assert plain(use(ours)) == plain(use(theirs))
    assert plain(ours) == plain(theirs)


def test_a_mix_of_strings_and_numbers_is_refused():
    with pytest.raises(TypeError, match="'word'"):
        filled({"word": ["a", 1]}, capacity=2)


def test_the_table_follows_the_rows_held():
    buffer, sizes = ReplayBuffer(storage=LazyTensorStorage(10)), []
    for number in range(2000):
        buffer.add({"word": f"{number:01000}"})
        sizes.append(buffer.stats()["bytes"])
    assert max(sizes) < 10 * 10 * 1000
    assert sorted(map(int, buffer[:]["word"])) == list(range(1990, 2000))


def test_ids_decode_and_one_that_is_gone_is_an_error():
    buffer = filled(worded(), text="ids")
    ids = buffer[:]["word"]
    assert ids.dtype == torch.int64
    assert buffer.decode(ids) == WORDS
    assert buffer.decode(ids[1]) == "go left"
    for number in range(200):
        buffer.extend(transitions(1).set("word", [str(number)]))
    with pytest.raises(ValueError, match="not the id of a string"):
        buffer.decode(ids)


def test_on_a_full_disk_a_write_is_stored_or_raises_and_never_both(tmp_path, monkeypatch):
    buffer = ReplayBuffer(storage=LazyMemmapStorage(4, scratch_dir=tmp_path, shared=True))
    buffer.extend({"text": ["a", "b", "c", "d"]})
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    outcomes = set()
    for step in range(100):
        raised = True
        with contextlib.suppress(OSError):
            buffer.add({"text": f"row {step}"})
            raised = False
        outcomes.add((raised, f"row {step}" in buffer[:]["text"]))
    assert outcomes == {(False, True), (True, False)}
