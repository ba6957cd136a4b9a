"""The copies that other processes get of a buffer that is not shared.

A copy cannot be written, since the original would never get those rows. Nor can it be read once
the original has changed, which that tells it by raising a *flag*: one byte that both have mapped.
"""

import mmap
from multiprocessing import context, reduction
from typing import Any, NamedTuple

import numpy as np
from torch import distributed

from rbpipe.storage.memory import map_region, portable, scratch_file


class _Flag(NamedTuple):
    is_for_rows: bool  # or else for any change, since a loader's workers need only the rows
    byte: np.ndarray


def _new_byte(by_fork: bool) -> np.ndarray:
    if by_fork:
        return np.ndarray(1, np.uint8, mmap.mmap(-1, 1))
    file = scratch_file(None)
    file.write(bytes(1))
    return map_region(file, 0, (1,), np.uint8)


def _is_a_rank() -> bool:
    return distributed.is_available() and distributed.is_initialized()


class Copies:
    def __init__(self, inherited: list[_Flag] | None = None) -> None:
        self.is_copy, self._inherited = inherited is not None, inherited or []
        self._came_to_a_rank = _is_a_rank()
        self._own: dict[tuple[bool, bool], _Flag] = {}  # by whether for rows, and for a fork
        self._for_child: list[_Flag] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """What ``copy`` and ``pickle`` make is a buffer of its own."""
        return Copies, ()

    def expect(self, by_fork: bool) -> None:
        """A new process is about to get the buffer as it is now."""
        for key in ((False, by_fork), (True, by_fork)):
            if key not in self._own or self._own[key].byte[0]:
                self._own[key] = _Flag(key[0], _new_byte(by_fork))
        self._for_child = [*self._inherited, self._own[False, by_fork], self._own[True, by_fork]]

    def in_child(self) -> "Copies":
        return Copies(self._for_child)

    def sent(self) -> tuple[Any, ...]:
        """How ``multiprocessing`` pickles it. No flag can go through a queue."""
        flags = self._for_child if context.get_spawning_popen() else []
        return Copies, ([flag._replace(byte=portable(flag.byte)) for flag in flags],)

    def announce(self, to_rows: bool) -> None:
        """Begin each change with this, so that a copy never trusts what it read meanwhile."""
        for flag in self._own.values():
            if to_rows or not flag.is_for_rows:
                flag.byte[0] = 1

    def take_over(self, on_disk: bool) -> None:
        """Only a rank may write to its copy, as under ``ddp_spawn``, and then it is its own."""
        if on_disk or self._came_to_a_rank or not _is_a_rank():
            raise RuntimeError(
                "This process has only a copy of the buffer, so the process that made it would "
                "never see this change. Create the storage with shared=True. For a buffer of this "
                "process's own, use copy.deepcopy(buffer) here."
            )
        self.is_copy, self._inherited = False, []

    def check(self, rows_only: bool = True) -> None:
        """After a read, since a copy of a memmap sees the original's new bytes."""
        if any(flag.byte[0] for flag in self._inherited if flag.is_for_rows or not rows_only):
            raise RuntimeError(
                "The buffer has changed since this process got its copy, which is now stale. "
                "Create the storage with shared=True, or use num_workers=0 with prefetch."
            )


reduction.ForkingPickler.register(Copies, Copies.sent)
