"""Putting byte strings of any length into a heap, and getting them back.

A value is a chain of *extents* in the heap's *slabs*, and never moves. It is laid into the *gaps*
that the last sweep found between the values in use, so no order of writes can strand memory.

    handle       = slab << 40 | offset      of the first extent; 0 stands for no value
    last extent  = size, bytes
    other extent = -size, the next extent, bytes

The first word of a value's bytes is its *base*: another value that it keeps alive, or 0.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from rbpipe.kernels.compiling import address_of, inlined, kernel, long_kernel, memcpy
from rbpipe.kernels.random import scramble

SLAB_SHIFT = 40
_OFFSET_MASK = (1 << SLAB_SHIFT) - 1
SMALLEST_GAP = 128
# The list of gaps opens with these words. Then comes each gap's start and stop.
NEXT, END, FREE, USED, LARGEST_PUT, HAS_GROWN, SWEEPS, LAST_SLAB = range(HEADER := 8)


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


@inlined
def _read_word(scratch: np.ndarray, address: int) -> int:
    memcpy(address_of(scratch), address, 8)
    return scratch[0]


@inlined
def _write_word(scratch: np.ndarray, address: int, word: int) -> None:
    scratch[0] = word
    memcpy(address, address_of(scratch), 8)


@long_kernel
def put(slabs: np.ndarray, gaps: np.ndarray, values: Values, done: int, handles: np.ndarray) -> int:
    """Store the values from number ``done`` on. Returns how many are done when the gaps run out."""
    scratch = np.empty(1, np.int64)
    for i in range(done, len(handles)):
        start = values.ends[i - 1] if i else 0
        source, left = address_of(values.data) + start, values.ends[i] - start + 8
        link, skip = address_of(handles) + 8 * i, 8
        while left:
            gap = gaps[NEXT]
            if gap >= gaps[END]:
                return i
            extent, room = gaps[gap], gaps[gap + 1] - gaps[gap]
            header = 8 if left + 8 <= room else 16
            if header == 16 and room < SMALLEST_GAP:
                gaps[NEXT], gaps[FREE] = gap + 2, gaps[FREE] - room
                continue
            size = min(left, room - header)
            gaps[gap] += header + size
            gaps[FREE] -= header + size
            gaps[USED] += header + size
            at = slabs[extent >> SLAB_SHIFT, 0] + (extent & _OFFSET_MASK)
            _write_word(scratch, link, extent)
            _write_word(scratch, at, size if header == 8 else -size)
            if skip:
                _write_word(scratch, at + header, values.bases[i])
            memcpy(at + header + skip, source, size - skip)
            source, left, link, skip = source + size - skip, left - size, at + 8, 0
    return len(handles)


@inlined
def _extent(slabs: np.ndarray, scratch: np.ndarray, extent: int) -> tuple[int, int, int]:
    """The address and size of its bytes, and the next extent. The size is 0 if it is not one."""
    slab, offset = extent >> SLAB_SHIFT, extent & _OFFSET_MASK
    room = slabs[slab, 1] - offset - 8 if 0 <= slab < len(slabs) else 0
    at = slabs[slab, 0] + offset if room > 0 else 0
    size = _read_word(scratch, at) if at else 0
    if 0 < size <= room:
        return at + 8, size, 0
    if 0 < -size <= room - 8:
        return at + 16, -size, _read_word(scratch, at + 8)
    return 0, 0, 0


@long_kernel
def get(slabs: np.ndarray, handles: np.ndarray, values: Values) -> bool:
    """Fill in the values; or with no room for data, only measure them. False if one is damaged."""
    end, copies, scratch = 0, len(values.data) > 0, np.empty(1, np.int64)
    for i, extent in enumerate(handles):
        skip, limit = 8, len(values.data) if copies else end + _OFFSET_MASK
        while extent or skip:
            at, size, extent = _extent(slabs, scratch, extent)
            if size < max(skip, 1) or end + size - skip > limit:
                return False
            if skip:
                values.bases[i] = _read_word(scratch, at)
            if copies:
                memcpy(address_of(values.data) + end, at + skip, size - skip)
            end, skip = end + size - skip, 0
        values.ends[i] = end
    return True


@long_kernel
def list_extents(slabs: np.ndarray, handles: np.ndarray, spans: np.ndarray) -> int:
    """Note where the extents of these values and their bases start and stop, if there is room."""
    found, latest_base, scratch = 0, 0, np.empty(1, np.int64)
    for handle in handles:
        base = _read_word(scratch, _extent(slabs, scratch, handle)[0]) if handle else 0
        for extent in (handle, base * (base != latest_base)):
            while extent:
                _, size, following = _extent(slabs, scratch, extent)
                if found < spans.shape[1]:
                    spans[0, found] = extent
                    spans[1, found] = extent + size + (16 if following else 8)
                found, extent = found + 1, following
        latest_base = base
    return found


@kernel
def number_handles(handles: np.ndarray, found: np.ndarray, numbers: np.ndarray) -> int:
    """List them once each in ``found``, and note each one's place there. Returns how many."""
    count, table = 0, np.full(2 * len(handles) + 1, -1)
    for i, handle in enumerate(handles):
        at = np.int64(scramble(np.uint64(handle))) % len(table)
        while table[at] >= 0 and found[table[at]] != handle:
            at = (at + 1) % len(table)
        if handle and table[at] < 0:
            table[at], found[count] = count, handle
            count += 1
        numbers[i] = table[at]
    return count
