"""What a save of 2 GB costs a writer and a sampler that run flat out beside it."""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

import rbpipe
from benchmarks.measure import extra_heap, in_new_process
from benchmarks.results import Result, duration, figure

SIZE, WIDTH, WRITE = 12_000_000, 40, 64  # rows of 168 bytes
_FORK = multiprocessing.get_context("fork")


def _rows(first: int, count: int) -> dict[str, torch.Tensor]:
    number = torch.arange(first, first + count)
    return {"number": number, "filling": number.int()[:, None].expand(count, WIDTH)}


def _repeat(call: Callable[[], Any], stop: Any, longest: Any) -> None:
    while not stop.value:
        started = time.perf_counter()
        call()
        longest.value = max(longest.value, time.perf_counter() - started)


def _is_state_of(loaded: rbpipe.ReplayBuffer, folder: str, least: int, most: int) -> bool:
    """Whether it has just the rows of one moment at which so many had been written."""
    with loaded:
        loaded.loads(folder)
        written = int(loaded.stats()["written"])
        batches = map(loaded.read, torch.arange(written - SIZE, written).split(100_000))
        return least <= written <= most and all(
            batch["number"].equal(batch["row_id"])
            and bool(batch["filling"].eq(batch["row_id"][:, None]).all())
            for batch in batches
        )


def _measure(label: str, prioritized: bool, shared: bool) -> list[Result]:
    torch.set_num_threads(1)

    def empty_buffer() -> rbpipe.ReplayBuffer:
        sampler = rbpipe.PrioritizedSampler() if prioritized else None
        storage = rbpipe.LazyTensorStorage(SIZE, shared=shared)
        return rbpipe.ReplayBuffer(storage=storage, sampler=sampler, batch_size=256)

    buffer = empty_buffer()
    for first in range(0, SIZE, 100_000):
        buffer.extend(_rows(first, 100_000))
    written = _FORK.RawValue("q", SIZE)

    def write() -> None:
        buffer.extend(_rows(written.value, WRITE))
        written.value += WRITE

    def sample() -> None:
        batch = buffer.sample()
        if prioritized:
            buffer.update_priority(batch, torch.rand(256))

    write(), sample()
    stop, longest = _FORK.RawValue("b", 0), [_FORK.RawValue("d", 0) for _ in range(2)]
    kind = _FORK.Process if shared else threading.Thread
    others = [
        kind(target=_repeat, args=(call, stop, own))
        for call, own in zip((write, sample), longest, strict=True)
    ]
    for other in others:
        other.start()
    time.sleep(1)
    for own in longest:
        own.value = 0
    time.sleep(5)
    usual = max(own.value for own in longest)
    seen: dict[str, Any] = {}

    def save() -> None:
        for own in longest:
            own.value = 0
        seen["least"], started = written.value, time.perf_counter()
        future = buffer.dumps(folder, wait=False)
        seen["most"], seen["call"] = written.value + WRITE, time.perf_counter() - started
        future.result()
        seen["whole"] = time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        heap = extra_heap(save)
        stop.value = 1
        for other in others:
            other.join()
        buffer.close()
        is_exact = _is_state_of(empty_buffer(), folder, seen["least"], seen["most"])
    waits = {"dumps": seen["call"], "extend": longest[0].value, "sample": longest[1].value}
    listed = ", ".join(f"{name} {duration(seconds)}" for name, seconds in waits.items())
    meanwhile = f"{duration(seen['whole'])}, with {written.value - seen['least']:,} rows written"
    return [
        (f"{label}: the longest call", listed, "<= 50 ms", max(waits.values()) <= 0.05),
        figure(f"{label}: the longest call in 5 s with no save", duration(usual)),
        (f"{label}: extra memory", f"{heap / 1e6:.0f} MB", "< 256 MB", heap < 256e6),
        (f"{label}: the state at the call", "exact" if is_exact else "wrong", "exact", is_exact),
        figure(f"{label}: the whole save", meanwhile),
    ]


def run() -> list[Result]:
    cases = [
        ("Saving beside two threads", False, False),
        ("The same with priorities", True, False),
        ("Saving beside two processes", False, True),
    ]
    return [result for case in cases for result in in_new_process(_measure, *case)]
