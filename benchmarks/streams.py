"""Thousands of streams, as a simulator on a GPU writes them."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

from tensordict import TensorDict

import rbpipe
from benchmarks.measure import Job, in_turns
from benchmarks.results import Result, overhead
from benchmarks.workloads import as_numpy, transitions

STREAMS, STEPS = 4096, 50


def run() -> list[Result]:
    rows = transitions(STREAMS * STEPS).reshape(STREAMS, STEPS)
    rows["next", "observation"] = rows["observation"].roll(-1, dims=1)
    return [_add(rows), _load(rows)]


def _full(rows: TensorDict, **options: bool) -> rbpipe.ReplayBuffer:
    storage = rbpipe.LazyTensorStorage(STREAMS * STEPS, ndim=2, **options)
    buffer = rbpipe.ReplayBuffer(storage=storage)
    buffer.extend(rows)
    return buffer


def _add(rows: TensorDict) -> Result:
    def adding(share_next: bool) -> Job:
        buffer = _full(rows, share_next=share_next)
        steps = itertools.cycle([as_numpy(step.contiguous()) for step in rows.unbind(1)])
        return lambda: buffer.add(next(steps))

    times = in_turns({"share_next": adding(True), "plain rows": adding(False)})
    return overhead("Add to 4,096 streams with share_next", times, "plain rows", 2, "share_next")


def _load(rows: TensorDict) -> Result:
    layouts, jobs = {"4,096 streams": rows, "one stream": rows.reshape(1, -1)}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, laid_out in layouts.items():
            buffer = _full(laid_out)
            buffer.dumps(Path(scratch, name))
            jobs[name] = partial(buffer.loads, Path(scratch, name))
        times = in_turns(jobs, rounds=15)
    return overhead(
        "Loading 204,800 rows in 4,096 streams", times, "one stream", 2, "4,096 streams"
    )
