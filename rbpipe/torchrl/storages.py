"""TorchRL's storages. Each makes one of rbpipe's, and reads rows by TorchRL's kind of index."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection, lazy_stack

import rbpipe
from rbpipe.torchrl import containers
from rbpipe.torchrl.likeness import refuse

UNBOUNDED = 1 << 26
_WORTH_COMPRESSING = 128  # bytes a row


class Storage:
    holds_objects = False
    shared_init = False  # if so, TorchRL's collectors leave the first write to their workers

    def __init__(self, max_size: int, device: Any = "cpu", ndim: int = 1) -> None:
        refuse(self, ndim=(ndim, 1, 2))
        self.max_size, self.ndim = int(max_size), ndim
        self.device = device if device in (None, "auto") else torch.device(device)
        self.first_rows: Any = None
        self.native: Any = None  # the buffer of rbpipe's that has the rows
        self.streams = torch.ones((), dtype=torch.int64)

    def create(self, shared: bool) -> Any:
        device = "cpu" if self.device in (None, "auto") else self.device
        return rbpipe.LazyTensorStorage(self.max_size, device=device, ndim=self.ndim, shared=shared)

    def before_first_write(self, fields: Any, lead: torch.Size) -> None:
        self.lay_out(lead[0] if self.ndim == 2 else 1, [])

    def lay_out(self, streams: int, compress: list[Any]) -> None:
        """Every stream gets its full share of the rows, rounded up."""
        self.native.storage.max_size = self.max_size + -self.max_size % streams
        self.native.storage.compress = compress
        self.streams.fill_(streams)

    def fitted(self, rows: TensorDictBase, axes: int) -> TensorDictBase:
        """A field that only these rows have, or only the earlier ones, is zeros in the others."""
        lead, blank = rows.shape[:axes], self.native[:0].exclude("index", "row_id")
        shapes = {key: leaf.shape[1:] for key, leaf in blank.items(True, True)}
        given = {key: leaf.shape[axes:] for key, leaf in rows.items(True, True)}
        for key in shapes.keys() & given.keys():
            if shapes[key] != given[key]:
                raise ValueError(
                    f"A row's {key!r} has shape {[*shapes[key]]}, not {[*given[key]]}."
                )
        self.native.add_fields(rows[(0,) * axes])
        rows = rows.copy()
        for key in shapes.keys() - given.keys():
            rows.set(key, blank.get(key).new_zeros(lead + shapes[key], device=rows.device))
        return rows

    def __len__(self) -> int:
        return 0 if self.native is None else len(self.native)

    @property
    def initialized(self) -> bool:
        return self.native is not None and self.native.stats()["bytes"] > 0

    @property
    def shape(self) -> torch.Size:
        streams = int(self.streams)
        return torch.Size((len(self) // streams, streams)[: self.ndim])

    @property
    def _storage(self) -> Any:
        rows: Any = self[:] if self.initialized else None
        return rows.lock_() if is_tensor_collection(rows) else rows

    def _length(self) -> int:
        return -(-self.max_size // int(self.streams))

    def coordinates(self, slots: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The time and, with two axes, the stream."""
        return (slots,) if self.ndim == 1 else (slots % self._length(), slots // self._length())

    def slots(self, time: Any, stream: Any) -> Any:
        return stream * self._length() + time

    def grid(self) -> torch.Tensor:
        """The slots that hold rows, by time and stream."""
        time, streams = map(torch.arange, self.shape)
        return self.slots(time[:, None], streams)

    def select(self, index: Any) -> Any:
        """The slots that an index means."""
        if self.ndim == 2:
            return self.grid()[index]
        (index,) = index if isinstance(index, tuple) else (index,)
        if isinstance(index, int | slice):
            return index
        index = torch.as_tensor(index)
        return index.nonzero()[:, 0] if index.dtype is torch.bool else index

    def read(self, slots: Any) -> tuple[Any, torch.Tensor]:
        """The rows as they were written, and their slots."""
        if not self.initialized:
            raise RuntimeError("The storage has never held a row. Write some first.")
        rows = self.native[slots]
        if self.holds_objects:
            found = torch.as_tensor(slots) if isinstance(slots, int) else rows["index"]
            return rows if isinstance(slots, int) else list(rows), found
        entries = containers.as_plain(rows)
        found = entries.pop("index")
        del entries["row_id"]
        return containers.from_fields(rows), found

    def __getitem__(self, index: Any) -> Any:
        return self[:][index] if isinstance(index, str) else self.read(self.select(index))[0]

    get = __getitem__

    def __iter__(self) -> Any:
        return (self[place] for place in range(self.shape[0]))

    def collate(self, rows: Any) -> Any:
        return rows

    def __repr__(self) -> str:
        return f"{type(self).__name__}(len={len(self)}, max_size={self.max_size})"


class LazyTensorStorage(Storage):
    def __init__(
        self,
        max_size: int,
        *,
        device: Any = "cpu",
        ndim: int = 1,
        compilable: bool = False,
        consolidated: bool = False,
        shared_init: bool = False,
        cleanup_memmap: bool = True,
    ) -> None:
        super().__init__(max_size, device, ndim)
        self.shared_init = shared_init


class TensorStorage(Storage):
    """It begins with a copy of ``storage``."""

    def __init__(
        self,
        storage: Any,
        max_size: int | None = None,
        *,
        device: Any = "cpu",
        ndim: int = 1,
        compilable: bool = False,
    ) -> None:
        rows = containers.leading_shape(storage, 1).numel()
        refuse(self, ndim=(ndim, 1, None), max_size=(max_size, None, rows))
        super().__init__(rows, device)
        self.first_rows = storage


class LazyMemmapStorage(Storage):
    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: Any = None,
        device: Any = "cpu",
        ndim: int = 1,
        existsok: bool = False,
        compilable: bool = False,
        shared_init: bool = False,
        auto_cleanup: bool | None = None,
    ) -> None:
        refuse(self, device=(str(device), "cpu", "auto", "None"))
        super().__init__(max_size, "cpu", ndim)
        self.scratch_dir, self.shared_init = scratch_dir, shared_init

    def create(self, shared: bool) -> Any:
        folder = self.scratch_dir
        return rbpipe.LazyMemmapStorage(
            self.max_size, scratch_dir=folder, ndim=self.ndim, shared=shared
        )


class CompressedListStorage(Storage):
    """Its large fields are compressed without loss."""

    def __init__(
        self,
        max_size: int,
        *,
        compression_fn: Any = None,
        decompression_fn: Any = None,
        compression_level: int = 3,
        device: Any = "cpu",
        compilable: bool = False,
    ) -> None:
        functions = {"compression_fn": compression_fn, "decompression_fn": decompression_fn}
        refuse(self, device=(str(device), "cpu"), **{k: (v, None) for k, v in functions.items()})
        super().__init__(max_size)

    def before_first_write(self, fields: Any, lead: torch.Size) -> None:
        large = [
            key
            for key, leaf in TensorDict(fields, lead).items(True, True)
            if torch.is_tensor(leaf) and leaf.nbytes >= _WORTH_COMPRESSING * lead.numel()
        ]
        self.lay_out(1, large)

    def bytes(self) -> int:
        return int(self.native.stats()["bytes"])


class ListStorage(Storage):
    holds_objects = True

    def __init__(
        self, max_size: int | None = None, *, compilable: bool = False, device: Any = None
    ) -> None:
        super().__init__(UNBOUNDED if max_size is None else max_size, device)

    def create(self, shared: bool) -> Any:
        refuse(self, shared=(shared, False))
        return rbpipe.ListStorage(self.max_size)

    def collate(self, rows: Any) -> Any:
        return containers.stacked(rows)


class LazyStackStorage(ListStorage):
    def __init__(
        self,
        max_size: int | None = None,
        *,
        compilable: bool = False,
        stack_dim: int = 0,
        device: Any = None,
    ) -> None:
        refuse(self, stack_dim=(stack_dim, 0))
        super().__init__(max_size, device=device)

    def collate(self, rows: Any) -> Any:
        return lazy_stack(rows) if isinstance(rows[0], TensorDictBase) else super().collate(rows)
