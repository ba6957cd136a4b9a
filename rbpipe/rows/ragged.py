"""Rows of a field whose first axis varies: as users write them, and as batches show them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor

from rbpipe.arguments import Key, as_key, spell
from rbpipe.kernels.reading import pad
from rbpipe.rows.convert import as_array, cast

PADDED, JAGGED = "padded", "jagged"

UNTYPED = torch.bits8  # stands for the type of empty lists


def pad_key(key: Key) -> Key:
    return (*key[:-1], f"{key[-1]}_is_pad")


def lengths_from(ends: np.ndarray) -> np.ndarray:
    lengths = ends.copy()  # np.diff takes ten times as long on a batch
    lengths[1:] -= ends[:-1]
    return lengths


@dataclass(frozen=True)
class Ragged:
    """The rows' items one after the other, and where each row ends. It indexes as its rows do."""

    items: torch.Tensor
    ends: np.ndarray
    shape: tuple[int, ...]  # in which the rows are arranged

    @classmethod
    def of(cls, items: torch.Tensor, lengths: Any, shape: Sequence[int] | None = None) -> "Ragged":
        ends = np.cumsum(lengths, dtype=np.int64)
        return cls(items, ends, ends.shape if shape is None else tuple(shape))

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        lengths = np.concatenate([part.lengths for part in parts])
        return cls.of(torch.cat([part.items for part in parts]), lengths)

    @property
    def lengths(self) -> np.ndarray:
        return lengths_from(self.ends)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, rows: Any) -> "Ragged":
        lengths = self.lengths[rows]
        ends = np.cumsum(lengths)
        places = np.repeat(self.ends[rows] - ends, lengths) + np.arange(lengths.sum())
        return Ragged(self.items.index_select(0, torch.from_numpy(places)), ends, ends.shape)

    def cast(self, key: Key, dtype: torch.dtype, declared: bool) -> "Ragged":
        """Flat, contiguous and of that type."""
        items = cast(key, self.items.cpu(), dtype, declared).contiguous()
        return Ragged(items, self.ends, self.ends.shape)

    def rows(self) -> list[torch.Tensor]:
        return list(self.items.split(self.lengths.tolist()))

    def padded(self) -> tuple[torch.Tensor, torch.Tensor]:
        """With zeros up to the longest row, and a mask that is true on those."""
        longest, each = int(self.lengths.max(initial=0)), self.items.shape[1:]
        values = torch.empty((*self.shape, longest, *each), dtype=self.items.dtype, device="cpu")
        is_pad = np.empty((len(self), longest), bool)
        items, size = self.items.contiguous(), each.numel() * self.items.itemsize
        pad(items.data_ptr(), self.ends, size, values.data_ptr(), is_pad)
        return values, torch.from_numpy(is_pad.reshape(*self.shape, longest))


def as_jagged(fields: Sequence[Ragged], offsets: dict[bytes, torch.Tensor]) -> list[torch.Tensor]:
    """Those with the same lengths share their ``offsets``, or torch would not combine them."""
    tensors = []
    for field in fields:
        own = offsets.setdefault(field.ends.tobytes(), torch.from_numpy(np.append(0, field.ends)))
        lengths = field.lengths.tolist() or [0]
        limits = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}
        tensors.append(torch.nested.nested_tensor_from_jagged(field.items, own, **limits))
    return tensors


def as_ragged(key: Key, value: Any, dims: int, is_pad: Any) -> tuple[Ragged, torch.dtype]:
    """A written field whose first ``dims`` axes count rows; and the type for a new column."""
    value = value.tolist() if is_non_tensor(value) else value
    if isinstance(value, torch.Tensor) and value.is_nested:
        value = [row.detach() for row in value.unbind()]
    if is_pad is None and dims and isinstance(value, list | tuple):
        return _from_lists(key, value, dims)
    values, dtype = _numbers(key, value, dims + 1)
    shape, longest = values.shape[:dims], values.shape[dims]
    if is_pad is None:
        return Ragged.of(values.flatten(0, dims), np.full(shape.numel(), longest), shape), dtype
    is_real = ~_numbers(pad_key(key), is_pad, 0)[0].bool()
    if is_real.shape != values.shape[: dims + 1]:
        raise ValueError(
            f"{spell(pad_key(key))} has shape {list(is_real.shape)}, which does not begin that of "
            f"{spell(key)}, {list(values.shape)}. Change the two together."
        )
    lengths = is_real.sum(dim=-1).cpu().numpy().ravel()
    return Ragged.of(values[is_real.to(values.device)], lengths, shape), dtype


def _numbers(key: Key, value: Any, least_axes: int) -> tuple[torch.Tensor, torch.dtype]:
    values, dtype = as_array(key, value)
    if dtype is None or values.ndim < least_axes:
        raise ValueError(
            f"{spell(key)} is ragged, so each row needs numbers with an axis whose length may "
            "vary. Give add() one tensor, and extend() a list with a tensor for each row."
        )
    return values, UNTYPED if isinstance(value, list | tuple) and not values.numel() else dtype


def _from_lists(key: Key, value: Sequence[Any], dims: int) -> tuple[Ragged, torch.dtype]:
    shape = [len(value)]
    for _ in range(dims - 1):
        if len(sizes := set(map(len, value))) > 1:
            raise ValueError(f"{spell(key)} needs the same number of rows in each of its lists.")
        shape.append(sizes.pop() if sizes else 0)
        value = [row for rows in value for row in rows]
    rows = [_numbers(key, row, 1) for row in value]
    # An empty list has no type or shape to speak of.
    filled = [each for each in rows if len(each[0])] or rows[:1] or [(torch.zeros(0), UNTYPED)]
    if len(shapes := {tuple(row.shape[1:]) for row, _ in filled}) > 1:
        raise ValueError(f"Only the first axis of {spell(key)} may vary, and it has {shapes}.")
    pieces, dtypes = zip(*filled, strict=True)
    if len({piece.dtype for piece in pieces}) > 1:
        wide = torch.float64 if any(dtype.is_floating_point for dtype in dtypes) else torch.int64
        pieces = tuple(cast(key, piece, wide, False) for piece in pieces)
    dtype = next((each for each in dtypes if each.is_floating_point), dtypes[0])
    return Ragged.of(torch.cat(pieces), [len(row) for row, _ in rows], shape), dtype


def padded_alike(batches: Sequence[Any], keys: Iterable[Key] | None = None) -> None:
    """Pad these fields, or any that have a mask, to their longest row in any of the batches."""
    first = batches[0]
    if keys is None:
        keys = (
            map(as_key, list(first.keys(True, True))) if isinstance(first, TensorDictBase) else ()
        )
    for key in keys:
        masks = [batch.get(pad_key(key), None) for batch in batches]
        if any(mask is None for mask in masks):
            continue
        axis, longest = masks[0].ndim - 1, max(mask.shape[-1] for mask in masks)
        for batch, mask in zip(batches, masks, strict=True):
            if lacking := longest - mask.shape[-1]:
                widths = (0, 0) * (batch[key].ndim - axis - 1) + (0, lacking)
                batch[key] = torch.nn.functional.pad(batch[key], widths)
                batch[pad_key(key)] = torch.nn.functional.pad(mask, (0, lacking), value=True)
