"""The rows that a running save has yet to read.

A save marks their cells, and then reads a chunk at a time, holding the buffer's lock only for that.
A write that would change a marked cell, in any process, waits. It names the cell, whose chunk is
then read next.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from rbpipe.checkpoint import saved_priorities
from rbpipe.checkpoint.chunks import Chunks
from rbpipe.checkpoint.codec import Later, packed_now
from rbpipe.kernels.counters import SAVER, WANTED
from rbpipe.store.store import Store
from rbpipe.system import this_process


class _OfStore:
    def __init__(self, store: Store, chunks: Chunks, prefix: str) -> None:
        self.store, self._chunks = store, chunks
        self.names = dict(enumerate(prefix + name for name in chunks.names()))  # those unread
        self._in_order = iter(range(len(self.names)))
        chunks.mark(store.laid_out().table.unsaved)
        store.counters[SAVER], store.counters[WANTED] = this_process(), 0
        store.watchers.watch_appends()

    def read_next(self) -> tuple[str, Later]:
        store, counters = self.store, self.store.counters
        with store.lock:
            if counters[SAVER] != this_process():
                raise RuntimeError(
                    "Another process took this one for dead, and has not kept the rows for its "
                    "save. A shared buffer's processes must see one another's process ids."
                )
            table, wanted, counters[WANTED] = store.laid_out().table, counters[WANTED], 0
            number = self._chunks.having(table.timeline.last_in(wanted - 1)) if wanted else -1
            while number not in self.names:
                number = next(self._in_order)
            content = packed_now(self._chunks.export(table, number), "rows")
            table.unsaved[table.timeline.cells_of(self._chunks.ids_of(table, number))] = False
            store.waiters.wake()
            return self.names.pop(number), content

    def end(self) -> None:
        if self.store.counters[SAVER] == this_process():
            self.store.counters[SAVER] = 0
        self.store.waiters.wake()


class Unsaved:
    """Of one save, which may be of a mixture's several stores."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores: list[_OfStore] = []
        self.room_for_priorities = {
            planner.tree: saved_priorities.room_for(planner.tree, planner.table.timeline)
            for store in stores
            if (planner := store.planner) and planner.tree and planner.tree.has_priorities
        }

    def add(self, store: Store, chunks: Chunks, prefix: str) -> None:
        """The caller holds the lock, between saves."""
        if chunks.names():
            self._stores.append(_OfStore(store, chunks, prefix))

    def parts(self) -> Iterator[tuple[str, Any]]:
        while self._stores:
            rows = max(self._stores, key=lambda rows: bool(rows.store.counters[WANTED]))
            part = rows.read_next()
            if not rows.names:
                self._stores.remove(rows)
                rows.end()
            yield part

    def close(self) -> None:
        while self._stores:
            self._stores.pop().end()
