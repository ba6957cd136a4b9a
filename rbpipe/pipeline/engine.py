"""Carries jobs through the stages in the background."""

import asyncio
import contextlib
import functools
import os
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rbpipe.lock import signals_deferred
from rbpipe.pipeline.stage import Stage, Step
from rbpipe.threads import Crew, Promise, Thread

Job = Callable[[], Any]


class _Group(NamedTuple):
    """Neighbouring plain stages of one concurrency, which cost one hand-over; or an async one."""

    concurrency: int
    awaits: bool
    stages: list[tuple[int, Step]]


def _start(job: Job) -> Any:
    return job()


def _for_new_threads() -> Callable[[], None]:
    """What a new thread calls first. It would use the first GPU, whatever its rank's is."""
    if not torch.cuda.is_initialized():
        return lambda: None
    return functools.partial(torch.cuda.set_device, torch.cuda.current_device())


class Pipeline:
    """Calls a job, then passes its result through the stages.

    Jobs enter each stage in the order of ``submit``. Threads start with the first one, and an
    event loop only if the stages cannot all run on a single thread.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        seconds: defaultdict[str, float],
        jobs_at_once: int = 1,
        job_name: str = "gather",
    ) -> None:
        source = Step(Stage(_start, jobs_at_once), job_name)
        self._stages, self._seconds = list(enumerate([source, *map(Step, stages)])), seconds
        self._groups: list[_Group] = []
        for number, stage in self._stages:
            last = self._groups[-1] if self._groups else None
            if not last or last.awaits or stage.awaits or last.concurrency != stage.concurrency:
                self._groups.append(_Group(stage.concurrency, stage.awaits, []))
            self._groups[-1].stages.append((number, stage))
        self.awaits = any(group.awaits for group in self._groups)
        self._crew: Crew | None = None
        self._loop: _Loop | None = None

    def _run(self, stages: list[tuple[int, Step]], value: Any, key: int) -> Any:
        ended = time.perf_counter()
        for number, stage in stages:
            value = stage.checked(stage.call(value, key, number))
            started, ended = ended, time.perf_counter()
            self._seconds[stage.name] += ended - started
        return value

    def run(self, job: Job, key: int) -> Any:
        """Carry one job through and wait for it, on this thread if no stage needs the loop."""
        return self.submit(job, key).result() if self.awaits else self._run(self._stages, job, key)

    def submit(self, job: Job, key: int) -> Promise:
        """``key`` seeds the stages that ask for a generator."""
        groups, crew, loop = self._groups, self._crew, self._loop
        if crew is None:
            threads = sum(group.concurrency for group in groups if not group.awaits)
            crew = self._crew = Crew(threads, "rbpipe-stage", _for_new_threads())
        if len(groups) == 1:
            return crew.submit(self._run, self._stages, job, key)
        if loop is None:
            loop = _Loop(groups, _for_new_threads())
            self._stop_loop = weakref.finalize(self, loop.stop)
            self._loop = loop
            loop.begin()
        result = Promise()
        loop.start(self._carry, crew, job, key, result)
        return result

    async def _carry(
        self, turn: "_Turn", crew: Crew, value: Any, key: int, result: Promise
    ) -> None:
        failure: BaseException | None = None
        try:
            for place, group in enumerate(self._groups):
                # A failed job still takes its turns, or the next would overtake earlier ones.
                async with turn.at(place):
                    if failure is None:
                        value, failure = await self._through(group, crew, value, key)
        except asyncio.CancelledError:
            result.cancel()
            raise
        result.settle(value, failure)

    async def _through(
        self, group: _Group, crew: Crew, value: Any, key: int
    ) -> tuple[Any, BaseException | None]:
        # Errors travel as values: asyncio would swap some for its own, and stop on others.
        if not group.awaits:
            loop, done = asyncio.get_running_loop(), asyncio.Event()
            promise = crew.submit(self._run, group.stages, value, key)
            promise.then(lambda: _call_soon(loop, done.set))
            await done.wait()
            return promise.outcome
        ((number, stage),) = group.stages
        started = time.perf_counter()
        try:
            return stage.checked(await stage.call(value, key, number)), None
        except BaseException as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise asyncio.CancelledError from None
            return None, error
        finally:
            self._seconds[stage.name] += time.perf_counter() - started

    def stop(self, wait: bool = True) -> None:
        """Cancel what has not finished. A plain stage that is running cannot be, and ends first."""
        crew, loop, self._crew, self._loop = self._crew, self._loop, None, None
        # Garbage collection can call this on any thread, and none can wait for itself.
        wait = wait and not (crew and crew.includes_this_thread()) and not (loop and loop.is_here())
        if loop is not None:
            self._stop_loop()
            if wait:
                loop.join()
        if crew is not None:
            crew.stop(wait)


def _call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # it has been closed
        loop.call_soon_threadsafe(callback)


class _Turn:
    """One job's place in the queue of every group."""

    def __init__(self, room: list[asyncio.Semaphore], ahead: list[asyncio.Event]) -> None:
        self._room, self._ahead = room, ahead
        self.entered = [asyncio.Event() for _ in room]

    @contextlib.asynccontextmanager
    async def at(self, place: int) -> Any:
        if self._ahead:
            await self._ahead[place].wait()
        async with self._room[place]:
            self.entered[place].set()
            yield


class _Loop:
    """An event loop on a thread of its own, so it works whether or not the caller runs one."""

    def __init__(self, groups: list[_Group], enlist: Callable[[], None]) -> None:
        self._creator = os.getpid()
        self._enlist = enlist
        self._loop = asyncio.new_event_loop()
        self._room = [asyncio.Semaphore(group.concurrency) for group in groups]
        self._ahead: list[asyncio.Event] = []
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
        self._stopped = asyncio.Event()
        self._thread: Thread | None = None

    def begin(self) -> None:
        with signals_deferred:
            self._thread = Thread("rbpipe-loop", self._serve)

    def is_here(self) -> bool:
        return self._thread is not None and self._thread.is_current()

    def join(self) -> None:
        if self._thread is not None and os.getpid() == self._creator:
            self._thread.join()

    def _serve(self) -> None:
        self._enlist()
        # On its way out the runner cancels the tasks and lets their `finally` blocks run.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopped.wait())

    def start(self, carry: Callable[..., Any], *args: Any) -> None:
        def create_task() -> None:
            turn = _Turn(self._room, self._ahead)
            self._ahead = turn.entered
            task = self._loop.create_task(carry(turn, *args))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        self._loop.call_soon_threadsafe(create_task)

    def stop(self) -> None:
        if os.getpid() == self._creator:
            _call_soon(self._loop, self._stopped.set)
