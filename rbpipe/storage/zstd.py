"""zstd with a dictionary of earlier values."""

import functools
from typing import Any

import numpy as np
from zstandard.backend_cffi import ffi, lib

from rbpipe.kernels import zstd as kernels
from rbpipe.kernels.heap import Values
from rbpipe.kernels.zstd import COUNT, LEAD, SPENT, Packed

_LEVEL = 6
_DICTIONARY_BYTES = 1 << 15


@functools.cache
def _function(name: str) -> int:
    return _address(ffi.addressof(lib, f"ZSTD_{name}"))


def _address(pointer: Any) -> int:
    return int(ffi.cast("intptr_t", pointer))


def _owned(pointer: Any, free: Any) -> Any:
    if pointer == ffi.NULL:
        raise MemoryError("zstd has no memory for its tables.")
    return ffi.gc(pointer, free)


class Encoder:
    """Compresses values of one size, and changes its dictionary as they change."""

    def __init__(self, size: int) -> None:
        self._size, self._use = size, np.zeros(5, np.int64)
        self._draft = np.zeros(LEAD + size * max(_DICTIONARY_BYTES // size, 1), np.uint8)
        self._context = _owned(lib.ZSTD_createCCtx(), lib.ZSTD_freeCCtx)
        self._current: tuple[bytes, Any] = b"", None

    @property
    def dictionary(self) -> bytes:
        return self._current[0]

    def take_up(self, dictionary: bytes) -> None:
        if dictionary != self.dictionary:
            tables = lib.ZSTD_createCDict(dictionary, len(dictionary), _LEVEL)
            self._current = dictionary, _owned(tables, lib.ZSTD_freeCDict)
            self._use[:] = 0, 0, 0, self._use[SPENT] // max(self._use[COUNT], 1), 0

    def compress(self, raw: np.ndarray) -> tuple[Values, list[bytes]]:
        """``raw`` is ``[values, size]``. The first dictionary is the one in use until now."""
        if not self.dictionary:
            self._draft[-self._size :] = raw[0]
            self.take_up(bytes(LEAD) + raw[0].tobytes())
        ends, bases = np.empty((2, len(raw)), np.int64)
        values, dictionaries = Values(np.empty(raw.size, np.uint8), ends, bases), [self.dictionary]
        done = 0
        while done < len(raw):
            calls = (
                _function("compress_usingCDict"),
                *map(_address, (self._context, self._current[1])),
            )
            job = raw.ctypes.data, self._size, done, len(dictionaries) - 1, values
            if (done := kernels.compress(calls, *job, self._draft, self._use)) < 0:
                self.take_up(self._draft.tobytes())
                dictionaries.append(self.dictionary)
                done = -done
        return values._replace(data=values.data[: ends[-1]]), dictionaries


def decompress(packed: Packed, size: int, targets: np.ndarray, start: int, stop: int) -> None:
    """Write the values from ``start`` to ``stop`` to their addresses."""
    calls = _function("createDCtx"), _function("decompress_usingDict"), _function("freeDCtx")
    if not kernels.decompress(calls, packed, size, targets, start, stop):
        raise RuntimeError(
            "A compressed value is damaged. If another process writes to this storage, create it "
            "with shared=True."
        )
