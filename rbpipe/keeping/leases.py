"""Which planned batch, in which process, has reserved which rows."""

import functools
import os

import numpy as np
import psutil

from rbpipe.atomic import Change
from rbpipe.storage.arena import Directory

# An entry is free if its lease is 0. Its row is then -1.
LEASE, PROCESS, LEASED_ROW = range(3)
_PID_BITS = 32


def _token_of(pid: int) -> int:
    """With its start time, since the system uses a dead process's number again. 0 if it is dead."""
    try:
        process = psutil.Process(pid)
        is_dead = process.status() == psutil.STATUS_ZOMBIE
        return 0 if is_dead else (int(process.create_time()) % (1 << 30) << _PID_BITS) + pid
    except psutil.NoSuchProcess:
        return 0


_own_token = functools.cache(_token_of)


def this_process() -> int:
    return _own_token(os.getpid())


def is_alive(token: int) -> bool:
    return _token_of(token % (1 << _PID_BITS)) == token


class Leases:
    """The caller holds the lock, and reviews the rows whose entries change."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        directory.array("leases", (3, 0), np.int64)

    @property
    def entries(self) -> np.ndarray:
        return self._directory.arrays["leases"]

    def has(self, lease: int) -> bool:
        return bool((self.entries[LEASE] == lease).any())

    def holders(self) -> dict[int, int]:
        """Each lease's process."""
        leases, first = np.unique(self.entries[LEASE], return_index=True)
        found = dict(zip(leases.tolist(), self.entries[PROCESS, first].tolist(), strict=True))
        return {lease: process for lease, process in found.items() if lease}

    def add(self, change: Change, lease: int, ids: np.ndarray) -> None:
        if (lacking := len(ids) - np.count_nonzero(self.entries[LEASE] == 0)) > 0:
            old = self.entries
            entries = self._directory.allocate((3, 2 * (old.shape[1] + lacking)), np.int64)
            entries[LEASED_ROW] = -1
            entries[:, : old.shape[1]] = old
            self._directory.replace(leases=entries)
        free = np.flatnonzero(self.entries[LEASE] == 0)[: len(ids)]
        for line, values in ((PROCESS, this_process()), (LEASE, lease), (LEASED_ROW, ids)):
            change.put(self.entries[line], free, values)

    def end(self, change: Change, leases: list[int] | None) -> np.ndarray:
        """These, or with None all. Returns the ids that they had."""
        entries = self.entries
        ending = np.flatnonzero(
            (entries[LEASE, :, None] == leases).any(1) if leases else entries[LEASE]
        )
        change.put(entries[LEASED_ROW], ending, -1)
        change.put(entries[LEASE], ending, 0)
        ids = entries[LEASED_ROW, ending]
        return ids[ids >= 0]
