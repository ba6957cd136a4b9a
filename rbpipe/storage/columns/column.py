"""Kinds of column whose values do not fit a record."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.arguments import Key
from rbpipe.kernels.heap import number_handles
from rbpipe.kernels.zstd import copy_repeats
from rbpipe.rows.convert import addresses
from rbpipe.rows.schema import Field
from rbpipe.storage.arena import Directory
from rbpipe.storage.columns.heap import Heap
from rbpipe.storage.timeline import Timeline, ranges
from rbpipe.threads import in_shares


class Column(ABC):
    """Keeps the values of some fields beside the records, which hold an int64 *handle* for each.

    A field that is not in the schema has no place in a record, and the row's id is its handle.
    Every method but ``decode`` is called under the lock.
    """

    keys: list[Key]
    is_overgrown = False  # whether it is time to `sweep`
    fills_tensors = False  # whether `decode` wants tensors of the field's own type and shape

    def encode(self, values: Any) -> Any:
        """One field of a write, as the table is to append it."""
        return values

    @abstractmethod
    def fetch(self, handles: np.ndarray) -> Any:
        """Whatever ``decode`` needs for these flat handles, in a form that no write changes."""

    @abstractmethod
    def decode(self, fetched: Any, leaves: list[torch.Tensor]) -> list[Any]:
        """The values of some leaves of a batch, whose handles were fetched together.

        The leaves hold those handles, unless the column ``fills_tensors``.
        """

    def values(self, handles: np.ndarray) -> Any:
        """As they were written: a tensor, or an array of objects."""
        return as_objects(self.fetch(handles.ravel())).reshape(handles.shape)

    def export(self, handles: np.ndarray) -> dict[str, Any]:
        """What a checkpoint's chunk must hold beside these handles."""
        return {}

    def sweep(self, in_use: Iterable[np.ndarray], rows: int) -> None:
        """Forget the values of all other handles."""
        return

    def clear(self) -> None:
        """Every row is being dropped."""
        return


def as_objects(items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


class Kept(NamedTuple):
    """What a table's description says of such a column."""

    kind: str
    keys: list[Key]  # a field, and perhaps its twin under "next"

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "keys": [list(key) for key in self.keys]}

    @classmethod
    def listed_in(cls, meta: Any) -> list["Kept"]:
        return [cls(own["kind"], list(map(tuple, own["keys"]))) for own in meta["apart"]]


class Site(NamedTuple):
    """Where such a column lives."""

    directory: Directory
    timeline: Timeline
    name: str  # for its arrays
    keys: list[Key]
    field: Field  # what a value is


def site_name(number: int) -> str:
    return f"column{number}"


def distinct(handles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The handles once each, as they first come; and each one's number there, or -1 for 0."""
    found, numbers = np.empty_like(handles), np.empty_like(handles)
    return found[: number_handles(handles, found, numbers)], numbers


class Apart(Column):
    """A checkpoint numbers its values afresh, and keeps what ``save`` makes of them."""

    can_be_saved = True

    def __init__(self, site: Site) -> None:
        self.keys, self.field = site.keys, site.field

    def save(self, handles: np.ndarray) -> dict[str, Any]:
        """These distinct values, as plain data."""
        raise NotImplementedError

    @staticmethod
    def load(saved: dict[str, Any], field: Field) -> Any:
        """The values that were saved, as they were written."""
        raise NotImplementedError

    def adopt(self, saved: dict[str, Any]) -> np.ndarray:
        """Store the values that were saved, and return their handles."""
        return self.encode(self.load(saved, self.field)).numpy()


class InHeap(Apart):
    """Each value's bytes as they are."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.heap = Heap(site.directory, site.name, site.timeline)

    def save(self, handles: np.ndarray) -> dict[str, Any]:
        return self.heap.get(handles)._asdict()

    @property
    def is_overgrown(self) -> bool:  # type: ignore[override]
        return self.heap.wants_sweep

    def sweep(self, in_use: Iterable[np.ndarray], rows: int) -> None:
        self.heap.sweep(np.concatenate([np.zeros(1, np.int64), *in_use]))


class _Fetched(NamedTuple):
    packed: Any
    distinct: int
    numbers: np.ndarray


class Encoded(Apart):
    """Tensors in some encoding. Each distinct one of a batch is decoded once; 0 reads as zeros."""

    fills_tensors = True
    bytes_per_thread = 1 << 20  # of decoded values, that are worth starting one for

    @abstractmethod
    def pack(self, handles: np.ndarray) -> Any:
        """What ``unpack`` needs for these distinct handles."""

    @abstractmethod
    def unpack(self, packed: Any, targets: np.ndarray, start: int, stop: int) -> None:
        """Decode those from ``start`` to ``stop`` to their addresses. Any thread may call this."""

    def fetch(self, handles: np.ndarray) -> _Fetched:
        found, numbers = distinct(handles)
        return _Fetched(self.pack(found), len(found), numbers)

    def decode(self, fetched: _Fetched, leaves: list[torch.Tensor]) -> list[Any]:
        size, (packed, count, numbers) = self.field.nbytes, fetched
        counts = [math.prod(leaf.shape[: leaf.ndim - len(self.field.shape)]) for leaf in leaves]
        targets, zeros = ranges(addresses(leaves), np.array(counts), size), np.zeros(size, np.uint8)
        decoded = np.empty(count + 1, np.int64)  # for each number, one of its targets
        decoded[numbers], decoded[-1] = targets, zeros.ctypes.data
        shares = min(torch.get_num_threads(), count * size // self.bytes_per_thread, count)
        in_shares(self.unpack, (packed, decoded), count, shares, leaves)
        copy_repeats(size, decoded[numbers], targets)
        return leaves

    def values(self, handles: np.ndarray) -> torch.Tensor:
        leaf = torch.empty(handles.shape + self.field.shape, dtype=self.field.dtype, device="cpu")
        return self.decode(self.fetch(handles.flatten()), [leaf])[0]
