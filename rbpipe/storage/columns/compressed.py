"""``compress=``: fields kept as zstd frames in a heap, each with a dictionary of earlier values."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash
import zstandard
from zstandard.backend_cffi import ffi, lib

from rbpipe.kernels import zstd as kernels
from rbpipe.kernels.heap import Values
from rbpipe.kernels.zstd import COUNT, LEAD, SPENT, Packed
from rbpipe.rows.convert import as_bytes
from rbpipe.rows.schema import Field
from rbpipe.storage.columns.column import Encoded, Site, distinct
from rbpipe.storage.columns.heap import Heap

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


class Compressed(Encoded):
    """A value's base is its dictionary. All writers use the newest, which is always kept."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._heap = Heap(site.directory, site.name, site.timeline)
        self._newest = site.directory.array(f"{site.name}/dictionary", (1,), np.int64)
        self._encoder: Encoder | None = None
        self._encoder_has: tuple[int, int] | None = None  # the handle, and the heap's sweeps
        self._adopted: dict[bytes, int] = {}  # dictionaries by their hash, during a load

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        encoder = self._encoder = self._encoder or Encoder(self.field.nbytes)
        newest = self._newest.item()
        if newest and self._encoder_has != (newest, self._heap.sweeps):
            encoder.take_up(self._heap.get(self._newest).string(0))
        self._encoder_has = None
        compressed, dictionaries = encoder.compress(as_bytes(values.cpu()).numpy())
        bases = np.zeros(len(dictionaries) + 1, np.int64)  # the last is for values that have none
        bases[0] = newest
        if len(dictionaries) > 1 or not newest:
            new = [n for n in np.union1d(compressed.bases, len(dictionaries) - 1) if n >= 0]
            new = [number for number in new if not bases[number]]
            bases[new] = self._heap.put(Values.of([dictionaries[number] for number in new]))
            self._newest[0] = bases[-2]
        handles = self._heap.put(compressed._replace(bases=bases[compressed.bases]))
        self._encoder_has = self._newest.item(), self._heap.sweeps
        return torch.from_numpy(handles)

    def pack(self, handles: np.ndarray) -> Packed:
        values = self._heap.get(handles)
        dictionaries, numbers = distinct(values.bases)
        return Packed(Values(values.data, values.ends, numbers), self._heap.get(dictionaries))

    def unpack(self, packed: Packed, targets: np.ndarray, start: int, stop: int) -> None:
        decompress(packed, self.field.nbytes, targets, start, stop)

    def save(self, handles: np.ndarray) -> dict[str, Any]:
        values, dictionaries = self.pack(handles)
        shrunk = list(map(zstandard.compress, dictionaries.strings()))
        return {"values": values._asdict(), "dictionaries": shrunk}

    @staticmethod
    def load(saved: dict[str, Any], field: Field) -> torch.Tensor:
        values = Values(**saved["values"])
        dictionaries = Values.of(list(map(zstandard.decompress, saved["dictionaries"])))
        column = torch.empty((len(values.ends), *field.shape), dtype=field.dtype, device="cpu")
        targets = column.data_ptr() + np.arange(len(column)) * field.nbytes
        decompress(Packed(values, dictionaries), field.nbytes, targets, 0, len(column))
        return column

    def adopt(self, saved: dict[str, Any]) -> np.ndarray:
        """As they are. Neighbouring chunks have the same dictionaries, which are stored once."""
        bases = []
        for shrunk in saved["dictionaries"]:
            if (name := xxhash.xxh3_128_digest(shrunk)) not in self._adopted:
                dictionary = Values.of([zstandard.decompress(shrunk)])
                self._adopted[name] = self._heap.put(dictionary).item()
            bases.append(self._adopted[name])
        values = Values(**saved["values"])
        return self._heap.put(values._replace(bases=np.array([*bases, 0])[values.bases]))

    @property
    def is_overgrown(self) -> bool:  # type: ignore[override]
        return self._heap.wants_sweep

    def sweep(self, in_use: Iterable[np.ndarray], rows: int) -> None:
        self._adopted = {}
        if not rows:
            self._newest[0] = 0
        self._heap.sweep(np.concatenate([self._newest, *in_use]))
