"""Thousands of streams, as a simulator on a GPU writes them."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import torch
from tensordict import TensorDict

import rbpipe
from benchmarks.measure import Job, in_turns
from benchmarks.results import Result, overhead
from benchmarks.workloads import as_numpy, transitions

STREAMS, STEPS, LARGE_BATCH = 4096, 50, 32_768


def run() -> list[Result]:
    rows = transitions(STREAMS * STEPS).reshape(STREAMS, STEPS)
    rows["next", "observation"] = rows["observation"].roll(-1, dims=1)
    return [_add(rows), _n_step(rows), _load(rows)]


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


def _n_step(rows: TensorDict) -> Result:
    """The bare gather writes a step and reads what a batch needs, into tensors that exist."""
    storage = rbpipe.LazyTensorStorage(STREAMS * STEPS, ndim=2)
    buffer = rbpipe.ReplayBuffer(storage=storage, views=rbpipe.NStep(3, 0.99))
    buffer.extend(rows)
    steps = itertools.cycle([step.contiguous() for step in rows.unbind(1)])
    rings = dict(rows.transpose(0, 1).reshape(-1).contiguous().items(True, True))
    places = itertools.cycle(range(0, STREAMS * STEPS, STREAMS))
    reads = [(key, 0 if isinstance(key, str) else 2) for key in rings]
    reads += [(("next", "reward"), 0), (("next", "reward"), 1)]
    outputs = [rings[key][:LARGE_BATCH].clone() for key, _ in reads]

    def ours() -> None:
        buffer.add(next(steps))
        buffer.sample(LARGE_BATCH)

    def bare() -> None:
        step, place = next(steps), next(places)
        for key, ring in rings.items():
            ring[place : place + STREAMS] = step[key]
        first = torch.randint(STREAMS * (STEPS - 2), (LARGE_BATCH,))
        index = [first, first + STREAMS, first + 2 * STREAMS]
        for (key, ahead), output in zip(reads, outputs, strict=True):
            torch.index_select(rings[key], 0, index[ahead], out=output)

    times = in_turns({"rbpipe": ours, "a bare gather": bare}, turn=0.05)
    return overhead(
        "Add to 4,096 streams, plus 32,768 rows of NStep(3)", times, "a bare gather", 1.3
    )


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
