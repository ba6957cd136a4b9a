"""Which planned batch, in which process, has reserved which rows."""

import numpy as np

from rbpipe.native import kernel
from rbpipe.storage.arena import Directory
from rbpipe.system import this_process

# An entry is free if its lease is 0. Its row is then -1.
LEASE, PROCESS, LEASED_ROW = range(3)
EVERY_LEASE = -1


@kernel
def _count(entries: np.ndarray, lease: int) -> int:
    return (entries[LEASE] == lease).sum()


@kernel
def _add(entries: np.ndarray, lease: int, process: int, ids: np.ndarray) -> None:
    entry = 0
    for row in ids:
        while entries[LEASE, entry]:
            entry += 1
        entries[PROCESS, entry] = process
        entries[LEASE, entry] = lease
        entries[LEASED_ROW, entry] = row


@kernel
def _end(entries: np.ndarray, lease: int) -> None:
    for entry in range(entries.shape[1]):
        if lease in (entries[LEASE, entry], EVERY_LEASE):
            entries[LEASED_ROW, entry] = -1
            entries[LEASE, entry] = 0


@kernel
def _list_holders(entries: np.ndarray, holders: np.ndarray) -> int:
    """A lease whose entries do not lie together comes more than once."""
    found = 0
    for entry in range(entries.shape[1]):
        lease = entries[LEASE, entry]
        if lease and (not found or holders[found - 1, 0] != lease):
            holders[found, 0], holders[found, 1] = lease, entries[PROCESS, entry]
            found += 1
    return found


class Leases:
    """The caller holds the lock, and reviews the rows whose entries change."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        directory.array("leases", (3, 0), np.int64)

    @property
    def entries(self) -> np.ndarray:
        return self._directory.arrays["leases"]

    def has(self, lease: int) -> bool:
        return bool(_count(self.entries, lease))

    def holders(self) -> dict[int, int]:
        """Each lease's process."""
        holders = np.empty((self.entries.shape[1], 2), np.int64)
        return dict(holders[: _list_holders(self.entries, holders)].tolist())

    def rows_of(self, lease: int) -> np.ndarray:
        leases, rows = self.entries[LEASE], self.entries[LEASED_ROW]
        return rows[rows >= 0 if lease == EVERY_LEASE else (leases == lease) & (rows >= 0)]

    def add(self, lease: int, ids: np.ndarray) -> None:
        if (lacking := len(ids) - _count(self.entries, 0)) > 0:
            old = self.entries
            entries = self._directory.allocate((3, 2 * (old.shape[1] + lacking)), np.int64)
            entries[LEASED_ROW] = -1
            entries[:, : old.shape[1]] = old
            self._directory.replace(leases=entries)
        _add(self.entries, lease, this_process(), ids)

    def end(self, lease: int) -> None:
        _end(self.entries, lease)
