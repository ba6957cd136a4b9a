"""Carries jobs through the stages in the background."""

import asyncio
import contextlib
import functools
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from rbpipe.native import derive
from rbpipe.pipeline.stage import Stage

Job = Callable[[], Any]


class _Group(NamedTuple):
    """Neighbouring plain stages of one concurrency, which cost one hand-over; or an async one."""

    concurrency: int
    awaits: bool
    stages: list[tuple[int, Stage]]


def _start(job: Job) -> Any:
    return job()


def _enlist(threads: set[int], gpu: int | None) -> None:
    threads.add(threading.get_ident())
    if gpu is not None:
        torch.cuda.set_device(gpu)  # a new thread would use the first GPU, whatever its rank's is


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
        source = Stage(_start, jobs_at_once)
        source._name = job_name
        self._stages, self._seconds = list(enumerate([source, *stages])), seconds
        self._groups: list[_Group] = []
        for number, stage in self._stages:
            last = self._groups[-1] if self._groups else None
            if not last or last.awaits or stage._awaits or last.concurrency != stage.concurrency:
                self._groups.append(_Group(stage.concurrency, stage._awaits, []))
            self._groups[-1].stages.append((number, stage))
        self.awaits = any(group.awaits for group in self._groups)
        self._own_threads: set[int] = set()
        self._executor: ThreadPoolExecutor | None = None
        self._loop: _Loop | None = None

    def _run(self, stages: list[tuple[int, Stage]], value: Any, key: int) -> Any:
        for number, stage in stages:
            started = time.perf_counter()
            value = stage._checked(stage._call(value, derive(key, number) if stage.rng else 0))
            self._seconds[stage._name] += time.perf_counter() - started
        return value

    def run(self, job: Job, key: int) -> Any:
        """Carry one job through and wait for it, on this thread if no stage needs the loop."""
        return self.submit(job, key).result() if self.awaits else self._run(self._stages, job, key)

    def submit(self, job: Job, key: int) -> Future[Any]:
        """``key`` seeds the stages that ask for a generator."""
        groups = self._groups
        if self._executor is None:
            threads = sum(group.concurrency for group in groups if not group.awaits)
            gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            enlist = functools.partial(_enlist, self._own_threads, gpu)
            self._executor = ThreadPoolExecutor(threads, "rbpipe-stage", enlist)
            if len(groups) > 1:
                self._loop = _Loop(groups, enlist)
                self._stop_loop = weakref.finalize(self, self._loop.stop)
        if self._loop is None:
            return self._executor.submit(self._run, self._stages, job, key)
        result: Future[Any] = Future()
        self._loop.start(self._carry, self._executor, job, key, result)
        return result

    async def _carry(
        self, turn: "_Turn", executor: ThreadPoolExecutor, value: Any, key: int, result: Future[Any]
    ) -> None:
        failure: BaseException | None = None
        try:
            for place, group in enumerate(self._groups):
                # A failed job still takes its turns, or the next would overtake earlier ones.
                async with turn.at(place):
                    if failure is None:
                        value, failure = await self._through(group, executor, value, key)
        except asyncio.CancelledError:
            result.cancel()
            raise
        with contextlib.suppress(InvalidStateError):  # the consumer has cancelled it
            if failure is None:
                result.set_result(value)
            else:
                result.set_exception(failure)

    async def _through(
        self, group: _Group, executor: ThreadPoolExecutor, value: Any, key: int
    ) -> tuple[Any, BaseException | None]:
        # Errors travel as values: asyncio would swap some for its own, and stop on others.
        def run_plain() -> tuple[Any, BaseException | None]:
            try:
                return self._run(group.stages, value, key), None
            except BaseException as error:
                return None, error

        if not group.awaits:
            try:
                running = asyncio.get_running_loop().run_in_executor(executor, run_plain)
            except RuntimeError as error:  # shut down, as at the program's exit
                return None, error
            return await running
        ((number, stage),) = group.stages
        started = time.perf_counter()
        try:
            return stage._checked(await stage._call(value, derive(key, number))), None
        except BaseException as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise asyncio.CancelledError from None
            return None, error
        finally:
            self._seconds[stage._name] += time.perf_counter() - started

    def stop(self, wait: bool = True) -> None:
        """Cancel what has not finished. A plain stage that is running cannot be, and ends first."""
        executor, loop, self._executor, self._loop = self._executor, self._loop, None, None
        # Garbage collection can call this on any thread, and none can wait for itself.
        wait = wait and threading.get_ident() not in self._own_threads
        self._own_threads = set()
        if loop is not None:
            self._stop_loop()
            if wait:
                loop.thread.join()
        if executor is not None:
            executor.shutdown(wait, cancel_futures=True)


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
        self.thread = threading.Thread(target=self._serve, name="rbpipe-loop", daemon=True)
        self.thread.start()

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
            self._loop.call_soon_threadsafe(self._stopped.set)
