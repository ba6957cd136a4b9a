"""Saving a buffer of 2 GB, for the first time and after a few new rows."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measure import Job, extra_heap, medians, seconds
from benchmarks.results import Result, duration, overhead
from benchmarks.workloads import full_rbpipe, transitions

SIZE = 12_000_000


def run() -> list[Result]:
    rows = transitions(SIZE // 100)
    buffer, total = full_rbpipe(rows, SIZE), rows.bytes() * 100
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "saved")
        save = partial(buffer.dumps, folder / "buffer")
        same_bytes = np.random.default_rng(0).integers(2**63, size=total // 8)

        def afresh(job: Job) -> float:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            os.sync()
            return seconds(job)

        def plain_write() -> None:
            with open(folder / "plain", "wb") as file:
                file.write(same_bytes.data)
                file.flush()
                os.fsync(file.fileno())

        heap = extra_heap(partial(afresh, save))
        buffer.extend(transitions(len(rows)))
        before = _bytes_written()
        again = seconds(save)
        share = (_bytes_written() - before) / total
        jobs = {"rbpipe": save, "a plain synced write": plain_write}
        times = medians({name: partial(afresh, job) for name, job in jobs.items()}, rounds=3)

    rewritten = f"{share:.1%} of the bytes ({duration(again)})"
    return [
        overhead("First save of 2 GB", times, "a plain synced write", 1.5),
        ("First save of 2 GB, extra memory", f"{heap / 1e6:.0f} MB", "< 256 MB", heap < 256e6),
        ("Saving again after 1% new rows", rewritten, "<= 5%", share <= 0.05),
    ]


def _bytes_written() -> int:
    return psutil.Process().io_counters().write_chars
