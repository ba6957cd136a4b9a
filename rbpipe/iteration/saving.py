"""Writing a feed's checkpoint while its rows go on changing, on this thread or on another."""

import atexit
import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import Any

from rbpipe.checkpoint import folder
from rbpipe.checkpoint.codec import packed_now
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.iteration.feed import Feed
from rbpipe.lock import signals_deferred
from rbpipe.paths import Place
from rbpipe.threads import Promise, Thread

Parts = Iterable[tuple[str, Any]]
_unheard: dict["_Saving", BaseException] = {}  # failures that nobody has been told of


class _Saving(Future[None]):
    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unheard.pop(self, None)
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()


class _FailingExit:
    """An exit handler cannot set the status. This is freed once all of them have run."""

    def __del__(self, end: Callable[[int], Any] = os._exit) -> None:
        end(1)


@atexit.register
def _fail_if_a_save_did() -> None:
    for error in _unheard.values():
        traceback.print_exception(error)
    if _unheard:
        sys.failed_save = _FailingExit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unheard.clear)


class Saves:
    """One process's saves of a feed. Each first waits for the one in the background."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._saver = feed, feed.saver
        self._background: tuple[Promise, _Saving] | None = None

    def await_background(self) -> None:
        if self._background is not None:
            self._background[0].wait()

    def raise_unheard_failure(self) -> None:
        if self._background is not None and (error := _unheard.pop(self._background[1], None)):
            raise error

    def save(
        self,
        path: Place,
        parts: Callable[[Unsaved | None], Parts],
        earlier: Place | None,
        wait: bool,
    ) -> Future[None] | None:
        """``parts`` is called under the lock. Without ``wait``, it returns a future."""
        saver, path = self._saver, path.absolute()  # the working folder may change
        if not saver.is_held_here():
            self.await_background()
        self.raise_unheard_failure()
        future, unsaved, write = None if wait else _Saving(), saver.unsaved(), None
        with contextlib.ExitStack() as deferral, contextlib.ExitStack() as reading:
            with saver.between_saves():
                deferral.enter_context(signals_deferred)
                stats = self._feed.stats()
                nbytes = int(stats["bytes"] * stats["rows"] / stats["capacity"])
                if unsaved is not None:
                    reading.callback(unsaved.close)
                    rest = [(name, packed_now(value, name)) for name, value in parts(unsaved)]
                    write = partial(
                        folder.save, path, chain(unsaved.parts(), rest), nbytes, earlier
                    )
                else:
                    folder.save(path, parts(None), nbytes, earlier)
            if write is not None and future is not None:
                self._start(write, reading.pop_all(), future)
                return future
            if write is not None:
                write()
        if future is not None:
            future.set_result(None)
        return future

    def _start(
        self, write: Callable[[], None], reading: contextlib.ExitStack, future: _Saving
    ) -> None:
        done = Promise()

        # `done` comes first, since a handler that waits for it may have interrupted the future.
        def run() -> None:
            try:
                with reading:
                    write()
            except BaseException as error:
                error.add_note("This is from a save in the background.")
                _unheard[future] = error
                try:
                    warnings.warn(f"A save in the background failed: {error}", stacklevel=1)
                finally:
                    done.settle(None)
                    future.set_exception(error)
            else:
                done.settle(None)
                future.set_result(None)

        future.set_running_or_notify_cancel()
        Thread("rbpipe-save", run, daemon=False)
        self._background = done, future
