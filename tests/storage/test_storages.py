import resource
import signal

import psutil
import pytest
import torch

from rbpipe import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    ReplayBuffer,
    ReplayLoader,
    SamplerWithoutReplacement,
)
from tests.support import filled, numbered


def mapped_from(folder):
    return [m.path for m in psutil.Process().memory_maps() if m.path.startswith(str(folder))]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("end", [lambda holder: holder.clear(), lambda holder: holder[0].close()])
def test_a_scratch_folder_keeps_other_files_and_nothing_of_the_buffers(tmp_path, end, shared):
    (tmp_path / "records").write_text("someone else's")
    for count in (5, 2):
        storage = LazyMemmapStorage(9, scratch_dir=tmp_path, shared=shared)
        holder = [filled(numbered(count), storage=storage, batch_size=1, prefetch=1)]
        holder[0].sample()
        assert holder[0][:]["x"].tolist() == list(range(count))
        assert mapped_from(tmp_path)
        end(holder)
        assert not mapped_from(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("records", "someone else's")
    ]


def test_a_disk_that_refuses_the_blocks_is_an_error_at_the_first_write(tmp_path):
    buffer = ReplayBuffer(storage=LazyMemmapStorage(10**6, scratch_dir=tmp_path))
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match=r"needs 8 MB.*scratch_dir"):
            buffer.add({"x": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert buffer.add({"x": 1}) == 0


class Thing:
    def __init__(self, size):
        self.items = list(range(size))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_list_storage_holds_copies_of_ragged_rows_and_objects(workers):
    rows = [{"x": torch.arange(size), "thing": Thing(size)} for size in range(6)]
    buffer = filled(rows, storage=ListStorage(4), sampler=SamplerWithoutReplacement(), batch_size=3)
    rows[5]["thing"].items.clear()
    buffer[1]["x"].zero_()
    batches = list(ReplayLoader(buffer, num_workers=workers))
    found = {
        int(slot): row for batch in batches for slot, row in zip(batch["index"], batch, strict=True)
    }
    assert [found[slot]["x"].tolist() for slot in range(4)] == [
        list(range(n)) for n in (4, 5, 2, 3)
    ]
    assert all(row["thing"].items == row["x"].tolist() for row in found.values())


def test_a_list_storage_takes_priorities():
    buffer = filled(["a", [1], None], storage=ListStorage(3), sampler=PrioritizedSampler(eps=0))
    buffer.update_priority(buffer[:], [0, 1, 0])
    assert buffer.sample(3) == [[1]] * 3


def test_share_next_takes_a_node():
    def stored(share_next):
        steps = {"arm": torch.arange(700.0).view(7, 100), "hand": torch.arange(7.0)}
        now, then = ({name: own[at : at + 6] for name, own in steps.items()} for at in (0, 1))
        rows = {"observation": now, "next": {"observation": then}}
        return filled(rows, storage=LazyTensorStorage(99, share_next=share_next))

    shared, plain = stored(["observation"]), stored(False)
    assert (shared[:] == plain[:]).all()
    assert shared.stats()["bytes"] < 0.6 * plain.stats()["bytes"]
