"""Which planned batch, in which process, has reserved which rows."""

import random
import time
import weakref

import numpy as np

from rbpipe.storage.arena import Directory
from rbpipe.system import is_alive, this_process

NO_ROWS = np.zeros(0, np.int64)
UNLIMITED = 1 << 62
EVERY_LEASE = -1
_LEASE, _PROCESS, _ROW = range(3)  # an entry is free if its lease is 0, and its row is then -1
_SECONDS_BETWEEN_ROLL_CALLS = 0.05
_names = random.SystemRandom()
_claims: "weakref.WeakValueDictionary[int, Claim]" = weakref.WeakValueDictionary()


class Claim:
    """What a planned batch needs in order to be handed out. Its lease lasts while it is kept."""

    def __init__(self, row_version: int, ids: np.ndarray = NO_ROWS, last_version: int = UNLIMITED):
        self.row_version, self.ids, self.last_version = row_version, ids, last_version
        self.lease = _names.getrandbits(62) + 1

    def keep(self) -> None:
        _claims[self.lease] = self

    def abandon(self) -> None:
        _claims.pop(self.lease, None)


class Leases:
    """The caller holds the lock, and reviews the rows whose entries change."""

    def __init__(self, directory: Directory) -> None:
        self._directory, self._next_roll_call = directory, 0.0
        directory.array("leases", (3, 0), np.int64)

    @property
    def _entries(self) -> np.ndarray:
        return self._directory.arrays["leases"]

    @property
    def rows(self) -> np.ndarray:
        return self._entries[_ROW]

    def __contains__(self, lease: int) -> bool:
        return bool(np.count_nonzero(self._of(lease)))

    def _of(self, lease: int) -> np.ndarray:
        return (
            self._entries[_LEASE] != 0 if lease == EVERY_LEASE else self._entries[_LEASE] == lease
        )

    def add(self, lease: int, ids: np.ndarray) -> None:
        if (lacking := len(ids) - np.count_nonzero(self._of(0))) > 0:
            old = self._entries
            entries = self._directory.allocate((3, 2 * (old.shape[1] + lacking)), np.int64)
            entries[_ROW] = -1
            entries[:, : old.shape[1]] = old
            self._directory.replace(leases=entries)
        entries, free = self._entries, self._of(0).nonzero()[0][: len(ids)]
        entries[_PROCESS, free] = this_process()  # first, so that a kill leaves none unowned
        entries[_LEASE, free] = lease
        entries[_ROW, free] = ids

    def end(self, lease: int) -> np.ndarray:
        """Returns its rows."""
        entries, own = self._entries, self._of(lease).nonzero()[0]
        ids = entries[_ROW, own]
        entries[_ROW, own] = -1
        entries[_LEASE, own] = 0
        return ids

    def abandoned(self) -> list[int]:
        """Those whose batches were dropped, or whose process has died."""
        leases, own = self._entries[_LEASE], this_process()
        if not np.count_nonzero(leases):
            return []
        is_first = leases != 0
        is_first[1:] &= leases[1:] != leases[:-1]
        holders = dict(self._entries[:_ROW, is_first].T.tolist())
        gone = set(holders.values()) - {own}
        if gone and self._directory.arena.shared:
            is_due = time.monotonic() >= self._next_roll_call
            gone = {process for process in gone if is_due and not is_alive(process)}
            if is_due:
                self._next_roll_call = time.monotonic() + _SECONDS_BETWEEN_ROLL_CALLS
        return [
            lease
            for lease, process in holders.items()
            if process in gone or (process == own and lease not in _claims)
        ]
