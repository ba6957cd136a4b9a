"""Async stages against SPDL's, and how long an async call keeps its loop from other tasks."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import torch
from spdl.pipeline import PipelineBuilder

import rbpipe
from benchmarks.measure import in_turns
from benchmarks.results import Result, listed, speedups
from benchmarks.workloads import full_rbpipe, transitions

PREFETCH, MOST_SECONDS = 16, 0.02


def run() -> list[Result]:
    return [*_against_spdl(), *asyncio.run(_stalls())]


async def _unchanged(batch: Any) -> Any:
    return batch


def _against_spdl() -> list[Result]:
    rows = transitions()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(full_rbpipe(rows, prefetch=PREFETCH, transform=_unchanged))
        source, peers = stack.enter_context(full_rbpipe(rows)), []
        for depth in (2, PREFETCH):
            # Through a generator, or SPDL would take the buffer's own `async for`.
            builder = PipelineBuilder().add_source(batch for batch in source).pipe(_unchanged)
            pipeline = builder.add_sink(depth).build(num_threads=1)
            stack.enter_context(pipeline.auto_stop())
            peers.append(pipeline.get_item)
        contenders = {"rbpipe": iter(ours).__next__, "SPDL": peers}
        times = in_turns(contenders, turn=0.05, lead_in=2 * PREFETCH)
    return speedups("Flat out through a trivial async stage", times, {"SPDL": 2})


async def _longest_stall(call: Callable[[], Awaitable[Any]]) -> float:
    """The longest that a task which sleeps for a millisecond at a time oversleeps."""
    work, longest = asyncio.ensure_future(call()), 0.0
    while not work.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - start - 0.001)
    work.result()
    return longest


def _buffer(size: int, batch_size: int = 1, sampler: Any = None, **storage: Any) -> Any:
    storage = rbpipe.LazyTensorStorage(size, **storage)
    return rbpipe.ReplayBuffer(storage=storage, sampler=sampler, batch_size=batch_size)


async def _stalls() -> list[Result]:
    frames = {"x": torch.randint(8, (4096, 4, 84, 84), dtype=torch.uint8)}
    numbers, small = {"x": torch.arange(1_000_000)}, [{"x": x} for x in range(100_000)]
    epochs = rbpipe.SamplerWithoutReplacement

    async def add_each(buffer: Any) -> None:
        for row in small:
            await buffer.add_async(row)

    async def read(buffer: Any) -> None:
        buffer.finish()
        async for _ in buffer:
            pass

    queues = {n: _buffer(1_000_000, n, rbpipe.QueueSampler()) for n in (32_768, 1_000_000)}
    packed, plain = _buffer(4096, 4096, epochs(), compress=["x"]), _buffer(8192, 8192, epochs())
    groups = {
        "write": {
            "115 MB to compress": lambda: packed.extend_async(frames),
            "115 MB": lambda: plain.extend_async(frames),
            "a list of 100,000 rows": lambda: _buffer(100_000).extend_async(small),
            "100,000 calls of add_async": lambda: add_each(_buffer(100_000)),
            "1M rows to a queue": lambda: queues[32_768].extend_async(numbers),
        },
        "batch": {
            "115 MB to decompress": lambda: read(packed),
            "115 MB": lambda: read(plain),
            "32,768 rows of a queue": lambda: read(queues[32_768]),
        },
        "batch from a queue": {"1M rows": lambda: read(queues[1_000_000])},
    }
    queues[1_000_000].extend(numbers)
    results = []
    for what, calls in groups.items():
        stalls = {name: await _longest_stall(call) for name, call in calls.items()}
        is_met = max(stalls.values()) <= MOST_SECONDS
        results.append(
            (f"The loop's longest stall in an async {what}", listed(stalls), "<= 20 ms", is_met)
        )
    return results
