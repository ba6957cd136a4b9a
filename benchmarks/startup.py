"""What a new process pays to compile rbpipe's kernels, or to load them from their cache."""

import importlib
import os
import statistics
import tempfile
from functools import partial

import torch

from benchmarks.measure import in_new_process, seconds
from benchmarks.results import Result, duration, figure


def run() -> list[Result]:
    compiling = []
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(3):
            os.environ["NUMBA_CACHE_DIR"] = f"{scratch}/{number}"
            compiling.append(in_new_process(_start)[1])
        starts = [in_new_process(_start) for _ in range(3)]
    first = statistics.median(compiling)
    importing, loading = map(statistics.median, zip(*starts, strict=True))
    return [
        ("First use with an empty kernel cache", duration(first), "<= 3 s", first <= 3),
        ("Cached kernels in a warm start", duration(loading), "< 500 ms", loading < 0.5),
        figure("Importing rbpipe and numba, after torch and tensordict", duration(importing)),
    ]


def _start() -> tuple[float, float]:
    importlib.import_module("tensordict")
    importing = seconds(partial(importlib.import_module, "rbpipe"))
    first, second = seconds(_use), seconds(_use)
    return importing, first - second


def _use() -> None:
    import rbpipe  # not at the top, since `_start` times the import

    sampler = rbpipe.PrioritizedSampler()
    buffer = rbpipe.ReplayBuffer(storage=rbpipe.LazyTensorStorage(100), sampler=sampler)
    buffer.extend({"observation": torch.zeros(10, 3)})
    buffer.add({"observation": torch.zeros(3)})
    buffer.update_priority(buffer.sample(4), torch.ones(4))
