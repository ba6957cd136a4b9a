"""``compress=``: fields kept as zstd frames in a heap, each with a dictionary of earlier values."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash
import zstandard

from rbpipe.kernels.heap import Values
from rbpipe.kernels.zstd import Packed
from rbpipe.schema import Field
from rbpipe.storage import zstd
from rbpipe.storage.apart import Encoded, Site, distinct
from rbpipe.storage.heap import Heap
from rbpipe.storage.zstd import Encoder
from rbpipe.values import as_bytes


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
        zstd.decompress(packed, self.field.nbytes, targets, start, stop)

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
        zstd.decompress(Packed(values, dictionaries), field.nbytes, targets, 0, len(column))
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
