"""The storages that users choose from: a capacity, a shape and a place."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from rbpipe.arguments import Key, KeyLike, as_key, count, flag, optional_count
from rbpipe.paths import local_path
from rbpipe.settings import FixedList, Settable, Setting, Use
from rbpipe.storage.arena import Arena, Directory, DiskArena
from rbpipe.storage.device import DeviceTable
from rbpipe.storage.shared_memory import SharedArena
from rbpipe.storage.table import Table
from rbpipe.system import shared_memory_folder

_MOST_ROWS = 1 << 48


def available_device(device: str | torch.device) -> torch.device:
    found = torch.device(device)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if found.type not in ("cpu", "meta", getattr(accelerator, "type", None)):
        raise ValueError(f"device={str(device)!r} is not available on this machine. Use 'cpu'.")
    return found


def _accelerator(name: str, device: Any) -> torch.device | None:
    on_host = device is None or torch.device(device).type == "cpu"
    return None if on_host else available_device(device)


def _twins(name: str, keys: bool | Sequence[KeyLike]) -> bool | list[Key]:
    keys = [keys] if isinstance(keys, str) else keys
    return keys if isinstance(keys, bool) else FixedList(map(as_key, keys))


def _keys(name: str, keys: Any) -> list[Key]:
    if not isinstance(keys, str | Sequence):
        raise TypeError(f"{name} takes a list of keys, such as ['observation'], not {keys!r}.")
    return FixedList(map(as_key, [keys] if isinstance(keys, str) else keys))


def _folder(name: str, path: Any) -> Path | None:
    return None if path is None else local_path(name, path).resolve()


class Storage(Settable):
    """Says how many rows a buffer holds and where. Each buffer needs one of its own."""

    _SETTINGS: ClassVar[dict[str, Setting]] = {
        "max_size": Setting(functools.partial(count, most=_MOST_ROWS), Use.ROWS),
        "ndim": Setting(count, Use.BUFFER),
        "streams": Setting(optional_count, Use.ROWS),
        "shared": Setting(flag, Use.BUFFER),
        "share_next": Setting(_twins, Use.ROWS),
        "compress": Setting(_keys, Use.ROWS),
        "ragged": Setting(_keys, Use.ROWS),
        "device": Setting(_accelerator, Use.NONE),
        "holds_objects": Setting(flag, Use.NONE),
    }
    holds_objects = False
    device: torch.device | None = None

    def __init__(
        self,
        max_size: int,
        ndim: int = 1,
        streams: int | None = None,
        shared: bool = False,
        share_next: bool | Sequence[KeyLike] = False,
        compress: Sequence[KeyLike] = (),
        ragged: Sequence[KeyLike] = (),
    ) -> None:
        self.max_size, self.ndim, self.streams, self.shared = max_size, ndim, streams, shared
        self.share_next = _twins("share_next", share_next)
        self.compress = _keys("compress", compress)
        self.ragged = _keys("ragged", ragged)
        self.in_use = False
        check(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.max_size})"


class LazyTensorStorage(Storage):
    """Rows in memory, allocated at the first write.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(3))
        >>> slots = buffer.extend({"x": [1, 2, 3]})
        >>> slot = buffer.add({"x": 4})  # takes the place of the oldest
        >>> buffer[:]["x"].tolist()
        [4, 2, 3]

    Args:
        max_size: How many rows to hold, over all streams. The oldest are overwritten.
        device: Keep the rows on this accelerator, and gather batches there.
        ndim: 1, or 2 for data shaped ``[streams, time]``, with a write head for each stream.
        streams: With ``ndim=2``, how many streams. By default, as many as in the first write.
        shared: Let several processes write and read the buffer.
        share_next: Store a field and its twin under ``"next"`` once: every such field, or a list.
        compress: Keep these fields or nested nodes, and their twins, losslessly compressed.
        ragged: The first axis of these fields varies by row. They are stored without padding.
    """

    _SETTINGS: ClassVar = {"device": Setting(_accelerator, Use.BUFFER)}

    def __init__(
        self,
        max_size: int,
        *,
        device: str | torch.device = "cpu",
        ndim: int = 1,
        streams: int | None = None,
        shared: bool = False,
        share_next: bool | Sequence[KeyLike] = False,
        compress: Sequence[KeyLike] = (),
        ragged: Sequence[KeyLike] = (),
    ) -> None:
        self.device = _accelerator("device", device)
        super().__init__(max_size, ndim, streams, shared, share_next, compress, ragged)


class LazyMemmapStorage(Storage):
    """Rows in a memory-mapped file, for data larger than RAM.

    The file has no name and goes when the buffer does. To keep the rows, use ``dumps``.

    Example:
        >>> import torch
        >>> from rbpipe import LazyMemmapStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyMemmapStorage(1000, scratch_dir="."))
        >>> slots = buffer.extend({"pixels": torch.zeros(10, 84, 84, dtype=torch.uint8)})
        >>> buffer.sample(4)["pixels"].shape
        torch.Size([4, 84, 84])

    Args:
        scratch_dir: A folder on the disk to use. By default, the system's temporary folder.

    The other arguments are those of ``LazyTensorStorage``.
    """

    _SETTINGS: ClassVar = {"scratch_dir": Setting(_folder, Use.BUFFER)}

    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: str | Path | None = None,
        ndim: int = 1,
        streams: int | None = None,
        shared: bool = False,
        share_next: bool | Sequence[KeyLike] = False,
        compress: Sequence[KeyLike] = (),
        ragged: Sequence[KeyLike] = (),
    ) -> None:
        super().__init__(max_size, ndim, streams, shared, share_next, compress, ragged)
        self.scratch_dir = _folder("scratch_dir", scratch_dir)


class ListStorage(Storage):
    """Rows of any shape or type, each kept as a copy. Batches are lists.

    Example:
        >>> from rbpipe import ListStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=ListStorage(100))
        >>> slot = buffer.add({"moves": {"e4"}, "comment": None})
        >>> buffer.sample(2)
        [{'moves': {'e4'}, 'comment': None}, {'moves': {'e4'}, 'comment': None}]
    """

    holds_objects = True

    def __init__(self, max_size: int) -> None:
        super().__init__(max_size)


def check(storage: Storage) -> None:
    """Raise if the settings do not go together."""
    if storage.ndim > 2:
        raise ValueError(f"ndim is 1 for [time] or 2 for [streams, time], not {storage.ndim}.")
    if storage.streams is not None and storage.ndim == 1:
        raise ValueError("streams= needs ndim=2, where the data is [streams, time].")
    if storage.streams is not None and storage.streams > storage.max_size:
        raise ValueError(
            f"max_size={storage.max_size} leaves no row for each of {storage.streams} streams."
        )
    needs_host = storage.shared or storage.share_next or storage.compress or storage.ragged
    if storage.device is not None and needs_host:
        raise ValueError(
            "shared, share_next, compress and ragged need the rows in RAM. Pass device= to the "
            "buffer instead, which moves each batch."
        )
    for name in ("get", "set"):
        if callable(getattr(storage, name, None)):
            raise TypeError(
                f"{type(storage).__name__}.{name} would never be called. Change rows before you "
                "write them, or in the buffer's transform."
            )
    if storage.holds_objects and (storage.ndim != 1 or needs_host):
        raise ValueError(
            "ndim, shared, share_next, compress and ragged need fields. Use LazyTensorStorage."
        )


def new_arena(storage: Storage) -> Arena:
    if isinstance(storage, LazyMemmapStorage):
        folder = storage.scratch_dir
        return SharedArena(folder, on_disk=True) if storage.shared else DiskArena(folder)
    return SharedArena(shared_memory_folder(), on_disk=False) if storage.shared else Arena()


@functools.singledispatch
def open_table(storage: Storage, directory: Directory) -> Table:
    if storage.device is not None:
        return DeviceTable(directory, storage.device)
    return Table(directory)


@functools.singledispatch
def given_rows(storage: Storage, arena: Arena) -> Directory | None:
    """The rows that a storage comes with, which are then read-only."""
    return None
