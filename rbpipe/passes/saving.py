"""Writing a source's checkpoint while its rows go on changing, on this thread or on another."""

import atexit
import contextlib
import os
import sys
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import Any

from rbpipe.checkpoint import folder
from rbpipe.checkpoint.codec import packed_now
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.lock import signals_deferred
from rbpipe.passes.source import Source
from rbpipe.paths import Place
from rbpipe.store.store import between_saves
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
    """One process's saves of a source. Each first waits for the one in the background."""

    def __init__(self, source: Source) -> None:
        self._source = source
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
        parts: Callable[[Unsaved], Parts],
        earlier: Place | None,
        wait: bool,
    ) -> Future[None] | None:
        """``parts`` is called under the lock. Without ``wait``, it returns a future."""
        source, path = self._source, path.absolute()  # the working folder may change
        if not source.lock.is_held_here():
            self.await_background()
        self.raise_unheard_failure()
        unsaved = Unsaved(source.stores)
        with contextlib.ExitStack() as deferral, contextlib.ExitStack() as reading:
            with between_saves(source.stores), source.lock:
                deferral.enter_context(signals_deferred)
                reading.callback(unsaved.close)
                stats = source.stats()
                rest = [(name, packed_now(value, name)) for name, value in parts(unsaved)]
            nbytes = int(stats["bytes"] * stats["rows"] / stats["capacity"])
            write = partial(folder.save, path, chain(unsaved.parts(), rest), nbytes, earlier)
            return write() if wait else self._start(write, reading.pop_all())

    def _start(self, write: Callable[[], None], reading: contextlib.ExitStack) -> Future[None]:
        done, future = Promise(), _Saving()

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
        return future


class LateState(Mapping[str, Any]):
    """A state that is made when it is first read, pickled or copied."""

    def __init__(self, make: Callable[[], dict[str, Any]]) -> None:
        self._state: Callable[[], dict[str, Any]] | dict[str, Any] = make

    def read(self) -> dict[str, Any]:
        if callable(state := self._state):
            state = self._state = state()
        return state

    def __getitem__(self, name: str) -> Any:
        return self.read()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.read())

    def __len__(self) -> int:
        return len(self.read())

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        """As the one mapping that ``weights_only`` lets a pickle call."""
        return OrderedDict, (), None, None, iter(self.items())
