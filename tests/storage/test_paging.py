import ctypes
import mmap

import numpy as np
import pytest
import torch

import rbpipe
from rbpipe.kernels.paging import _BATCHES_AFTER_A_MISS
from rbpipe.storage import gather
from rbpipe.storage.gather import Pager
from tests.support import filled, plain

PAGE, CALL = mmap.PAGESIZE, ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


class Disk:
    """Stands where the system's two calls do, and notes the pages that it is asked for."""

    def __init__(self):
        self.is_cached, self.pages = False, set()
        self._calls = CALL(self._mincore), CALL(self._madvise)

    def _mincore(self, page, size, answer):
        ctypes.memset(answer, self.is_cached, 1)
        return 0

    def _madvise(self, start, size, advice):
        self.pages.update(range(start, start + size, PAGE))
        return 0

    def pager(self, records, streams):
        self.base, pager = records.ctypes.data, Pager(records, streams)
        pager._calls = *(ctypes.cast(call, ctypes.c_void_p).value for call in self._calls), 0
        return pager


@pytest.fixture
def disk(monkeypatch):
    disk = Disk()
    monkeypatch.setattr(gather, "Pager", disk.pager)
    return disk


def paged(count):
    """Each field fills whole pages."""
    pages = {"state": 1, "image": 3, "action": 1}
    return {key: torch.randint(256, (count, n * PAGE)).byte() for key, n in pages.items()}


def test_just_the_pages_that_a_batch_reads_are_asked_for(disk):
    views = [rbpipe.Select(["state", "action"]), rbpipe.Window({"action": [0, 1]})]
    one_episode = {"episode": torch.zeros(50, PAGE // 8, dtype=torch.int64)}
    buffer = filled(paged(50) | one_episode, storage=rbpipe.LazyMemmapStorage(50), views=views)
    rows = buffer.sample(4)["row_id"].numpy()
    offsets = buffer._store.table.offsets
    state, action = (disk.base + offsets[(key,)] for key in ("state", "action"))
    both = np.append(rows, np.minimum(rows + 1, 49))
    assert disk.pages == {*(state + 6 * PAGE * rows), *(action + 6 * PAGE * both)}


def test_asking_begins_at_a_miss_and_ends_once_rows_are_found_in_memory(disk):
    buffer = filled(paged(50), storage=rbpipe.LazyMemmapStorage(50), batch_size=4)

    def asks(is_cached):
        disk.is_cached, disk.pages = is_cached, set()
        buffer.sample()
        return bool(disk.pages)

    assert [asks(True), asks(False)] == [False, True]
    assert sum(asks(True) for _ in range(200)) == _BATCHES_AFTER_A_MISS - 1


def test_a_memmap_that_is_read_ahead_gives_the_batches_of_one_in_memory():
    rows = paged(50)
    on_disk = filled(rows, storage=rbpipe.LazyMemmapStorage(50))
    on_disk._store.table._pager._batches_left[0] = 9
    assert plain(on_disk.sample(8)) == plain(filled(rows, 50).sample(8))
