"""zstd with a dictionary of earlier values, called from kernels so that a batch needs no GIL."""

import functools
from typing import Any, NamedTuple

import numpy as np
from zstandard.backend_cffi import ffi, lib

from rbpipe.native import address_of, call_c, long_kernel, memcpy
from rbpipe.storage.heap import Values

_LEVEL = 6
_DICTIONARY_BYTES = 1 << 15
# zstd would take a dictionary that begins with its magic number for one that it had trained.
_LEAD = 8
# A dictionary serves until this many times its size is written with it. That bounds its cost.
_USES = 24
# How a dictionary has served: the bytes and values written, the bytes by which values were larger
# than twice the usual, that usual size, and the samples taken for the next dictionary.
_SPENT, _COUNT, _EXCESS, _USUAL, _SAMPLES = range(5)


class Packed(NamedTuple):
    """The base of each value is its dictionary's number, or -1 if it is not compressed."""

    values: Values
    dictionaries: Values


@functools.cache
def _function(name: str) -> int:
    return _address(ffi.addressof(lib, f"ZSTD_{name}"))


def _address(pointer: Any) -> int:
    return int(ffi.cast("intptr_t", pointer))


def _owned(pointer: Any, free: Any) -> Any:
    if pointer == ffi.NULL:
        raise MemoryError("zstd has no memory for its tables.")
    return ffi.gc(pointer, free)


@long_kernel
def _compress(
    calls: tuple[int, int, int],
    source: int,
    size: int,
    done: int,
    number: int,
    values: Values,
    draft: np.ndarray,
    use: np.ndarray,
) -> int:
    """Go on from value ``done`` until the draft should take over. Returns how many are done."""
    function, context, tables = calls
    samples, budget = (len(draft) - _LEAD) // size, _USES * len(draft)
    for i in range(done, len(values.ends)):
        start, value = values.ends[i - 1] if i else 0, source + i * size
        target = address_of(values.data) + start
        length = call_c(function, (context, target, size - 1, value, size, tables))
        values.bases[i] = number
        if length < 0:  # it would not shrink
            length, values.bases[i] = size, -1
            memcpy(target, value, size)
        values.ends[i] = start + length
        use[_SPENT] += length
        use[_COUNT] += 1
        use[_EXCESS] = max(use[_EXCESS] + length - 2 * use[_USUAL], 0)
        is_outdated = use[_SPENT] >= budget or use[_EXCESS] >= len(draft)
        if is_outdated or use[_SPENT] * samples >= budget * (use[_SAMPLES] + 1):
            draft[_LEAD:-size] = draft[_LEAD + size :].copy()
            memcpy(address_of(draft) + len(draft) - size, value, size)
            use[_SAMPLES] += 1
        if is_outdated:
            return -(i + 1)
    return len(values.ends)


class Encoder:
    """Compresses values of one size, and changes its dictionary as they change."""

    def __init__(self, size: int) -> None:
        self._size, self._use = size, np.zeros(5, np.int64)
        self._draft = np.zeros(_LEAD + size * max(_DICTIONARY_BYTES // size, 1), np.uint8)
        self._context = _owned(lib.ZSTD_createCCtx(), lib.ZSTD_freeCCtx)
        self._current: tuple[bytes, Any] = b"", None

    @property
    def dictionary(self) -> bytes:
        return self._current[0]

    def take_up(self, dictionary: bytes) -> None:
        if dictionary != self.dictionary:
            tables = lib.ZSTD_createCDict(dictionary, len(dictionary), _LEVEL)
            self._current = dictionary, _owned(tables, lib.ZSTD_freeCDict)
            self._use[:] = 0, 0, 0, self._use[_SPENT] // max(self._use[_COUNT], 1), 0

    def compress(self, raw: np.ndarray) -> tuple[Values, list[bytes]]:
        """``raw`` is ``[values, size]``. The first dictionary is the one in use until now."""
        if not self.dictionary:
            self._draft[-self._size :] = raw[0]
            self.take_up(bytes(_LEAD) + raw[0].tobytes())
        ends, bases = np.empty((2, len(raw)), np.int64)
        values, dictionaries = Values(np.empty(raw.size, np.uint8), ends, bases), [self.dictionary]
        done = 0
        while done < len(raw):
            calls = (
                _function("compress_usingCDict"),
                *map(_address, (self._context, self._current[1])),
            )
            job = raw.ctypes.data, self._size, done, len(dictionaries) - 1, values
            if (done := _compress(calls, *job, self._draft, self._use)) < 0:
                self.take_up(self._draft.tobytes())
                dictionaries.append(self.dictionary)
                done = -done
        return values._replace(data=values.data[: ends[-1]]), dictionaries


@long_kernel
def _decompress(
    calls: tuple[int, int, int],
    packed: Packed,
    size: int,
    targets: np.ndarray,
    start: int,
    stop: int,
) -> bool:
    (create, decompress, free), (values, dictionaries) = calls, packed
    context, is_whole = call_c(create, ()), True
    for i in range(start, stop if context else start):
        at, number = values.ends[i - 1] if i else 0, values.bases[i]
        source, length = address_of(values.data) + at, values.ends[i] - at
        if number >= 0:
            first = dictionaries.ends[number - 1] if number else 0
            dictionary = address_of(dictionaries.data) + first, dictionaries.ends[number] - first
            length = call_c(decompress, (context, targets[i], size, source, length, *dictionary))
        elif length == size:
            memcpy(targets[i], source, size)
        is_whole &= length == size
    call_c(free, (context,))
    return is_whole and context != 0


def decompress(packed: Packed, size: int, targets: np.ndarray, start: int, stop: int) -> None:
    """Write the values from ``start`` to ``stop`` to their addresses."""
    calls = _function("createDCtx"), _function("decompress_usingDict"), _function("freeDCtx")
    if not _decompress(calls, packed, size, targets, start, stop):
        raise RuntimeError(
            "A compressed value is damaged. If another process writes to this storage, create it "
            "with shared=True."
        )
