"""Sampling a memmap that is not in the page cache, against the disk's rate for the same reads."""

import ctypes
import mmap
import os
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import rbpipe
from benchmarks.measure import medians, seconds
from benchmarks.results import Result, listed
from benchmarks.workloads import BATCH
from rbpipe.internals import store_of

BYTES, BATCHES, PAGE = 2_000_000_000, 8, mmap.PAGESIZE


def run() -> list[Result]:
    return [_measure("rows of 166 bytes", 166), _measure("rows of 7,056 bytes", 7056)]


def _measure(what: str, width: int) -> Result:
    piece = torch.randint(256, (BYTES // 20 // width, width), dtype=torch.uint8)
    # Not the temporary folder, which may be in memory.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as scratch:
        storage = rbpipe.LazyMemmapStorage(20 * len(piece), scratch_dir=scratch)
        with rbpipe.ReplayBuffer(storage=storage, batch_size=BATCH) as buffer:
            for _ in range(20):
                buffer.extend({"x": piece})
            records = store_of(buffer).table.records
            region, descriptor = records.base, records.base.file.fileno()
            os.fsync(descriptor)
            buffer.sample()

            def cold_batches() -> float:
                region.madvise(mmap.MADV_DONTNEED)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
                if _cached_share(records) > 0.01:
                    raise RuntimeError("This file system keeps the rows in memory.")
                return seconds(buffer.sample, BATCHES)

            reads = {n: partial(_direct_reads, descriptor, records.shape, n) for n in (4, 16, 64)}
            times = medians({0: cold_batches, **reads}, rounds=7)
    times = {"rbpipe": times.pop(0), "direct reads": min(times.values())}
    share = times["direct reads"] / times["rbpipe"]
    measured = f"{share:.0%} of its rate ({listed(times)})"
    return f"A batch from a cold memmap, {what}, against the disk", measured, ">= 70%", share >= 0.7


def _cached_share(records: np.ndarray) -> float:
    pages = np.zeros(records.nbytes // PAGE, np.uint8)
    arguments = records.ctypes.data, len(pages) * PAGE, pages.ctypes.data
    ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, arguments))
    return float((pages & 1).mean())


def _direct_reads(descriptor: int, shape: tuple[int, int], threads: int) -> float:
    """The time for a batch's worth of random rows, read past the page cache by so many threads."""
    starts = np.random.default_rng().integers(shape[0] - PAGE, size=BATCHES * BATCH) * shape[1]
    firsts, ends = starts & -PAGE, (starts + shape[1] + PAGE - 1) & -PAGE
    reads = list(zip(firsts.tolist(), (ends - firsts).tolist(), strict=True))
    direct = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
    ready = threading.Barrier(threads + 1)

    def read(own: list[tuple[int, int]]) -> None:
        aligned = memoryview(mmap.mmap(-1, shape[1] + 2 * PAGE))
        ready.wait()
        for offset, size in own:
            os.preadv(direct, [aligned[:size]], offset)

    crew = [threading.Thread(target=read, args=(reads[n::threads],)) for n in range(threads)]
    for thread in crew:
        thread.start()
    while ready.n_waiting < threads:
        time.sleep(0.001)
    start = time.perf_counter()
    ready.wait()
    for thread in crew:
        thread.join()
    elapsed = time.perf_counter() - start
    os.close(direct)
    return elapsed / BATCHES
