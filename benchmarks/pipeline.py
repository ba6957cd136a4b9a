"""What prefetch, async stages and loader workers cost and save."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from tensordict import TensorDict
from torch.utils.data import DataLoader, IterableDataset

import rbpipe
from benchmarks.measure import in_turns, medians, seconds
from benchmarks.results import Result, listed, overhead, speedups
from benchmarks.workloads import BATCH, PIXEL_ROWS, ROWS, full_rbpipe, transitions

PREFETCH, STEP = 4, 0.005


def run() -> list[Result]:
    rows = transitions()
    return [
        _flat_out("Flat out with no stage", rows, None),
        _flat_out("Flat out with a trivial stage", rows, _unchanged),
        *_async_stage(),
        _waiting("small rows", rows, ROWS),
        _waiting("pixels", transitions(1000, pixels=True), PIXEL_ROWS),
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
    times = in_turns(contenders, turn=0.03, lead_in=PREFETCH)
    return overhead(f"{what}: prefetch", times, "no prefetch", 2, ours="prefetch")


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


def _waiting(what: str, rows: TensorDict, size: int) -> Result:
    def mean_wait(batches: Iterator[Any], steps: int = 20) -> float:
        waited = 0.0
        for _ in range(steps):
            time.sleep(STEP)  # releases the GIL, as a step on a GPU does
            waited += seconds(batches.__next__)
        return waited / steps

    passes = _with_and_without_prefetch(rows, size)
    waits = medians({name: partial(mean_wait, batches) for name, batches in passes.items()}, 11)
    share = waits["prefetch"] / STEP
    measured = f"{share:.1%} of the step ({listed(waits)})"
    return f"Waiting beside a 5 ms step, {what}", measured, "< 2%", share < 0.02


class _Copies(IterableDataset):
    """Fresh copies of one batch: the cost of sending it, with none of sampling."""

    def __init__(self, batch: TensorDict) -> None:
        self.batch = batch

    def __iter__(self) -> Iterator[TensorDict]:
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
        times = in_turns(contenders, rounds=9, turn=0.2, lead_in=PREFETCH)
    return speedups("A batch from a worker", times, {"a stock DataLoader": 3})
