"""One pass over a source, and the iterator that is its face for ``for`` and ``async for``.

A batch is first *prepared*, which may wait, and which any thread can do and do again. Then it is
*handed out*, which is quick, on the consumer's own thread.
"""

import asyncio
import functools
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch

from rbpipe.batch import loadable
from rbpipe.cuda import Seat, is_for_any_thread
from rbpipe.kernels.random import derive
from rbpipe.lock import signals_deferred
from rbpipe.passes import delegating
from rbpipe.passes.outputs import copy_into
from rbpipe.passes.progress import Pending, Progress, Settings
from rbpipe.passes.source import Planned, Source
from rbpipe.pipeline.executor import Executor, Step
from rbpipe.pipeline.stage import Stage, stage_settings
from rbpipe.pipeline.transfer import Transfer
from rbpipe.pipeline.workers import WorkerDied, Workers
from rbpipe.sampling.plans import Lapsed, NothingToSample, Overwritten
from rbpipe.threads import (
    Abandoned,
    Crew,
    Outcome,
    Patience,
    Promise,
    WaitTimeout,
    close_at_exit,
    in_background,
    is_on_a_loop,
)

_GRACE_SECONDS = 0.05  # for a wait on another thread to time out first, and say what it was for


class Prepared(NamedTuple):
    entry: Pending
    outcome: Outcome


class Pass:
    """Hands out a ``Progress``'s batches, which changes only under the source's lock.

    ``others`` are the source's passes in this process. Threads and workers start when they are
    first needed.
    """

    is_closed = True  # until it is set up
    is_replaced = False  # by a load, which is no end

    def __init__(
        self, source: Source, progress: Progress, settings: Settings, others: Iterable[Any]
    ) -> None:
        self.source, self.progress, self._settings = source, progress, settings
        self._others, self._is_new, self._process = others, True, os.getpid()
        self.consumer = threading.get_ident(), False  # its thread, and whether it is a task there
        self._turn: Any = threading.RLock()  # it is held while waiting, so signals get through
        self._patience: Patience | None = None  # of whoever has the turn
        self._workers: Workers | None = None
        self._set_up()
        if progress.era is None:
            progress.era = source.era()
        for entry in progress.pending:
            entry.promise = None  # of an earlier pass, whose end was interrupted
        self.is_closed = False
        close_at_exit.add(self)

    def _set_up(self) -> None:
        settings, on_device, pool = self._settings, self.source.on_device, self._settings.workers
        self._stage_settings, self._depth = stage_settings(settings.stages), settings.depth
        # Stages that work on a device storage's batches need the hand-over between streams too.
        device = settings.device or (on_device if settings.stages else None)
        moves = device is not None or (settings.pin_memory and not on_device)
        self._transfer = transfer = Transfer(device) if moves else None
        self._pinned = transfer is not None and transfer.pins and not settings.stages
        stages = () if pool else settings.stages  # workers run them
        if transfer is not None:
            stages += (Stage(transfer.transfer),)
        jobs = Step("worker", operator.call, pool.count) if pool else None
        gpu = transfer.device if transfer else None
        self._executor = Executor(stages, settings.event_loop, settings.seconds, jobs, gpu)
        self._is_bare = not stages and not pool
        self._needs_keys = bool(pool) or any(stage.rng for stage in stages)
        stays_here = on_device and (self._is_bare or not is_for_any_thread(on_device))
        self._runs_ahead = bool(pool or self._executor.is_async or (self._depth and not stays_here))
        self._is_inline = self._is_bare and not self._depth

    # Taking a batch

    def take(
        self, batch_size: int, timeout: float | None = None, out: Any = None
    ) -> tuple[Any, Planned] | None:
        """The next batch, or None at the end."""
        source, lock, started = self.source, self.source.lock, time.monotonic()
        if lock.is_held_here() or self._turn._is_owned():  # noqa: SLF001
            raise RuntimeError(
                "A stage, a sampler or a signal handler asked for a batch while this thread was "
                "making one. Sample in the loop itself."
            )
        if source.uses_rows_up:
            self.consumer = threading.get_ident(), False
        taken = None
        if self._is_inline and source.is_inline and out is None and not self._settings.stages:
            with lock:
                planned = self._take_inline(batch_size)
            taken = None if planned is None else (planned.fetch(), planned)
        if taken is None:
            taken = self._take_prepared(batch_size, Patience(timeout), out)
        self.note_wait(started)
        return taken

    def note_wait(self, started: float) -> None:
        self._settings.seconds[""] += time.monotonic() - started

    def _take_inline(self, batch_size: int) -> Planned | None:
        """Plan, gather and hand out under one hold of the lock. None if there is more to it."""
        source, progress = self.source, self.progress
        if progress.pending or self.is_closed or progress.era != source.era():
            return None
        if source.uses_rows_up:
            self._take_over_rows()
        try:
            if (entry := self._plan(progress.handed_out, progress.cursor, batch_size)) is None:
                return None
        except NothingToSample:
            return None
        try:
            entry.planned.gather()
            entry.planned.commit()
        except BaseException:
            entry.planned.release()
            raise
        progress.handed_out, progress.cursor = entry.number + 1, entry.cursor
        return entry.planned

    def _take_prepared(self, size: int, patience: Patience, out: Any) -> tuple[Any, Planned] | None:
        is_aside = self.source.is_remote and patience.timeout
        while prepared := (self._prepare_aside if is_aside else self.prepare)(size, patience, out):
            outcome = self.receive(prepared.outcome, out)
            with self.source.lock:
                is_ours = self.hand_out(prepared)
            if is_ours:
                return outcome.result(), prepared.entry.planned
        return None

    def _prepare_aside(self, size: int, patience: Patience, out: Any) -> Prepared | None:
        """On another thread, since a call to another machine can outlast the timeout."""
        promise = in_background(self.prepare, size, patience, out)
        try:
            seconds = (patience.left(patience.timeout) or 0) + _GRACE_SECONDS
            return Patience(seconds).outcome_of(promise, "the shards to answer").result()
        except BaseException:
            patience.abandon()
            raise

    def receive(self, outcome: Outcome, out: Any = None) -> Outcome:
        """On the consumer's thread, before the hand-over."""
        batch, error = outcome
        if error is not None or (self._is_bare and out is None):
            return outcome
        if self._transfer is not None:
            batch = self._transfer.receive(batch)
        batch = loadable(batch) if self._settings.stages else batch
        return Outcome(batch if out is None else copy_into(out, batch), None)

    def hand_out(self, prepared: Prepared) -> bool:
        """Under the lock. False if the next batch must be prepared again.

        A batch that has failed uses up its place, so that one bad row cannot block the rest.
        """
        (entry, (_, error)), progress = prepared, self.progress
        is_next = progress.pending and progress.pending[0] is entry
        if self.is_closed or not is_next or progress.era != self.source.era():
            entry.planned.release()
            return False
        is_skipped = isinstance(error, Overwritten)
        try:
            if isinstance(error, Lapsed):
                raise Lapsed
            if is_skipped:
                entry.planned.release()
            elif entry.planned.is_allowed():
                entry.planned.commit()
            else:  # another consumer was quicker
                return False
        except Lapsed:
            self._drop_pending()
            return False
        progress.pending.popleft()
        progress.handed_out, progress.cursor = entry.number + 1, entry.cursor
        return not is_skipped

    # Preparing

    def prepare(self, batch_size: int, patience: Patience, out: Any = None) -> Prepared | None:
        """Wait until the next batch is made and allowed. None at the end."""
        if os.getpid() != self._process:
            raise RuntimeError("This pass began before a fork. Begin another in this process.")
        try:
            if not self._turn.acquire(timeout=patience.for_a_lock(patience.timeout)):
                raise WaitTimeout("Timed out waiting for another thread's batch.")
            self._patience = patience
            return self._prepare(batch_size, patience, out)
        except Exception:
            if self.is_closed:
                return None
            raise
        finally:
            if self._patience is patience:
                self._patience = None
            try:  # noqa: SIM105  # a Ctrl-C can come in any call before this one
                self._turn.release()
            except RuntimeError:
                pass
            if self.is_closed:  # by another thread, after which this one may have begun more
                self._stop(wait=False)
            elif patience.is_abandoned:
                self.release_rows()

    def _prepare(self, batch_size: int, patience: Patience, out: Any) -> Prepared | None:
        while not self.is_closed:
            self._follow_stages()
            planned = self._plan_ahead(batch_size, patience)
            if planned is None:
                continue
            if planned:
                self._submit(planned, patience)
            if not (planned and planned[0].planned.await_turn(patience)):
                self.progress.dry = self.source.is_finished and not self.is_at_end()
                break
            outcome = self._outcome(planned[0], patience)
            if isinstance(outcome.error, WorkerDied):
                self._stop(wait=True)  # the batches after it get new workers
                self._set_up()
            if isinstance(outcome.error, Abandoned):
                planned[0].promise = None
                continue
            # A thread that allocates after the call has returned would break a CUDA graph.
            for later in planned[1:] if out is not None and self._transfer else ():
                self._outcome(later, patience)
            return Prepared(planned[0], outcome)
        return None

    def is_at_end(self) -> bool:
        return self.progress.is_at_end(self.source)

    def _follow_stages(self) -> None:
        """The batches that are planned go through the new ones."""
        stages = self._settings.stages
        if stages and stage_settings(stages) != self._stage_settings:
            self._stop(wait=False)
            self._set_up()

    def _plan_ahead(self, batch_size: int, patience: Patience) -> list[Pending] | None:
        """The next batch and those after it; none at the end. None after a wait for rows."""
        source = self.source
        with source.lock:
            patience.check()
            try:
                self._top_up(batch_size)
                return list(self.progress.pending)
            except NothingToSample as error:
                lack, await_rows = error, source.watch(error)
        try:
            if await_rows(patience):
                return None
            if source.waits and source.is_finished:
                return []
            raise lack
        finally:
            del lack, await_rows  # or its traceback would keep the callers' iterator alive

    def _top_up(self, batch_size: int) -> None:
        source, progress, pending = self.source, self.progress, self.progress.pending
        if progress.era != source.era():
            self._follow_era()
        if source.uses_rows_up:
            self._take_over_rows()
        if pending and (
            pending[0].size != batch_size
            or (source.can_lapse and not all(entry.planned.renew() for entry in pending))
        ):
            self._drop_pending()
        while len(pending) <= (self._depth if batch_size == progress.batch_size else 0):
            number, cursor = progress.handed_out, progress.cursor
            if pending:
                number, cursor = pending[-1].number + 1, pending[-1].cursor
            try:
                entry = self._plan(number, cursor, batch_size)
            except NothingToSample:
                if pending:
                    return
                raise
            if entry is None:
                return
            entry.planned.keep()
            pending.append(entry)

    def _plan(self, number: int, cursor: Any, batch_size: int) -> Pending | None:
        """The first batch from ``number`` on that is this consumer's and still has rows."""
        source, progress = self.source, self.progress
        if cursor is None:
            cursor = progress.cursor = source.start(progress.seed, progress.epoch, batch_size)
        while progress.limit is None or number < progress.limit:
            step = source.advance(cursor, batch_size, progress.rank, progress.world, progress.cycle)
            if step is None:
                break
            request, cursor = step
            if number % progress.workers == progress.worker:
                try:
                    planned = source.plan(request, not progress.pending)
                    return Pending(number, cursor, batch_size, planned)
                except Overwritten:
                    if progress.is_endless(source):
                        continue  # an epoch of a set length still gets all its batches
            number += 1
        if not progress.pending:
            progress.handed_out, progress.cursor = number, cursor
        return None

    def _follow_era(self) -> None:
        """All rows were dropped or replaced, and the planned batches go with them."""
        progress, era = self.progress, self.source.era()
        if progress.limit == progress.handed_out:
            return  # the next epoch is to find it outdated, whether or not its end was asked for
        is_endless = progress.is_endless(self.source)
        if progress.era is not None and era[1] != progress.era[1] and not is_endless:
            raise RuntimeError("A checkpoint was loaded during this pass. Begin a new one.")
        self._drop_pending()
        progress.era = era
        if is_endless:  # its cursor may list rows that are gone
            progress.seed, progress.cursor = derive(progress.seed, progress.handed_out), None

    def _drop_pending(self) -> None:
        while self.progress.pending:
            (entry := self.progress.pending.pop()).planned.release()
            entry.cancel()

    def _take_over_rows(self) -> None:
        """So that a queue stays oldest first. Consumers that work side by side keep theirs."""
        (thread, is_task), is_new, self._is_new = self.consumer, self._is_new, False
        for other in self._others:
            if isinstance(other, Pass) and other is not self and other.is_idle:
                is_same = other.consumer[0] == thread and not (is_task and other.consumer[1])
                if is_new or is_same:
                    other.release_rows()

    @property
    def is_idle(self) -> bool:
        return (patience := self._patience) is None or patience.is_abandoned

    def release_rows(self) -> None:
        """Its planned batches take them again if nobody else has."""
        for entry in list(self.progress.pending):
            entry.planned.release()

    def _submit(self, planned: list[Pending], patience: Patience) -> None:
        may_hang = patience.timeout and not (self._is_bare and self.source.is_inline)
        if not (self._runs_ahead or may_hang) or planned[-1].promise is not None:
            return
        if (pool := self._settings.workers) and self._workers is None:
            self._workers = delegating.borrow(pool, self.source, self._settings.stages)
        with signals_deferred:
            for entry in planned:
                if entry.promise is None:
                    entry.promise = self._executor.submit(*self._job(entry))

    def _job(self, entry: Pending) -> tuple[Callable[[], Any], int]:
        key = self.progress.stage_key(entry.number) if self._needs_keys else 0
        if self._workers is None:
            return functools.partial(entry.planned.fetch, self._pinned), key
        seconds = self._settings.seconds
        return functools.partial(delegating.fetch, self._workers, seconds, entry.planned, key), key

    def _outcome(self, entry: Pending, patience: Patience) -> Outcome:
        """An error is the batch's own. Ctrl-C is not."""
        if (promise := entry.promise) is None:
            promise = Promise()
            try:
                promise.settle(self._executor.run(*self._job(entry)))
            except Exception as error:
                promise.settle(None, error)
            entry.promise = promise
        return patience.outcome_of(promise, "a batch to be gathered and to pass its stages")

    # Ending

    def close(self, wait: bool = True) -> None:
        """For good, from any thread. A consumer who is waiting finds the pass at its end."""
        self.is_closed = True
        if os.getpid() != self._process:  # a forked child has the object but not its threads
            return
        if (patience := self._patience) is not None:
            patience.abandon()
        # The collector can run this under the lock that the threads are waiting for.
        wait = wait and not self.source.lock.is_held_here()
        self._stop(wait)

    def __del__(self) -> None:
        """In a cycle. The collector can run anywhere, so it waits for nothing."""
        if not self.is_closed:
            self.close(wait=False)

    def _stop(self, wait: bool) -> None:
        """End the threads and workers. The planned batches stay, to be fetched again."""
        pending, pool = list(self.progress.pending), self._settings.workers
        with signals_deferred:
            for entry in pending:
                entry.cancel()
            workers, self._workers = self._workers, None
        self.release_rows()
        if workers and pool:
            wait = wait and not (pool.persists and pending)
            if is_on_a_loop() and not pool.persists:
                in_background(workers.stop)
            else:
                pool.take_back(workers)
        self._executor.close(wait)


def close_with(owner: object, running: Pass) -> Callable[[], Any]:
    """Close the pass when ``owner`` is dropped.

    The pass is held weakly, or a stage that refers to its buffer would keep that alive for ever.
    """
    weakly = weakref.ref(running)

    def close() -> None:
        if (alive := weakly()) is not None and not alive.is_closed:
            alive.close(wait=not is_on_a_loop())

    return weakref.finalize(owner, close)


class BatchIterator:
    """It does nothing until the first batch is asked for: Lightning makes some that it never uses.

    After an error it goes on. Dropping it ends its pass, so no traceback may keep it alive.
    """

    def __init__(
        self,
        begin: Callable[[], Pass],
        device: torch.device | None,
        before: Callable[[], None] | None = None,
        after: Callable[[], None] | None = None,
    ) -> None:
        self._begin, self._before, self._after = begin, before, after
        self._starting, self._is_over = threading.Lock(), False
        self._pass: Pass | None = None
        self._device = device
        self._helper: Crew | None = None  # the thread on which `async for` waits

    def begun(self) -> Pass | None:
        """None if it was closed first."""
        with self._starting:
            if self._pass is None and not self._is_over:
                self._pass = running = self._begin()
                close_with(self, running)
                if self._is_over:
                    running.close(wait=False)
        return self._pass

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            running = self.next_pass()
            taken = running.take(running.progress.batch_size) if running else None
            if taken is not None and self._after is not None:
                self._after()
        except BaseException as error:
            del self
            if isinstance(error, StopIteration):
                raise RuntimeError("A sampler, view or rule raised StopIteration.") from error
            raise
        if taken is None:
            self._end()
            raise StopIteration
        return taken[0]

    def next_pass(self) -> Pass | None:
        """The pass, unless it is known to have no batch left."""
        if (running := self._pass or self.begun()) is None or running.is_closed:
            return None
        if self._before is not None and not running.is_at_end():
            self._before()
        if running.source.has_ended and running.progress.is_endless(running.source):
            running.progress.dry = True
            return None
        return running

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        """Nothing is awaited after the hand-over, so a cancellation loses nothing."""
        patience, consumer = Patience(), (threading.get_ident(), True)
        try:
            while not self._is_over:
                if self._helper is None:
                    self._helper = Crew(1, "rbpipe-helper")
                job = Seat(self._device).call, _prepare_next, weakref.ref(self), consumer, patience
                await (promise := self._helper.submit(*job)).settled()
                if self._is_over or (prepared := promise.result()) is None:
                    break
                running = self._pass
                assert running is not None
                outcome = running.receive(prepared.outcome)
                hand_out = functools.partial(running.hand_out, prepared)
                while (is_ours := running.source.lock.attempt(hand_out)) is None:
                    await asyncio.sleep(0.001)
                if is_ours:
                    running.note_wait(patience.started)
                    return outcome.result()
        except BaseException:
            patience.abandon()
            if self._pass is not None:
                self._pass.release_rows()
            del self
            raise
        self._end()
        raise StopAsyncIteration

    def _end(self) -> None:
        if self._pass is not None and not self._pass.is_closed:
            self._pass.progress.ended = True
        self.close()

    def close(self, wait: bool = True) -> None:
        self._is_over, wait = True, wait and not is_on_a_loop()
        if self._pass is not None and not self._pass.is_closed:
            self._pass.close(wait)
        if self._helper is not None:
            self._helper.close(wait)

    async def aclose(self) -> None:
        self.close()


def _prepare_next(
    weakly: weakref.ref[BatchIterator], consumer: tuple[int, bool], patience: Patience
) -> Prepared | None:
    """While this waits, the iterator can be dropped, which ends the wait."""
    running = batches.next_pass() if (batches := weakly()) else None
    del batches
    if running is None:
        return None
    running.consumer = consumer
    return running.prepare(running.progress.batch_size, patience)
