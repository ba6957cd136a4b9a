"""TorchRL's storages whose rows are objects of any kind."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, is_tensor_collection, lazy_stack

import rbpipe
from rbpipe.torchrl import containers, core
from rbpipe.torchrl.copies import read_only
from rbpipe.torchrl.options import refuse
from rbpipe.torchrl.storages import Storage

_UNBOUNDED = 1 << 26


class ListStorage(Storage):
    _storage = property(lambda self: self)  # it reads and takes rows as TorchRL's list does

    def __init__(self, max_size: int | None = None, *, device: Any = None, **options: Any) -> None:
        device = None if device == "auto" else device
        super().__init__(_UNBOUNDED if max_size is None else max_size, device, 1, **options)

    def create(self, shared: bool) -> Any:
        refuse(self, "shared", shared, False)
        return rbpipe.ListStorage(self.max_size)

    def _listed(self, data: Any, is_one_row: bool) -> list[Any]:
        if not is_one_row and isinstance(data, Mapping | str) and not is_tensor_collection(data):
            raise TypeError(
                f"A {type(data).__name__} is one row for a {type(self).__name__}. Write it with "
                "add(), or pass a list of rows or a TensorDict."
            )
        rows = [data] if is_one_row else data
        return [row.to(self.device) if self.device and hasattr(row, "to") else row for row in rows]

    def write(self, data: Any, time_axes: int) -> Any:
        rows = self._listed(data, is_one_row=not time_axes)
        if self.max_size == _UNBOUNDED < len(self) + len(rows):
            raise ValueError(f"A ListStorage with no max_size holds {_UNBOUNDED:,} rows at most.")
        slots = self.native.extend(rows)
        return slots if time_axes else int(slots)

    def update(self, slots: Any, rows: Any, may_add: bool) -> None:
        core.replace_objects(self.native, slots, self._listed(rows, isinstance(slots, int)))

    def update_field(self, slots: Any, key: Any, value: Any, may_add: bool = False) -> None:
        raise TypeError(
            f"A {type(self).__name__} has no columns. Assign whole rows: buffer[index] = rows."
        )

    def unpack(self, batch: Any, keeps_info: bool = False) -> tuple[Any, dict[str, Any]]:
        return list(batch), {key: own for key, own in batch.info.items() if key != "row_id"}

    def collate(self, rows: Any) -> Any:
        return containers.stacked(rows)

    def read(self, slots: Any) -> tuple[Any, torch.Tensor]:
        if isinstance(slots, int):
            return self.native[slots], torch.tensor(slots % len(self))
        return super().read(slots)

    def guarded(self, rows: Any, index: Any) -> Any:
        """Any index gives the stored objects in TorchRL, unless they are stacked."""
        is_one_row = isinstance(self.select(index), int)
        if is_one_row or isinstance(rows, list | LazyStackedTensorDict):
            return read_only(rows, is_whole=True)
        return rows


class LazyStackStorage(ListStorage):
    def collate(self, rows: Any) -> Any:
        return lazy_stack(rows) if isinstance(rows[0], TensorDictBase) else super().collate(rows)
