"""The common calls stay within the few files that the architecture page leads a reader through."""

import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import rbpipe
from rbpipe import LazyTensorStorage, ReplayBuffer
from tests.support import eventually

PACKAGE = Path(rbpipe.__file__).parent


def files_visited(call):
    visited, tracer = set(), sys.gettrace()
    sys.settrace(lambda frame, *_: visited.add(Path(frame.f_code.co_filename)))
    try:
        call()
    finally:
        sys.settrace(tracer)
    return {str(path.relative_to(PACKAGE)) for path in visited if PACKAGE in path.parents}


def rows(*lead):
    observation = np.zeros((*lead, 17), np.float32)
    return {"observation": observation, "next": {"done": np.zeros(lead, bool)}}


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda buffer: buffer.add(rows()), id="add"),
        pytest.param(lambda buffer: buffer.extend(rows(64)), id="small extend"),
        pytest.param(lambda buffer: buffer.extend(rows(4096)), id="large extend"),
        pytest.param(lambda buffer: buffer.sample(), id="sample"),
    ],
)
def test_a_common_call_runs_through_at_most_seven_files(call):
    buffer = ReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=4)
    for _ in range(2):
        buffer.add(rows())
        call(buffer)
    assert 0 < len(files_visited(lambda: call(buffer))) <= 7


def test_a_prefetched_batch_with_a_write_before_it_runs_through_at_most_fourteen_files():
    buffer = ReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=4, prefetch=2)
    elsewhere, tracer = [], threading.gettrace()

    def step():
        buffer.add(rows())
        next(batches)
        eventually(lambda: all(each.promise.outcomes for each in buffer.internals.latest.pending))

    threading.settrace(lambda frame, *_: elsewhere.append(Path(frame.f_code.co_filename)))
    try:
        with buffer:
            batches = iter(buffer)
            for _ in range(3):
                step()
            elsewhere.clear()
            visited = files_visited(step)
            visited |= {str(p.relative_to(PACKAGE)) for p in elsewhere if PACKAGE in p.parents}
    finally:
        threading.settrace(tracer)
    assert "views/reader.py" in visited
    assert len(visited) <= 14, visited
