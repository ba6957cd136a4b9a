"""The ``for`` and ``async for`` faces of a pass. Dropping one ends its threads and workers."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import torch

from rbpipe.cuda import Seat
from rbpipe.iteration.passes import END, Pass
from rbpipe.threads import Promise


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
        self.on_consumers_thread: Callable[..., bool] | None = None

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
                if self.on_consumers_thread is not None and running.feed.uses_rows_up:
                    running.on_consumers_thread = self.on_consumers_thread
                self._close, self._pass = close_with(self, running, self._joins), running
            return self._pass

    def close(self) -> None:
        self.is_over = True
        if self._close is not None:
            self._close()


class _Errands:
    """Calls that a thread has its coroutine make, so that none is made once that is cancelled.

    A queue's rows are gone when they are handed over, and must then reach their consumer.
    """

    def __init__(self) -> None:
        self._send: Callable[[Any], None] = lambda _: None
        self._reply, self._is_over = Promise(), False

    def run(self, *call: Any) -> bool:
        reply = self._reply = Promise()
        if self._is_over:
            raise CancelledError
        self._send((reply, call))
        return bool(reply.result())

    async def serve(self, start: Callable[[], Future[Any]]) -> Any:
        """The result of the job that ``start`` gives to the thread."""
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def send(errand: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(inbox.put_nowait, errand)

        self._send = send
        job = start()
        job.add_done_callback(lambda _: send(None))
        while errand := await inbox.get():
            reply, call = errand
            reply.keep(*call)
            if reply.outcome.value:  # the thread has only to return
                break
        return END if job.cancelled() else job.result()

    def cancel(self) -> None:
        self._is_over = True
        self._reply.cancel()


class AsyncBatchIterator:
    """Waits on a thread of its own, since even planning can wait for a writer or the limiter."""

    def __init__(self, batches: BatchIterator, device: torch.device | None) -> None:
        self._batches, self._device = batches, device
        self._thread = ThreadPoolExecutor(1, "rbpipe-async")
        self._errands, self._one_at_a_time = _Errands(), asyncio.Lock()
        batches.on_consumers_thread = self._errands.run
        self._close = weakref.finalize(self, _close_async, batches, self._thread, self._errands)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            job: Any = Seat(self._device).call, next, self._batches, END
            async with self._one_at_a_time:
                is_over = self._batches.is_over
                batch = (
                    END
                    if is_over
                    else await self._errands.serve(partial(self._thread.submit, *job))
                )
        except BaseException:
            self._close()
            raise
        if batch is END:
            await self.aclose()
            raise StopAsyncIteration
        return batch

    async def aclose(self) -> None:
        self._close()


def _close_async(batches: BatchIterator, thread: ThreadPoolExecutor, errands: _Errands) -> None:
    """Nothing is joined, which would block the caller's loop. Each thread ends by itself."""
    batches.close()
    errands.cancel()
    thread.shutdown(wait=False, cancel_futures=True)
