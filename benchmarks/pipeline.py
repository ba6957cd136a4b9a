"""What prefetch, async stages and loader workers cost and save."""

import asyncio
import statistics
import time
from collections import deque
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, IterableDataset

import rbpipe
from benchmarks.measure import in_turns, medians
from benchmarks.results import Result, figure, listed, overhead, speedups
from benchmarks.workloads import BATCH, PIXEL_ROWS, ROWS, as_numpy, full_rbpipe, transitions

PREFETCH, STEP = 16, 0.005


def run() -> list[Result]:
    rows = transitions()
    return [
        _flat_out("Flat out with no stage", rows, None),
        _flat_out("Flat out with a trivial stage", rows, _unchanged),
        *_async_stage(),
        *_waiting("small rows", rows, ROWS),
        *_waiting("pixels", transitions(1000, pixels=True), PIXEL_ROWS),
        *_worker(rows),
    ]


def _unchanged(batch: Any) -> Any:
    return batch


def _with_and_without_prefetch(rows: TensorDict, size: int, **options: Any) -> dict[str, Any]:
    return {
        name: iter(full_rbpipe(rows, size, prefetch=depth, **options))
        for name, depth in (("prefetch", PREFETCH), ("no prefetch", 0))
    }


def _flat_out(what: str, rows: TensorDict, stage: Any) -> Result:
    passes = _with_and_without_prefetch(rows, ROWS, transform=stage)
    contenders = {name: batches.__next__ for name, batches in passes.items()}
    times = in_turns(contenders, turn=0.05, lead_in=2 * PREFETCH)
    return overhead(f"{what}: prefetch", times, "no prefetch", 1.5, ours="prefetch")


def _async_stage() -> list[Result]:
    async def wait(batch: Any) -> Any:
        await asyncio.sleep(0.02)
        return batch

    def epoch(concurrency: int) -> Any:
        rows, sampler = transitions(48 * BATCH), rbpipe.SamplerWithoutReplacement()
        stage = rbpipe.Stage(wait, concurrency)
        buffer = full_rbpipe(rows, len(rows), sampler=sampler, transform=stage)
        return partial(deque, buffer, maxlen=0)

    times = in_turns({f"concurrency {width}": epoch(width) for width in (8, 1)}, rounds=3)
    what = "48 batches through a 20 ms async stage at concurrency 8"
    return speedups(what, times, {"concurrency 1": 6}, ours="concurrency 8")


class _Learner:
    """Takes a batch, steps and, if it writes, sets priorities and adds a row."""

    def __init__(self, rows: TensorDict, size: int, prefetch: int, writes: bool) -> None:
        sampler = rbpipe.PrioritizedSampler() if writes else None
        self.buffer = full_rbpipe(rows, size, prefetch=prefetch, sampler=sampler)
        self.batches, self.writes = iter(self.buffer), writes
        self.row, self.priorities = as_numpy(rows[:1].clone()[0]), torch.rand(BATCH) + 0.01
        self.batch = next(self.batches)
        self.writing: list[float] = []

    def mean_wait(self, steps: int = 2 * PREFETCH) -> float:
        waited = written = 0.0
        for _ in range(steps):
            time.sleep(STEP)  # releases the GIL, as a step on a GPU does
            start = time.perf_counter()
            if self.writes:
                self.buffer.update_priority(self.batch, self.priorities)
                self.buffer.add(self.row)
            middle = time.perf_counter()
            self.batch = next(self.batches)
            waited, written = waited + time.perf_counter() - middle, written + middle - start
        self.writing.append(written / steps)
        return waited / steps


def _waiting(what: str, rows: TensorDict, size: int) -> list[Result]:
    results = []
    for writes, most in ((False, 0.02), (True, 0.05)):
        depths = {"prefetch": PREFETCH, "no prefetch": 0}
        learners = {name: _Learner(rows, size, depth, writes) for name, depth in depths.items()}
        waits = medians({name: learner.mean_wait for name, learner in learners.items()}, 9)
        share = waits["prefetch"] / STEP
        label = f"Waiting beside a 5 ms step, {what}" + ", with a write and an update" * writes
        measured = f"{share:.1%} of the step ({listed(waits)})"
        results.append((label, measured, f"< {most:.0%}", share < most))
    spent = {name: statistics.median(learner.writing) for name, learner in learners.items()}
    return [*results, figure(f"That write and update themselves, {what}", listed(spent))]


class _Copies(IterableDataset):
    """Fresh copies of one batch: the cost of sending it, with none of sampling."""

    def __init__(self, batch: TensorDict) -> None:
        self.batch = batch

    def __iter__(self) -> Any:
        while True:
            yield self.batch.clone()


def _worker(rows: TensorDict) -> list[Result]:
    one_worker = {"num_workers": 1, "multiprocessing_context": "fork"}
    with full_rbpipe(rows) as buffer:
        copies = _Copies(TensorDict(buffer.sample().to_dict(), [BATCH]))
        stock = DataLoader(copies, batch_size=None, collate_fn=_unchanged, **one_worker)
        contenders = {
            "a stock DataLoader": iter(stock).__next__,
            "rbpipe": iter(rbpipe.ReplayLoader(buffer, **one_worker)).__next__,
        }
        times = in_turns(contenders, rounds=9, turn=0.2, lead_in=4)
    return speedups("A batch from a worker", times, {"a stock DataLoader": 3})
