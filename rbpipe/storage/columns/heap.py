"""Byte strings of any length in the arena. Their room is used again once no row holds them."""

from collections.abc import Iterable

import numpy as np

from rbpipe.kernels import heap as kernels
from rbpipe.kernels.heap import (
    END,
    FREE,
    HAS_GROWN,
    HEADER,
    LARGEST_PUT,
    LAST_SLAB,
    NEXT,
    SLAB_SHIFT,
    SMALLEST_GAP,
    SWEEPS,
    USED,
    Values,
)
from rbpipe.storage.arena import Directory
from rbpipe.storage.timeline import Timeline

_SMALLEST_SLAB, _MOST_SLABS = 1 << 16, 24
# A sweep reads every row's handle, so it leaves room for this share of the bytes in use.
_SPARE = 1 / 32


class Heap:
    """The caller holds the lock. What a write has put here counts only once a row refers to it."""

    def __init__(self, directory: Directory, name: str, timeline: Timeline) -> None:
        self._directory, self._name, self._timeline = directory, name, timeline
        self._gaps_name = f"{name}/gaps"
        directory.array(self._gaps_name, (HEADER,), np.int64)
        self._mapped: tuple[dict[str, np.ndarray], np.ndarray] = {}, np.zeros((1, 2), np.int64)

    @property
    def _gaps(self) -> np.ndarray:
        return self._directory.arrays[self._gaps_name]

    @property
    def _slabs(self) -> np.ndarray:
        """Each slab's address in this process, and its size."""
        arrays = self._directory.arrays
        if self._mapped[0] is not arrays:
            # A dataset has one slab, and no list of gaps that says so.
            names = [f"{self._name}/{n}" for n in range(max(self._gaps[LAST_SLAB], 1) + 1)]
            slabs = [
                (arrays[n].ctypes.data, len(arrays[n])) if n in arrays else (0, 0) for n in names
            ]
            self._mapped = arrays, np.array(slabs, np.int64)
        return self._mapped[1]

    @property
    def sweeps(self) -> int:
        """While this stays the same, so does what any handle stands for."""
        return int(self._gaps[SWEEPS])

    @property
    def wants_sweep(self) -> bool:
        gaps = self._gaps
        return bool(gaps[HAS_GROWN] or gaps[FREE] < 2 * gaps[LARGEST_PUT])

    def ends(self, handles: np.ndarray) -> np.ndarray:
        """Where these values would end, one after the other."""
        return self._filled(handles, 0).ends

    def get(self, handles: np.ndarray) -> Values:
        """A copy of these values."""
        return self._filled(handles, self.ends(handles)[-1] if len(handles) else 0)

    def _filled(self, handles: np.ndarray, size: int) -> Values:
        values = Values(np.empty(size, np.uint8), np.empty_like(handles), np.empty_like(handles))
        if kernels.get(self._slabs, handles, values):
            return values
        raise RuntimeError(
            "A stored value is not where its row says. If another process writes to this storage, "
            "create it with shared=True. If it is a dataset, delete its cache."
        )

    def put(self, values: Values) -> np.ndarray:
        """Store them, and return their handles."""
        handles, done = np.empty(len(values.ends), np.int64), 0
        need = len(values.data) + 16 * len(handles)
        self._gaps[LARGEST_PUT] = max(self._gaps[LARGEST_PUT], need)
        if need > self._gaps[FREE]:
            self._grow(need - self._gaps[FREE])
        while (done := kernels.put(self._slabs, self._gaps, values, done, handles)) < len(handles):
            self._grow(need - 16 * done - (values.ends[done - 1] if done else 0))
        return handles

    def _wanted(self, used: int) -> int:
        """The room to have: twice what is used, or what a full ring will take if that is less."""
        timeline = self._timeline
        growth = min(timeline.streams * timeline.length / max(len(timeline), 1), 2)
        return int(used * growth * (1 + _SPARE))

    def _grow(self, least: int) -> None:
        gaps = self._gaps.copy()
        size = max(least + 2 * SMALLEST_GAP, self._wanted(gaps[USED]) - gaps[[USED, FREE]].sum())
        gaps[HAS_GROWN] = True
        self._switch(gaps[:HEADER], gaps[gaps[NEXT] : gaps[END]].reshape(-1, 2), size)

    def sweep(self, handles: np.ndarray) -> None:
        """Free all but these values. A slab that is not needed gets no new ones, and then goes."""
        starts, stops = self._extents(handles)
        sizes, header = self._slabs[:, 1], self._gaps[:HEADER].copy()
        slab = starts >> SLAB_SHIFT
        used, largest_put = int((stops - starts).sum()), header[LARGEST_PUT]
        wanted = self._wanted(used)
        kept = _slabs_for(sizes, wanted + (2 * largest_put if used else 0))
        gaps = _gaps_in(kept, sizes, starts, stops)
        free, growth = np.diff(gaps).sum(), 0
        if used and free + largest_put < used * _SPARE / 2:
            kept = kept[: _MOST_SLABS - 1]  # so that the smallest make way for larger ones
            gaps = gaps[np.isin(gaps[:, 0] >> SLAB_SHIFT, kept)]
            growth = max(wanted - sizes[kept].sum(), wanted - used - free)
        header[[USED, LARGEST_PUT, HAS_GROWN, SWEEPS]] = used, 0, False, header[SWEEPS] + 1
        is_needed = np.bincount(np.append(slab, kept), minlength=len(sizes)) > 0
        self._switch(header, gaps, growth, np.flatnonzero(~is_needed & (sizes > 0)))

    def _extents(self, handles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each starts and stops, in order and once."""
        spans = np.empty((2, len(handles) * 9 // 8), np.int64)
        while (count := kernels.list_extents(self._slabs, handles, spans)) > spans.shape[1]:
            spans = np.empty((2, count), np.int64)
        starts, stops = np.sort(spans[:, :count])
        is_new = np.diff(starts, prepend=0) > 0
        return starts[is_new], stops[is_new]

    def _switch(
        self, header: np.ndarray, gaps: np.ndarray, growth: int, unneeded: Iterable[int] = ()
    ) -> None:
        """Go on with these gaps, and with a new slab if there is ``growth``."""
        directory, sizes = self._directory, self._slabs[:, 1]
        arrays: dict[str, np.ndarray | None] = {f"{self._name}/{slab}": None for slab in unneeded}
        if growth:
            size = max(int(growth), _SMALLEST_SLAB)
            slab = 1 + int(np.append(sizes[1:], 0).argmin())
            header[LAST_SLAB] = max(header[LAST_SLAB], slab)
            arrays[f"{self._name}/{slab}"] = directory.allocate((size,), np.uint8, bulk=True)
            gaps = np.append(gaps, [[slab << SLAB_SHIFT, (slab << SLAB_SHIFT) + size]], axis=0)
        content = np.append(header, gaps)
        content[[NEXT, END, FREE]] = HEADER, 0, np.diff(gaps).sum()
        listing = self._gaps
        # Other processes map every array anew after a switch, so most sweeps avoid one.
        if arrays or len(content) > len(listing):
            listing = arrays[self._gaps_name] = directory.allocate((2 * len(content),), np.int64)
        listing[END] = 0  # a process that is killed here leaves no gap to fill
        listing[: len(content)] = content
        listing[END] = len(content)
        if arrays:
            directory.replace(**arrays)


def _slabs_for(sizes: np.ndarray, room: int) -> np.ndarray:
    """The fewest slabs that have this room, leaving out any that has far more."""
    largest = np.argsort(-sizes, kind="stable")
    fitting = (sizes[largest] > 0) & (sizes[largest] <= 2 * max(room, _SMALLEST_SLAB))
    largest = largest[fitting][:_MOST_SLABS]
    return largest[np.cumsum(sizes[largest]) - sizes[largest] < room]


def _gaps_in(
    slabs: np.ndarray, sizes: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    """The start and stop of each stretch of these slabs that lies between the extents."""
    found = [np.zeros((0, 2), np.int64)]
    for slab in slabs.tolist():
        first, last = slab << SLAB_SHIFT, (slab << SLAB_SHIFT) + sizes[slab]
        own = slice(*np.searchsorted(starts, [first, last]))
        after, before = np.append(first, stops[own]), np.append(starts[own], last)
        is_wide = before - after >= SMALLEST_GAP
        found.append(np.column_stack([after[is_wide], before[is_wide]]))
    return np.concatenate(found)


def as_extent(string: bytes, base: int) -> bytes:
    """A value as it lies in a slab that is written in one go."""
    return (len(string) + 8).to_bytes(8, "little") + base.to_bytes(8, "little") + string
