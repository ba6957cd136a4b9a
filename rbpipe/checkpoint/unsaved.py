"""The rows and priorities that a running save has yet to read, kept as they were when it began.

The save reads one piece at a time, and holds the buffer's lock only for that. Whoever is about to
change something that it has not read, in any process, first puts that on the save's shelf.
"""

import contextlib
from typing import Any, TypeAlias

import numpy as np

from rbpipe.checkpoint.shelf import SLOTS_PER_PIECE, Contents, Shelf
from rbpipe.sampling.planner import Planner
from rbpipe.state.store import Store
from rbpipe.storage.counters import SAVER, SAVES
from rbpipe.system import is_alive, this_process

_SECONDS_BETWEEN_LOOKS = 0.01


# Lets a save read the buffer as it is now, after the lock has been given up, until it is closed.
Loan: TypeAlias = contextlib.ExitStack


class Borrowed:
    """Gives each piece once, to a thread that need not hold the lock."""

    def __init__(self, store: Store, shelf: Shelf, slots: int) -> None:
        self._store, self._shelf, self._slots = store, shelf, slots

    def piece(self, number: int) -> bytes:
        def take() -> bytes | None:
            planner = self._store.planner  # a store that was closed has set everything aside
            if planner is None:
                return None
            counters = planner.table.directory.arena.counters
            if (counters[SAVER], counters[SAVES]) != (this_process(), self._shelf.save):
                raise RuntimeError(
                    "Another process took this one for dead, and has not kept the rows for its "
                    "save. A shared buffer's processes must see one another's process ids."
                )
            return self._shelf.take(planner, number)

        # Whoever holds the lock may be waiting for this save, having set everything aside for it.
        while (content := self._shelf.set_aside_content(number)) is None:
            if content := self._store.hold_within(_SECONDS_BETWEEN_LOOKS, take):
                break
        return content

    def priorities_by_slot(self) -> np.ndarray:
        by_slot = np.empty(self._slots)
        for number, piece in enumerate(self._shelf.of_priorities):
            by_slot[number * SLOTS_PER_PIECE :][:SLOTS_PER_PIECE] = np.frombuffer(self.piece(piece))
        self._shelf.restore_priorities(by_slot)
        return by_slot


class Unsaved:
    """Serves one save at a time. The caller holds the store's lock."""

    def __init__(self) -> None:
        self._shelf: Shelf | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Unsaved, ()

    def _running(self, planner: Planner) -> Shelf | None:
        arena = planner.table.directory.arena
        saver, save = arena.counters[SAVER], arena.counters[SAVES]
        is_copy = not arena.shared and (saver != this_process() or self._shelf is None)
        if saver and is_copy:
            saver = arena.counters[SAVER] = 0
        shelf = self._shelf if saver else None
        if saver and arena.shared and (shelf is None or shelf.save != save):
            shelf = Shelf(arena.file_for_saves(), save)
        self._shelf = shelf
        return shelf

    def is_busy(self, planner: Planner) -> bool:
        counters = planner.table.directory.arena.counters
        is_anothers = counters[SAVER] != this_process()
        if self._running(planner) is not None and is_anothers and not is_alive(counters[SAVER]):
            counters[SAVER] = 0
        return bool(counters[SAVER])

    def keep(self, planner: Planner, ids: np.ndarray | None) -> None:
        if (shelf := self._running(planner)) is not None:
            pieces = shelf.unread(None if ids is None else shelf.chunks.having(ids))
            if len(pieces) and self.is_busy(planner):
                shelf.set_aside(planner, pieces)

    def keep_priorities(self, planner: Planner, slots: np.ndarray) -> None:
        shelf, tree = self._running(planner), planner.tree
        if shelf and tree and shelf.wants_priorities and len(slots) and self.is_busy(planner):
            shelf.note_priorities(slots, tree.by_slot[slots])

    def begin(self, store: Store, contents: Contents, loan: Loan) -> Borrowed:
        arena = store.laid_out().table.directory.arena
        counters = arena.counters
        shelf = Shelf.new(arena.file_for_saves(), counters[SAVES] + 1, contents)

        def give_back_space() -> None:
            if not (store.closed or counters[SAVER]) and counters[SAVES] == shelf.save:
                self._shelf = None
                if arena.shared:  # other files go with their last user
                    shelf.clear()

        self._shelf, counters[SAVES], counters[SAVER] = shelf, shelf.save, this_process()
        loan.callback(store.hold_within, 10 * _SECONDS_BETWEEN_LOOKS, give_back_space)
        loan.callback(counters.__setitem__, SAVER, 0)
        return Borrowed(store, shelf, contents.slots)
