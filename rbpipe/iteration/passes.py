"""One pass over a feed: planning ahead, running the pipeline, and counting what was handed out."""

import functools
import operator
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any

from rbpipe.batch import loadable
from rbpipe.iteration.delegating import Delegates
from rbpipe.iteration.feed import Feed, Patience, Ticket
from rbpipe.iteration.outputs import copy_into
from rbpipe.iteration.progress import Pending, Progress, Settings
from rbpipe.kernels.random import derive
from rbpipe.lock import signals_deferred
from rbpipe.pipeline.engine import Pipeline
from rbpipe.pipeline.stage import Stage, stage_settings
from rbpipe.pipeline.transfer import Transfer
from rbpipe.sampling.plans import Lapsed, NothingToSample, Overwritten
from rbpipe.store.limiter import WaitTimeout

END = object()


class Pass:
    """Hands out a ``Progress``'s batches. Threads and workers start when one is first needed."""

    def __init__(self, feed: Feed, progress: Progress, settings: Settings) -> None:
        self.feed, self.progress, self._settings = feed, progress, settings
        self._turns: Any = threading.RLock()  # it is held while waiting, so signals get through
        self._closed, self.stage_settings = False, stage_settings(settings.stages)
        self.on_consumers_thread: Callable[..., bool] = operator.call  # if that is another
        self._of_own_size: Pending | None = None  # the batch that is being taken, if it has one
        self._delegates = Delegates(feed, settings) if settings.workers else None
        # Stages that work on a device storage's batches need the hand-over between streams too.
        device = settings.device or (feed.on_device if settings.stages else None)
        moves = device is not None or (settings.pin_memory and not feed.on_device)
        self._transfer = Transfer(device) if moves else None
        self._pinned = self._transfer is not None and self._transfer.pins and not settings.stages
        stages = () if settings.workers else settings.stages
        if self._transfer is not None:
            stages += (Stage(self._transfer.transfer),)
        jobs = (settings.workers, "worker") if settings.workers else (1, "gather")
        self._pipeline = Pipeline(stages, settings.seconds, *jobs)
        self._bare = not stages and not settings.workers
        waits = settings.prefetch or settings.workers or feed.gate.limits
        self._direct = not (waits or self._pinned or feed.can_lapse)
        if progress.era is None:
            progress.era = feed.era()
        for entry in progress.pending:
            entry.future = None  # of an earlier pass, whose end was interrupted

    def take(
        self, batch_size: int, timeout: float | None = None, endless: bool = False, out: Any = None
    ) -> Any:
        """The next ``(batch, ticket)``, or ``END``. With ``endless``, it outlasts ``finish()``."""
        feed, progress, started = self.feed, self.progress, time.monotonic()
        if self._turns._is_owned():  # noqa: SLF001
            raise RuntimeError(
                "A stage or a signal handler asked for a batch while this thread was waiting for "
                "one from the same pass. Sample in the loop itself."
            )
        if not endless and (progress.cycle or not feed.schedule.exhausts) and feed.gate.ended:
            progress.dry = True
            return END
        if self._direct and timeout is None and out is None and not progress.pending:
            with self._turns:
                taken = self._take_now(batch_size)
        else:
            taken = self._await_batch(batch_size, Patience(timeout, started, self._is_closed), out)
        self._settings.seconds[""] += time.monotonic() - started
        return taken

    def _await_batch(self, batch_size: int, patience: Patience, out: Any) -> Any:
        seconds = -1 if patience.timeout is None else patience.timeout
        try:
            if not self._turns.acquire(timeout=seconds):
                raise WaitTimeout("Timed out waiting for another thread's batch.")
            taken = self._take_in_turn(batch_size, patience, out)
            self._turns.release()
        except BaseException:  # a Ctrl-C can come just before or after either call
            if self._turns._is_owned():  # noqa: SLF001
                self._turns.release()
            raise
        if taken is END:
            self.progress.dry = self.feed.gate.finished and not self.progress.finished(self.feed)
        return taken

    def _is_closed(self) -> bool:
        return self._closed

    def _plan(
        self, number: int, cursor: Any, batch_size: int, ahead: bool, hand_over: bool = False
    ) -> Any:
        """The first batch from ``number`` on that is this consumer's and still has rows, or None.

        It comes as ``Pending``, or with ``hand_over`` as a ticket that is counted already.
        """
        feed, progress = self.feed, self.progress
        if cursor is None:
            cursor = feed.schedule.begin(progress.seed, progress.epoch, batch_size)
            progress.cursor = cursor
        while progress.limit is None or number < progress.limit:
            step = feed.schedule.advance(
                cursor, batch_size, progress.rank, progress.world, progress.cycle
            )
            if step is None:
                break
            request, cursor = step
            if number % progress.workers == progress.worker:
                try:
                    if hand_over:
                        move_on = functools.partial(self._move_to, number + 1, cursor)
                        return feed.take(request, move_on)
                    if number > progress.handed_out and progress.pending:
                        return Pending(number, cursor, feed.draw_later(request))
                    return Pending(number, cursor, feed.draw(request, ahead))
                except Overwritten:
                    if progress.cycle or not feed.schedule.exhausts:
                        continue  # an epoch of a set length still gets all its batches
            number += 1
        if not progress.pending:
            self._move_to(number, cursor)
        return None

    def _follow_era(self) -> None:
        """All rows were dropped or replaced, and the planned batches go with them."""
        progress, era = self.progress, self.feed.era()
        if progress.limit == progress.handed_out:
            return  # the next epoch is to find it outdated, whether or not its end was asked for
        replaced = progress.era is not None and era[1] != progress.era[1]
        if replaced and self.feed.schedule.exhausts and not progress.cycle:
            raise RuntimeError("A checkpoint was loaded during this pass. Begin a new one.")
        self._drop_pending()
        with signals_deferred:
            progress.era = era
            if progress.cycle or not self.feed.schedule.exhausts:
                # Its cursor may list rows that are gone.
                progress.seed, progress.cursor = derive(progress.seed, progress.handed_out), None

    def _drop_pending(self) -> None:
        while self.progress.pending:
            self.feed.release((entry := self.progress.pending.pop()).ticket)
            if entry.future is not None:
                entry.future.cancel()

    def _move_to(self, handed_out: int, cursor: Any) -> None:
        self.progress.handed_out, self.progress.cursor = handed_out, cursor

    def _move_past(self, entry: Pending) -> None:
        self._move_to(entry.number + 1, entry.cursor)
        if (pending := self.progress.pending) and pending[0] is entry:
            pending.popleft()
        else:  # it had a size of its own, and those planned no longer follow it
            pending.clear()

    def _past(self, entry: Pending) -> Callable[[], None]:
        return functools.partial(self._move_past, entry)

    def _take_now(self, batch_size: int) -> Any:
        feed, progress = self.feed, self.progress
        if progress.era != feed.era():
            self._follow_era()
        if self._bare:
            ticket = self._plan(progress.handed_out, progress.cursor, batch_size, False, True)
            return END if ticket is None else (ticket.fetch(), ticket)
        entry = self._plan(progress.handed_out, progress.cursor, batch_size, False)
        if entry is None:
            return END
        try:
            batch = self._fetch(entry, None)
        except BaseException:
            self.stop()
            raise
        feed.gate.hand_over(entry.ticket, self._past(entry))
        return batch, entry.ticket

    def _take_in_turn(self, batch_size: int, patience: Patience, out: Any) -> Any:
        try:
            taken = self._take_queued(batch_size, patience, out)
            if self._closed:  # by another thread, after which this one may have started some anew
                self.stop(wait=False)
            return taken
        except WaitTimeout:
            raise
        except BaseException:
            self.stop()  # the traceback keeps this pass alive; a later call starts it again
            raise
        finally:
            if self._of_own_size is not None:
                self.feed.release(self._of_own_size.ticket)
                self._of_own_size = None

    def _receive(self, batch: Any) -> Any:
        if self._transfer is not None:
            batch = self._transfer.receive(batch)
        return loadable(batch) if self._settings.stages else batch

    def _take_queued(self, batch_size: int, patience: Patience, out: Any) -> Any:
        feed, progress = self.feed, self.progress
        while True:
            if self._closed or (feed.gate.limits and not feed.gate.await_turn(None, patience)):
                return END
            if progress.era != feed.era():
                self._follow_era()
            written = feed.gate.totals()[0]
            try:
                with signals_deferred:  # or only a traceback might know of reserved rows
                    planned = self._plan_ahead(batch_size)
            except NothingToSample as error:
                if feed.gate.await_rows(patience, written, error):
                    continue
                if feed.gate.limits and feed.gate.finished:
                    return END
                raise
            if not planned:
                return END
            entry = planned[0]
            self._submit(planned)
            if self._closed:
                return END
            if feed.gate.limits and not feed.gate.await_turn(entry.ticket, patience):
                return END
            try:
                batch = self._fetch(entry, out)
                if self._closed and feed.uses_rows_up:  # nobody would get them
                    return END
                hand_over = functools.partial(self.on_consumers_thread, feed.gate.hand_over)
                while not hand_over(entry.ticket, self._past(entry)):
                    # Another consumer was quicker.
                    if not feed.gate.await_turn(entry.ticket, patience):
                        return END
                return batch, entry.ticket
            except Overwritten:
                continue
            except Lapsed:
                feed.release(entry.ticket)
                self._drop_pending()
            except CancelledError:
                if self._closed:
                    return END
                raise

    def _plan_ahead(self, batch_size: int) -> Sequence[Pending]:
        """The next batch, and as many after it as can be prefetched."""
        progress, pending = self.progress, self.progress.pending
        if self.feed.can_lapse and pending:
            tickets = [entry.ticket for entry in pending]
            if batch_size != progress.batch_size or not self.feed.renew(tickets):
                self._drop_pending()
        if batch_size != progress.batch_size:
            self._of_own_size = self._plan(progress.handed_out, progress.cursor, batch_size, True)
            return [] if self._of_own_size is None else [self._of_own_size]
        while len(pending) <= self._settings.prefetch:
            after = (
                (pending[-1].number + 1, pending[-1].cursor)
                if pending
                else (progress.handed_out, progress.cursor)
            )
            try:
                entry = self._plan(*after, batch_size, True)
            except NothingToSample:
                if not pending:
                    raise
                break
            if entry is None:
                break
            pending.append(entry)
        return pending

    def _submit(self, planned: Sequence[Pending]) -> None:
        if self._delegates is not None:
            self._delegates.start(self.progress)
        elif not self._settings.prefetch or (self._bare and self.feed.on_device):
            return
        for entry in planned:
            if entry.future is None:
                key = 0 if self._bare else self.progress.stage_key(entry.number)
                entry.future = self._pipeline.submit(self._job(entry.ticket, key), key)

    def _job(self, ticket: Ticket, key: int) -> Any:
        in_worker = self._delegates and self._delegates.job(ticket, key)
        return in_worker or functools.partial(ticket.fetch, self._pinned)

    def _fetch(self, entry: Pending, out: Any) -> Any:
        """Wait for the batch. Its own error uses up its place in the pass; Ctrl-C does not."""
        try:
            if entry.future is not None:
                batch = entry.future.result()
            elif self._bare:
                batch = entry.ticket.fetch()
            else:
                key = self.progress.stage_key(entry.number)
                batch = self._pipeline.run(self._job(entry.ticket, key), key)
        except (CancelledError, Lapsed):
            raise
        except Exception:
            if not self.feed.gate.hand_over(entry.ticket, self._past(entry)):
                with signals_deferred:
                    self._move_past(entry)
            raise
        batch = batch if self._bare else self._receive(batch)
        return batch if out is None else copy_into(out, batch)

    def stop(self, wait: bool = True) -> None:
        """End the threads and workers. The planned batches stay, to be fetched again."""
        for entry in list(self.progress.pending):
            self.feed.release(entry.ticket)
            future, entry.future = entry.future, None
            if future is not None:
                future.cancel()
        if self._delegates is not None:
            self._delegates.stop()
        # The collector can run this under the lock that those threads are waiting for.
        self._pipeline.stop(wait and not self.feed.saver.is_held_here())

    def close(self, wait: bool = True) -> None:
        """Stop for good, from any thread. A consumer who is waiting gets ``END``."""
        self._closed = True
        self.feed.gate.wake()
        if self._delegates is not None and self._delegates.keep_for_next_pass():
            wait = wait and not self.progress.pending
        self.stop(wait)
