"""Byte strings of any length in the arena. Their room is used again once no row holds them.

A value is a chain of *extents* in the heap's *slabs*, and never moves. It is laid into the *gaps*
that the last sweep found between the values in use, so no order of writes can strand memory.

    handle       = slab << 40 | offset      of the first extent; 0 stands for no value
    last extent  = size, bytes
    other extent = -size, the next extent, bytes

The first word of a value's bytes is its *base*: another value that it keeps alive, or 0.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from rbpipe.native import address_of, inlined, long_kernel, memcpy, put_word, word_at
from rbpipe.storage.arena import Directory
from rbpipe.timeline import Timeline

SLAB_SHIFT = 40
_OFFSET_MASK = (1 << SLAB_SHIFT) - 1
_SMALLEST_GAP, _SMALLEST_SLAB, _MOST_SLABS = 128, 1 << 16, 24
# A sweep reads every row's handle, so it leaves room for this share of the bytes in use.
_SPARE = 1 / 32
# The list of gaps opens with these words. Then comes each gap's start and stop.
_NEXT, _END, _FREE, _USED, _LARGEST_PUT, _HAS_GROWN, _SWEEPS = range(_HEADER := 7)


class Values(NamedTuple):
    """Byte strings, one after the other."""

    data: np.ndarray
    ends: np.ndarray
    bases: np.ndarray

    @classmethod
    def of(cls, strings: Sequence[bytes]) -> Self:
        ends = np.cumsum(list(map(len, strings)), dtype=np.int64)
        return cls(np.frombuffer(bytearray().join(strings), np.uint8), ends, np.zeros_like(ends))

    def strings(self) -> list[bytes]:
        return [self.string(number) for number in range(len(self.ends))]

    def string(self, number: int) -> bytes:
        return self.data[self.ends[number - 1] if number else 0 : self.ends[number]].tobytes()


@long_kernel
def _put(
    slabs: np.ndarray, gaps: np.ndarray, values: Values, done: int, handles: np.ndarray
) -> int:
    """Store the values from number ``done`` on. Returns how many are done when the gaps run out."""
    for i in range(done, len(handles)):
        start = values.ends[i - 1] if i else 0
        source, left = address_of(values.data) + start, values.ends[i] - start + 8
        link, skip = address_of(handles) + 8 * i, 8
        while left:
            gap = gaps[_NEXT]
            if gap >= gaps[_END]:
                return i
            extent, room = gaps[gap], gaps[gap + 1] - gaps[gap]
            header = 8 if left + 8 <= room else 16
            if header == 16 and room < _SMALLEST_GAP:
                gaps[_NEXT], gaps[_FREE] = gap + 2, gaps[_FREE] - room
                continue
            size = min(left, room - header)
            gaps[gap] += header + size
            gaps[_FREE] -= header + size
            gaps[_USED] += header + size
            at = slabs[extent >> SLAB_SHIFT, 0] + (extent & _OFFSET_MASK)
            put_word(link, extent)
            put_word(at, size if header == 8 else -size)
            if skip:
                put_word(at + header, values.bases[i])
            memcpy(at + header + skip, source, size - skip)
            source, left, link, skip = source + size - skip, left - size, at + 8, 0
    return len(handles)


@inlined
def _extent(slabs: np.ndarray, extent: int) -> tuple[int, int, int]:
    """The address and size of its bytes, and the next extent. The size is 0 if it is not one."""
    slab, offset = extent >> SLAB_SHIFT, extent & _OFFSET_MASK
    room = slabs[slab, 1] - offset - 8 if 0 <= slab < len(slabs) else 0
    at = slabs[slab, 0] + offset if room > 0 else 0
    size = word_at(at) if at else 0
    if 0 < size <= room:
        return at + 8, size, 0
    if 0 < -size <= room - 8:
        return at + 16, -size, word_at(at + 8)
    return 0, 0, 0


@long_kernel
def _get(slabs: np.ndarray, handles: np.ndarray, most: int, values: Values) -> bool:
    """Fill in the values; or with no room for data, only measure them. False if one is damaged."""
    end, copies = 0, len(values.data) > 0
    for i, extent in enumerate(handles):
        skip, limit = 8, len(values.data) if copies else end + most
        while extent or skip:
            at, size, extent = _extent(slabs, extent)
            if size < max(skip, 1) or end + size - skip > limit:
                return False
            if skip:
                values.bases[i] = word_at(at)
            if copies:
                memcpy(address_of(values.data) + end, at + skip, size - skip)
            end, skip = end + size - skip, 0
        values.ends[i] = end
    return True


@long_kernel
def _list_extents(slabs: np.ndarray, handles: np.ndarray, spans: np.ndarray) -> int:
    """Note where the extents of these values and their bases start and stop, if there is room."""
    found, latest_base = 0, 0
    for handle in handles:
        base = word_at(_extent(slabs, handle)[0]) if handle else 0
        for extent in (handle, base * (base != latest_base)):
            while extent:
                _, size, following = _extent(slabs, extent)
                if found < spans.shape[1]:
                    spans[0, found] = extent
                    spans[1, found] = extent + size + (16 if following else 8)
                found, extent = found + 1, following
        latest_base = base
    return found


class Heap:
    """The caller holds the lock. What a write has put here counts only once a row refers to it."""

    def __init__(self, directory: Directory, name: str, timeline: Timeline) -> None:
        self._directory, self._name, self._timeline = directory, name, timeline
        self._gaps_name = f"{name}/gaps"
        directory.array(self._gaps_name, (_HEADER,), np.int64)
        self._mapped: tuple[dict[str, np.ndarray], np.ndarray] = {}, np.zeros((1, 2), np.int64)

    @property
    def _gaps(self) -> np.ndarray:
        return self._directory.arrays[self._gaps_name]

    @property
    def _slabs(self) -> np.ndarray:
        """Each slab's address in this process, and its size."""
        arrays = self._directory.arrays
        if self._mapped[0] is not arrays:
            found = {
                int(number): (array.ctypes.data, len(array))
                for name, array in arrays.items()
                if (number := name.removeprefix(f"{self._name}/")).isdigit()
            }
            slabs = [found.get(number, (0, 0)) for number in range(max(found, default=0) + 1)]
            self._mapped = arrays, np.array(slabs, np.int64)
        return self._mapped[1]

    @property
    def sweeps(self) -> int:
        """While this stays the same, so does what any handle stands for."""
        return int(self._gaps[_SWEEPS])

    @property
    def wants_sweep(self) -> bool:
        gaps = self._gaps
        return bool(gaps[_HAS_GROWN] or gaps[_FREE] < 2 * gaps[_LARGEST_PUT])

    def ends(self, handles: np.ndarray) -> np.ndarray:
        """Where these values would end, one after the other."""
        return self._filled(handles, 0).ends

    def get(self, handles: np.ndarray) -> Values:
        """A copy of these values."""
        return self._filled(handles, self.ends(handles)[-1] if len(handles) else 0)

    def _filled(self, handles: np.ndarray, size: int) -> Values:
        values = Values(np.empty(size, np.uint8), np.empty_like(handles), np.empty_like(handles))
        if _get(self._slabs, handles, 1 << SLAB_SHIFT, values):
            return values
        raise RuntimeError(
            "A stored value is not where its row says. If another process writes to this storage, "
            "create it with shared=True. If it is a dataset, delete its cache."
        )

    def put(self, values: Values) -> np.ndarray:
        """Store them, and return their handles."""
        handles, done = np.empty(len(values.ends), np.int64), 0
        need = len(values.data) + 16 * len(handles)
        self._gaps[_LARGEST_PUT] = max(self._gaps[_LARGEST_PUT], need)
        if need > self._gaps[_FREE]:
            self._grow(need - self._gaps[_FREE])
        while (done := _put(self._slabs, self._gaps, values, done, handles)) < len(handles):
            self._grow(need - 16 * done - (values.ends[done - 1] if done else 0))
        return handles

    def _wanted(self, used: int) -> int:
        """The room to have: twice what is used, or what a full ring will take if that is less."""
        timeline = self._timeline
        growth = min(timeline.streams * timeline.length / max(len(timeline), 1), 2)
        return int(used * growth * (1 + _SPARE))

    def _grow(self, least: int) -> None:
        gaps = self._gaps.copy()
        size = max(
            least + 2 * _SMALLEST_GAP, self._wanted(gaps[_USED]) - gaps[[_USED, _FREE]].sum()
        )
        gaps[_HAS_GROWN] = True
        self._switch(gaps[:_HEADER], gaps[gaps[_NEXT] : gaps[_END]].reshape(-1, 2), size)

    def sweep(self, handles: np.ndarray) -> None:
        """Free all but these values. A slab that is not needed gets no new ones, and then goes."""
        starts, stops = self._extents(handles)
        sizes, header = self._slabs[:, 1], self._gaps[:_HEADER].copy()
        slab = starts >> SLAB_SHIFT
        used, largest_put = int((stops - starts).sum()), header[_LARGEST_PUT]
        wanted = self._wanted(used)
        kept = _slabs_for(sizes, wanted + (2 * largest_put if used else 0))
        gaps = _gaps_in(kept, sizes, starts, stops)
        free, growth = np.diff(gaps).sum(), 0
        if used and free + largest_put < used * _SPARE / 2:
            kept = kept[: _MOST_SLABS - 1]  # so that the smallest make way for larger ones
            gaps = gaps[np.isin(gaps[:, 0] >> SLAB_SHIFT, kept)]
            growth = max(wanted - sizes[kept].sum(), wanted - used - free)
        header[[_USED, _LARGEST_PUT, _HAS_GROWN, _SWEEPS]] = used, 0, False, header[_SWEEPS] + 1
        is_needed = np.bincount(np.append(slab, kept), minlength=len(sizes)) > 0
        self._switch(header, gaps, growth, np.flatnonzero(~is_needed & (sizes > 0)))

    def _extents(self, handles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each starts and stops, in order and once."""
        spans = np.empty((2, len(handles) * 9 // 8), np.int64)
        while (count := _list_extents(self._slabs, handles, spans)) > spans.shape[1]:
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
            arrays[f"{self._name}/{slab}"] = directory.allocate((size,), np.uint8, bulk=True)
            gaps = np.append(gaps, [[slab << SLAB_SHIFT, (slab << SLAB_SHIFT) + size]], axis=0)
        content = np.append(header, gaps)
        content[[_NEXT, _END, _FREE]] = _HEADER, 0, np.diff(gaps).sum()
        listing = self._gaps
        # Other processes map every array anew after a switch, so most sweeps avoid one.
        if arrays or len(content) > len(listing):
            listing = arrays[self._gaps_name] = directory.allocate((2 * len(content),), np.int64)
        listing[_END] = 0  # a process that is killed here leaves no gap to fill
        listing[: len(content)] = content
        listing[_END] = len(content)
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
        is_wide = before - after >= _SMALLEST_GAP
        found.append(np.column_stack([after[is_wide], before[is_wide]]))
    return np.concatenate(found)


def as_extent(string: bytes, base: int) -> bytes:
    """A value as it lies in a slab that is written in one go."""
    return (len(string) + 8).to_bytes(8, "little") + base.to_bytes(8, "little") + string
