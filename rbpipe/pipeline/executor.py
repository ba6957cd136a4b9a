"""Carries jobs through the stages, in order."""

import asyncio
import concurrent.futures
import functools
import inspect
import operator
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from rbpipe.cuda import for_new_threads
from rbpipe.kernels.random import derive
from rbpipe.pipeline.event_loop import EventLoop
from rbpipe.pipeline.stage import Stage
from rbpipe.threads import SECONDS_TO_END, Abandoned, Crew, Promise, call_soon, join

Job = Callable[[], Any]
# Passed on as they are, these would end an epoch or its consumer's task without a word.
_ENDINGS = (
    *(StopIteration, StopAsyncIteration),
    *(asyncio.CancelledError, concurrent.futures.CancelledError),
)


class Step(NamedTuple):
    """A stage as it was when its executor was made."""

    name: str
    fn: Callable[..., Any]
    concurrency: int = 1
    branch: int | None = None  # of a job's key, for its generator
    is_async: bool = False  # as declared. Any other may still return an awaitable

    @classmethod
    def of(cls, stage: Stage, number: int) -> "Step":
        fn, branch = stage.fn, number if stage.rng else None
        is_async = any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))
        name = getattr(fn, "__name__", type(fn).__name__)
        return cls(name, fn, stage.concurrency, branch, is_async)

    def call(self, batch: Any, key: int) -> Any:
        if self.branch is None:
            return self.fn(batch)
        device = getattr(batch, "device", None)
        is_accelerator = isinstance(device, torch.device) and device.type not in ("cpu", "meta")
        generator = torch.Generator(device if is_accelerator else "cpu")
        return self.fn(batch, generator.manual_seed(derive(key, self.branch)))

    def checked(self, result: Any) -> Any:
        if result is None:
            raise TypeError(f"The stage {self.name} returned None. It must return the batch.")
        return result

    def failure(self, error: BaseException) -> BaseException:
        if not isinstance(error, _ENDINGS):
            return error
        failure = RuntimeError(f"The stage {self.name} raised {type(error).__name__}.")
        failure.__cause__ = error
        return failure


class _Tasks:
    """An executor's work on the event loop."""

    def __init__(self, event_loop: EventLoop, seconds: defaultdict[str, float]) -> None:
        self._event_loop, self._seconds = event_loop, seconds
        self._running: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
        self._promises: set[Promise] = set()
        self._is_closed = False

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        return self._event_loop.started()

    def start(self, step: Step, begin: Callable[[], Any], promise: Promise, *then: Any) -> None:
        """On the loop. One that is shutting down would never finish a new task."""
        if self._event_loop.is_running:
            self._running.add(self.loop.create_task(self._finish(step, begin, promise, *then)))
        else:
            promise.cancel()

    async def _finish(
        self,
        step: Step,
        begin: Callable[[], Any],
        promise: Promise,
        then: Callable[[], None] | None = None,
    ) -> None:
        task: Any = asyncio.current_task()
        started, value, error = time.perf_counter(), None, None

        def cancel() -> None:
            if task in self._running:
                call_soon(self.loop, task.cancel)

        promise.then(cancel)
        try:
            value = begin()
            while inspect.isawaitable(value):
                value = await value
            step.checked(value)
        except BaseException as raised:  # asyncio would stop on some, and swallow others
            error = step.failure(raised)
        self._running.discard(task)
        self._seconds[step.name] += time.perf_counter() - started
        promise.settle(value, error)
        if then is not None:
            then()

    def result_of(self, step: Step, awaitable: Awaitable[Any]) -> Any:
        """For any thread but the loop's."""
        self._promises.add(promise := Promise())
        try:
            if self._is_closed:
                raise Abandoned
            call_soon(self.loop, self.start, step, lambda: awaitable, promise)
            return promise.result()
        finally:
            self._promises.discard(promise)
            promise.cancel()

    def close(self, wait: bool) -> None:
        self._is_closed = True
        for promise in self._promises.copy():
            promise.cancel()
        deadline = time.monotonic() + SECONDS_TO_END
        while wait and self._running and time.monotonic() < deadline:
            time.sleep(0.0005)


class _AsyncLane:
    """Starts an async stage on each batch in turn, as far as its concurrency allows."""

    def __init__(self, step: Step, tasks: _Tasks) -> None:
        self._step, self._tasks, self._room, self._is_due = step, tasks, step.concurrency, False
        self._waiting: deque[tuple[Promise, int, Promise]] = deque()

    def submit(self, before: Promise, key: int) -> Promise:
        self._waiting.append((before, key, promise := Promise()))
        before.then(self._notify)
        return promise

    def _notify(self) -> None:
        # Waking the loop costs a system call. A task that ends looks for the next by itself.
        if self._room and not self._is_due:
            self._is_due = True
            call_soon(self._tasks.loop, self._admit)

    def _admit(self) -> None:
        self._is_due = False
        while self._room and self._waiting and self._waiting[0][0].outcomes:
            before, key, promise = self._waiting.popleft()
            batch, error = before.outcomes[0]
            if error is not None or promise.outcomes:
                promise.settle(None, error)
                continue
            self._room -= 1
            begin = functools.partial(self._step.call, batch, key)
            self._tasks.start(self._step, begin, promise, self._leave)

    def _leave(self) -> None:
        self._room += 1
        self._admit()


class Executor:
    """Calls a job, and passes its result through the stages.

    Neighbouring plain stages of one concurrency share threads, and so cost one hand-over. Those
    start with the first ``submit``, on the ``gpu``. ``source`` says how jobs are run.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        event_loop: EventLoop,
        seconds: defaultdict[str, float],
        source: Step | None = None,
        gpu: torch.device | None = None,
    ) -> None:
        self._steps = [source or Step("gather", operator.call)]
        self._steps += [Step.of(stage, number) for number, stage in enumerate(stages, 1)]
        self._seconds, self._tasks, self._gpu = seconds, _Tasks(event_loop, seconds), gpu
        self.is_async = any(step.is_async for step in self._steps)
        self._lanes: list[_AsyncLane | tuple[Crew, list[Step]]] = []

    def run(self, job: Job, key: int) -> Any:
        """On this thread. ``key`` seeds the stages that ask for a generator."""
        return self._run(self._steps, job, key)

    def _run(self, steps: list[Step], value: Any, key: int) -> Any:
        if type(value) is Promise:
            value = value.result()
        for step in steps:
            started = time.perf_counter()
            try:
                value = step.checked(step.call(value, key))
            except _ENDINGS as error:
                raise step.failure(error) from error
            self._seconds[step.name] += time.perf_counter() - started
            if hasattr(type(value), "__await__"):
                value = self._tasks.result_of(step, value)
        return value

    def submit(self, job: Job, key: int) -> Promise:
        """In the background. Cancelling the promise drops the job, wherever it is."""
        promise: Any = job
        for lane in self._lanes or self._lay_lanes():
            before = promise
            if isinstance(lane, _AsyncLane):
                promise = lane.submit(before, key)
            else:
                promise = lane[0].submit(self._run, lane[1], before, key)
            if before is not job:
                promise.then(before.cancel)
        return promise

    def _lay_lanes(self) -> list[_AsyncLane | tuple[Crew, list[Step]]]:
        enlist = for_new_threads(self._gpu)
        for (is_async, size), steps in groupby(self._steps, lambda s: (s.is_async, s.concurrency)):
            if is_async:
                call_soon(self._tasks.loop, enlist)
                self._lanes += [_AsyncLane(step, self._tasks) for step in steps]
            else:
                self._lanes.append((Crew(size, "rbpipe-stage", enlist), list(steps)))
        return self._lanes

    def close(self, wait: bool = True) -> None:
        """Cancel the promises first. A plain stage that is running cannot be stopped."""
        crews = [lane[0] for lane in self._lanes if not isinstance(lane, _AsyncLane)]
        for crew in crews:
            crew.close(wait=False)
        self._tasks.close(wait)
        if wait:
            join(thread for crew in crews for thread in crew.threads)
