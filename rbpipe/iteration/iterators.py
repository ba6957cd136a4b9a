"""The ``for`` and ``async for`` faces of a pass. Dropping one ends its threads and workers."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import torch

from rbpipe.cuda import Seat
from rbpipe.iteration.passes import END, Pass


def close_with(owner: object, running: Pass, wait: bool = True) -> Callable[[], Any]:
    """Close the pass when ``owner`` is dropped or the program exits.

    The pass is held weakly, or a stage that refers to its buffer would keep that alive for ever.
    If both die in a cycle, its threads and workers end by themselves, with no wait: the collector
    can run anywhere, even under a lock that those threads need.
    """
    creator, weakly = os.getpid(), weakref.ref(running)

    def close() -> None:
        # A forked child has the object but not its threads.
        if os.getpid() == creator and (alive := weakly()) is not None:
            alive.close(wait)

    return weakref.finalize(owner, close)


class BatchIterator:
    """It does nothing until the first ``next``: Lightning makes iterators that it never uses."""

    def __init__(
        self,
        begin: Callable[[], Pass],
        before: Callable[[], None] | None = None,
        after: Callable[[], None] | None = None,
        joins: bool = True,
    ) -> None:
        self._begin, self._before, self._after, self._joins = begin, before, after, joins
        self._pass: Pass | None = None
        self._close: Callable[[], Any] | None = None
        self._starting = threading.Lock()
        self.is_over = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        running = self._pass or self._start()
        if running is None or self.is_over:
            raise StopIteration
        if self._before is not None and not running.progress.finished(running.feed):
            self._before()
        taken = running.take(running.progress.batch_size)
        if taken is END:
            running.progress.ended = not self.is_over
            self.close()
            raise StopIteration
        if self._after is not None:
            self._after()
        return taken[0]

    def _start(self) -> Pass | None:
        with self._starting:
            if self._pass is None and not self.is_over:
                running = self._begin()
                self._close, self._pass = close_with(self, running, self._joins), running
            return self._pass

    def close(self) -> None:
        self.is_over = True
        if self._close is not None:
            self._close()


class AsyncBatchIterator:
    """Waits on a thread of its own, since even planning can wait for a writer or the limiter."""

    def __init__(self, batches: BatchIterator, device: torch.device | None) -> None:
        self._batches, self._device = batches, device
        self._thread = ThreadPoolExecutor(1, "rbpipe-async")
        self._close = weakref.finalize(self, _close_async, batches, self._thread)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._batches.is_over:
            raise StopAsyncIteration
        try:
            job = self._thread.submit(Seat(self._device).call, next, self._batches, END)
            batch = await asyncio.wrap_future(job)
        except BaseException:
            self._close()
            raise
        if batch is END:
            await self.aclose()
            raise StopAsyncIteration
        return batch

    async def aclose(self) -> None:
        self._close()


def _close_async(batches: BatchIterator, thread: ThreadPoolExecutor) -> None:
    """Nothing is joined, which would block the caller's loop. Each thread ends by itself."""
    batches.close()
    thread.shutdown(wait=False, cancel_futures=True)
