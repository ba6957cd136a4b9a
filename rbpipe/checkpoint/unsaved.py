"""The rows that a running save has yet to read, kept as they were when it began.

The save reads one chunk at a time, oldest first, and holds the buffer's lock only for that.
Whoever is about to change a row of a chunk that it has not read, in any process, first sets that
chunk aside in a scratch file.
"""

import mmap
import os
import threading
from collections.abc import Callable
from itertools import starmap
from operator import call
from typing import IO, Any

import numpy as np

from rbpipe.atomic import Change, atomically
from rbpipe.checkpoint.chunks import Chunks, LooseChunks, RingChunks
from rbpipe.checkpoint.codec import pack, unpack
from rbpipe.state.store import Store
from rbpipe.storage.counters import SAVER, SAVES
from rbpipe.storage.table import Table
from rbpipe.system import claim_blocks, is_alive, this_process

# A chunk's entry is where it lies in the file, and its size or one of these.
_AT, _SIZE = range(2)
_UNREAD, _READ, _LOST = 0, -1, -2
_SECONDS_BETWEEN_LOOKS = 0.01


def _read(file: IO[bytes], at: int, size: int) -> bytes:
    """By a mapping, since other threads and processes move the file's position."""
    skip = at % mmap.ALLOCATIONGRANULARITY
    with mmap.mmap(file.fileno(), skip + size, offset=at - skip) as region:
        return region[skip:]


def _append(file: IO[bytes], content: bytes) -> int:
    """Returns where. One compiled call, so that no signal handler can append in between."""
    at, size = tuple(starmap(call, [(file.seek, 0, os.SEEK_END), (file.write, content)]))
    if size < len(content):
        raise OSError(0, "The disk is full")
    return int(at)


class _Shelf:
    """One save's file: its count of chunks, their entries, and which rows each has."""

    def __init__(self, file: IO[bytes], save: int) -> None:
        self.file, self.save = file, save
        count = int.from_bytes(_read(file, 0, 8), "little")
        region = mmap.mmap(file.fileno(), 16 * (count + 1))
        self.entries = np.ndarray((count, 2), np.int64, region, offset=16)
        self.bare_size = int.from_bytes(region[8:16], "little")
        is_ring, fields = unpack(_read(file, len(region), self.bare_size - len(region)))
        self.chunks: Chunks = (RingChunks if is_ring else LooseChunks)(*fields)
        self.fault: Exception | None = None

    @staticmethod
    def lay_out(file: IO[bytes], chunks: Chunks) -> None:
        count, described = len(chunks.names()), pack([type(chunks) is RingChunks, list(chunks)])
        file.truncate(0)
        _append(file, np.array([count, 16 * (count + 1) + len(described)], "<i8").tobytes())
        claim_blocks(file, 16, 16 * count)
        _append(file, described)

    def set_aside(self, table: Table, numbers: np.ndarray) -> None:
        """If that fails, it is the save that fails, and not the change."""
        for number in numbers.tolist():
            if self.entries[number, _SIZE] != _UNREAD:
                continue
            try:
                content = pack(self.chunks.export(table, number), "rows")
                self.entries[number] = _append(self.file, content), len(content)
            except (OSError, TypeError) as error:
                if isinstance(error, OSError) and error.errno is None:  # a signal handler's
                    raise
                self.fault, self.entries[:, _SIZE] = error, _LOST


class Unsaved:
    """Serves one save at a time. The caller holds the store's lock."""

    def __init__(self) -> None:
        self._shelf: _Shelf | None = None
        self._thread: int | None = None  # that waits for the latest save of this process

    def __reduce__(self) -> tuple[Any, ...]:
        return Unsaved, ()

    def _running(self, table: Table) -> _Shelf | None:
        arena = table.directory.arena
        saver, save = arena.counters[SAVER], arena.counters[SAVES]
        if saver and not arena.shared and saver != this_process():  # this is a copy
            saver = arena.counters[SAVER] = 0
        shelf = self._shelf if saver else None
        if saver and arena.shared and (shelf is None or shelf.save != save):
            shelf = _Shelf(arena.file_for_saves(), save)
        self._shelf = shelf
        return shelf

    def is_busy(self, table: Table) -> bool:
        counters = table.directory.arena.counters
        if self._running(table) is not None and not is_alive(counters[SAVER]):
            counters[SAVER] = 0
        return bool(counters[SAVER])

    def is_of_this_thread(self, table: Table) -> bool:
        is_here = table.directory.arena.counters[SAVER] == this_process()
        return is_here and self._thread == threading.get_ident()

    def keep(self, table: Table, ids: np.ndarray | None) -> None:
        """These rows are about to change or leave; with None, all of them."""
        if (shelf := self._running(table)) is None:
            return
        numbers = np.arange(len(shelf.entries)) if ids is None else shelf.chunks.having(ids)
        numbers = numbers[shelf.entries[numbers, _SIZE] == _UNREAD]
        if len(numbers) and self.is_busy(table):
            shelf.set_aside(table, numbers)

    def begin(
        self, store: Store, chunks: Chunks, ending: Change, in_background: bool
    ) -> Callable[[int], bytes]:
        """Returns what gives each chunk, once and to any thread. ``ending`` ends the save."""
        arena = store.laid_out().table.directory.arena
        counters, file = arena.counters, arena.file_for_saves()
        _Shelf.lay_out(file, chunks)
        shelf = _Shelf(file, counters[SAVES] + 1)

        def give_back_space() -> None:
            if not (store.closed or counters[SAVER]) and counters[SAVES] == shelf.save:
                self._shelf = None
                if arena.shared:  # other files go with their last user
                    file.truncate(shelf.bare_size)

        def register(change: Change) -> None:
            thread = None if in_background else threading.get_ident()
            change.assign(self, _shelf=shelf, _thread=thread)
            change.put(counters, SAVES, shelf.save)
            change.put(counters, SAVER, this_process())
            change.call(ending.append, (counters.__setitem__, SAVER, 0))

        ending.afterwards(lambda: store.hold_within(10 * _SECONDS_BETWEEN_LOOKS, give_back_space))
        atomically(register)
        return lambda number: _fetch(store, shelf, number)


def _fetch(store: Store, shelf: _Shelf, number: int) -> bytes:
    def read_now() -> bytes | None:
        if shelf.entries[number, _SIZE] != _UNREAD:
            return None
        content = pack(shelf.chunks.export(store.laid_out().table, number), "rows")
        shelf.entries[number, _SIZE] = _READ
        return content

    # Whoever holds the lock may be waiting for this save, having set everything aside for it.
    while (size := shelf.entries.item(number, _SIZE)) == _UNREAD:
        if (content := store.hold_within(_SECONDS_BETWEEN_LOOKS, read_now)) is not None:
            return content
    if size != _LOST:
        return _read(shelf.file, shelf.entries.item(number, _AT), size)
    if isinstance(shelf.fault, TypeError):
        raise shelf.fault
    raise RuntimeError(
        "The rows that were overwritten during this save found no room in a scratch file. Any "
        "earlier checkpoint is intact. Free some space, or set TMPDIR to a larger disk."
    ) from shelf.fault
