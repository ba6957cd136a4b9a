"""TorchRL's storages. Each makes one of rbpipe's, and moves rows by TorchRL's kind of index."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

import rbpipe
from rbpipe.arguments import as_key
from rbpipe.torchrl import containers, core
from rbpipe.torchrl.copies import read_only
from rbpipe.torchrl.guards import Guarded
from rbpipe.torchrl.likeness import absent
from rbpipe.torchrl.options import check_options, refuse

_WORTH_COMPRESSING = 128  # bytes a row


def is_key(index: Any) -> bool:
    return isinstance(index[0] if isinstance(index, tuple) and index else index, str)


class Storage(Guarded):
    """Its rows have fields, all in the same shapes."""

    def __init__(
        self, max_size: int, device: Any, ndim: int, shared_init: bool = False, **options: Any
    ) -> None:
        refuse(self, "ndim", ndim, 1, 2)
        check_options(self, options)
        self._asked_size, self.ndim = int(max_size), ndim
        self.device = device if device in (None, "auto") else torch.device(device)
        self.shared_init = shared_init  # TorchRL's collectors then let workers write first
        self.first_rows: Any = None
        self.native: Any = None  # the buffer of rbpipe's that has the rows
        self.streams = torch.ones((), dtype=torch.int64)  # a tensor, so that processes share it
        self.is_marked: bool | None = None  # see containers.py; None until a batch has shown it

    @property
    def max_size(self) -> int:
        """Every stream gets its full share of the rows, rounded up."""
        return self._asked_size + -self._asked_size % int(self.streams)

    def create(self, shared: bool) -> Any:
        device = "cpu" if self.device in (None, "auto") else self.device
        return rbpipe.LazyTensorStorage(self.max_size, device=device, ndim=self.ndim, shared=shared)

    def lay_out(self, streams: int, compress: list[Any]) -> None:
        self.streams.fill_(streams)
        self.native.storage.max_size, self.native.storage.compress = self.max_size, compress

    def __len__(self) -> int:
        return 0 if self.native is None else len(self.native)

    @property
    def initialized(self) -> bool:
        return self.native is not None and self.native.stats()["bytes"] > 0

    @property
    def shape(self) -> torch.Size:
        streams = int(self.streams)
        return torch.Size((len(self) // streams, streams)[: self.ndim])

    def __getattr__(self, name: str) -> Any:
        raise absent(type(self), name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(len={len(self)}, max_size={self.max_size})"

    # Indices

    def coordinates(self, slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The time and, with two axes, the stream."""
        if self.ndim == 1:
            return (slots,)
        length = self.max_size // int(self.streams)
        return slots % length, slots // length

    def slots(self, time: Any, stream: Any) -> Any:
        return stream * (self.max_size // int(self.streams)) + time

    def select(self, index: Any, streams_first: bool = False) -> Any:
        """The slots that an index means. A storage counts time first, and its buffer streams."""
        if not (len(self) or self.initialized):
            raise RuntimeError("The storage has never held a row. Write some through its buffer.")
        if self.ndim == 2:
            time, streams = map(torch.arange, self.shape)
            grid = self.slots(time[:, None], streams)
            return (grid.t() if streams_first else grid)[index]
        index = index[0] if isinstance(index, tuple) and len(index) == 1 else index
        if isinstance(index, tuple):
            raise IndexError("Index the rows first, and then their own axes: buffer[rows][...].")
        if isinstance(index, int | slice):
            return index
        if not (index := torch.as_tensor(index)).ndim:
            return int(index)
        return index.nonzero()[:, 0] if index.dtype is torch.bool else index

    # Writing

    def write(self, data: Any, time_axes: int) -> Any:
        """Append one row for each stream, or with a time axis several. Returns their slots."""
        axes = time_axes + self.ndim - 1
        lead = containers.leading_shape(data, axes)
        fields = containers.to_fields(data, lead)
        if self.is_marked is None and not self.initialized:
            self.lay_out(lead[0] if self.ndim == 2 else 1, self._to_compress(fields, lead))
        append = self.native.extend if time_axes else self.native.add
        try:
            slots = append(fields)
        except ValueError:
            if not (isinstance(fields, TensorDictBase) and self.initialized):
                raise
            slots = append(self._fitted(fields, axes))
        if self.is_marked is None or (fields is not data and not self.is_marked):
            self.is_marked = containers.is_marked(self.native[:0])
        return slots

    def _to_compress(self, fields: Any, lead: torch.Size) -> list[Any]:
        return []

    def _fitted(self, rows: TensorDictBase, axes: int) -> TensorDictBase:
        """A field that only these rows have, or only the earlier ones, is zeros in the others."""
        lead, blank = rows.shape[:axes], self.native[:0].exclude("index", "row_id")
        shapes = {key: leaf.shape[1:] for key, leaf in blank.items(True, True)}
        given = {key: leaf.shape[axes:] for key, leaf in rows.items(True, True)}
        for key in shapes.keys() & given.keys():
            if shapes[key] != given[key]:
                raise ValueError(
                    f"A row's {key!r} has shape {[*shapes[key]]}, not {[*given[key]]}. Reshape it."
                )
        lacking, new = shapes.keys() - given.keys(), given.keys() - shapes.keys()
        if lacking and new:
            raise ValueError(
                f"This write lacks {[*lacking]} and has the new {[*new]}. Mend a misspelt key, or "
                "write the fields that it lacks too."
            )
        self.native.add_fields(rows[(0,) * axes])
        rows = rows.copy()
        for key in lacking:
            rows.set(key, blank.get(key).new_zeros(lead + shapes[key], device=rows.device))
        return rows

    def assign(self, index: Any, value: Any, streams_first: bool = False) -> None:
        """Overwrite held rows, or one field of them all. Other rows get zeros in a new field."""
        if is_key(index):
            self.update_field(self.select(slice(None), streams_first), index, value, may_add=True)
        else:
            self.update(self.select(index, streams_first), value, isinstance(value, Mapping))

    __setitem__ = assign

    def update_field(self, slots: Any, key: Any, value: Any, may_add: bool = False) -> None:
        """A stored field takes any value that broadcasts to it."""
        if (column := core.read_column(self.native, as_key(key), slots)) is not None:
            column[...] = torch.as_tensor(value)
        self.update(slots, TensorDict({key: value if column is None else column}), may_add)

    def update(self, slots: Any, rows: Any, may_add: bool) -> None:
        ids = core.row_ids(self.native, slots)
        fields = TensorDict(containers.to_fields(rows, torch.Size(ids.shape)), ids.shape)
        fields = fields.exclude(*containers.marks_of(fields))
        if may_add and ids.size:
            self.native.add_fields(fields[(0,) * ids.ndim])
            self.is_marked = None
        core.replace_fields(self.native, ids, fields)

    # Reading

    def unpack(self, batch: Any, keeps_info: bool = False) -> tuple[Any, dict[Any, Any]]:
        """One of rbpipe's batches as its fields, and what says which rows those are."""
        entries = containers.as_plain(batch)
        del entries["row_id"]
        if self.is_marked is None:
            self.is_marked = containers.is_marked(batch)
        take = entries.get if keeps_info and not self.is_marked else entries.pop
        return batch, {key: take(key) for key in ("priority_weight", "index") if key in entries}

    def as_written(self, fields: Any) -> Any:
        return containers.from_fields(fields) if self.is_marked else fields

    def collate(self, rows: Any) -> Any:
        return rows

    def read(self, slots: Any) -> tuple[Any, torch.Tensor]:
        """The rows as they were written, and their slots."""
        fields, info = self.unpack(self.native[slots])
        return self.as_written(fields), info["index"]

    def guarded(self, rows: Any, index: Any) -> Any:
        """Read-only, if this index gives a view in TorchRL."""
        if any(map(np.ndim, index if isinstance(index, tuple) else [index])):
            return rows
        return read_only(rows, is_whole=type(index) is slice and index == slice(None))

    def column(self, key: Any, streams_first: bool = False) -> Any:
        """A field of numbers, without reading the others. None for any other key."""
        slots = self.select(slice(None), streams_first)
        return read_only(core.read_column(self.native, as_key(key), slots))

    def get(self, index: Any) -> Any:
        if is_key(index):
            column = self.column(index)
            return self[:][index] if column is None else column
        return self.guarded(self.read(self.select(index))[0], index)

    __getitem__ = get

    @property
    def _storage(self) -> Any:
        rows: Any = self[:] if self.initialized else None
        if isinstance(rows, dict):
            return MappingProxyType(rows)
        return rows.lock_() if is_tensor_collection(rows) else rows

    def __iter__(self) -> Any:
        return (self[place] for place in range(self.shape[0]))


class LazyTensorStorage(Storage):
    def __init__(
        self, max_size: int, *, device: Any = "cpu", ndim: int = 1, **options: Any
    ) -> None:
        super().__init__(max_size, device, ndim, **options)


class TensorStorage(Storage):
    """It begins with a copy of ``storage``."""

    def __init__(
        self,
        storage: Any,
        max_size: int | None = None,
        *,
        device: Any = "cpu",
        ndim: int = 1,
        **options: Any,
    ) -> None:
        rows = containers.leading_shape(storage, 1).numel()
        refuse(self, "ndim", ndim, 1, None)
        refuse(self, "max_size", max_size, None, rows)
        super().__init__(rows, device, 1, **options)
        self.first_rows = storage


class LazyMemmapStorage(Storage):
    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: Any = None,
        device: Any = "cpu",
        ndim: int = 1,
        **options: Any,
    ) -> None:
        refuse(self, "device", str(device), "cpu", "auto", "None")
        super().__init__(max_size, "cpu", ndim, **options)
        self.scratch_dir = scratch_dir

    def create(self, shared: bool) -> Any:
        folder = self.scratch_dir
        return rbpipe.LazyMemmapStorage(
            self.max_size, scratch_dir=folder, ndim=self.ndim, shared=shared
        )


class CompressedListStorage(Storage):
    """Its large fields are compressed without loss."""

    def __init__(self, max_size: int, *, device: Any = "cpu", **options: Any) -> None:
        refuse(self, "device", str(device), "cpu")
        super().__init__(max_size, "cpu", 1, **options)

    def _to_compress(self, fields: Any, lead: torch.Size) -> list[Any]:
        return [
            key
            for key, leaf in TensorDict(fields, lead).items(True, True)
            if torch.is_tensor(leaf) and leaf.nbytes >= _WORTH_COMPRESSING * lead.numel()
        ]

    def bytes(self) -> int:
        return int(self.native.stats()["bytes"])
