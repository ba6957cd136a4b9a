"""Reading which streams, slots or rows a call means, and the priorities that go with them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rbpipe.batch import BUFFER_ID, PADDING, ROW_ID, Batch, RowList
from rbpipe.kernels.priorities import LARGEST_PRIORITY, first_invalid
from rbpipe.rows.convert import integers, on_host
from rbpipe.rows.schema import Schema, Shape
from rbpipe.sampling.samplers import Sampler, slicing, weighs_every_step
from rbpipe.storage.timeline import Timeline


def ids_field(batch: Any, of_one_buffer: bool = True) -> Any:
    if of_one_buffer and isinstance(batch, Batch | dict) and BUFFER_ID in batch.keys():  # noqa: SIM118
        raise ValueError(
            "This batch has rows of several buffers, whose ids overlap. Give it to the Mixture."
        )
    try:
        return batch[ROW_ID]
    except KeyError:
        raise ValueError(
            f"The batch has no {ROW_ID!r}, which says what rows it holds. Keep that field."
        ) from None


def row_ids(batch: Any, row_dims: Shape = (), of_one_buffer: bool = False) -> np.ndarray:
    ids = integers(ids_field(batch, of_one_buffer), "Row ids")
    if row_dims and ids.shape[ids.ndim - len(row_dims) :] == row_dims:
        return ids.reshape(*ids.shape[: -len(row_dims)], -1)[..., 0]
    return ids


def with_row_dims(ids: np.ndarray, row_dims: Shape) -> np.ndarray:
    """Flat ids as a batch has them."""
    return np.broadcast_to(ids.reshape(-1, *[1] * len(row_dims)), (len(ids), *row_dims)).copy()


def own_row_ids(batch: Any, row_dims: Shape) -> np.ndarray:
    return row_ids(batch, row_dims, True)


def priorities_for(priority: Any, shape: Shape, row_dims: Shape = ()) -> np.ndarray:
    """One checked priority for each row. Over a row's own batch dimensions, the largest counts."""
    values, count = on_host(priority), math.prod(shape)
    if values.dtype != np.float32:
        values = values.astype(np.float64, casting="same_kind")
    given, values = values.shape, values.ravel()
    if (bad := first_invalid(values)) >= 0:
        raise ValueError(
            f"A priority must be a number from 0 to {LARGEST_PRIORITY:.2g}, and number {bad} is "
            f"{values[bad]}. None was changed. Pass the size of an error, as in td_error.abs(), "
            "and look for a diverging loss."
        )
    if given == shape:
        return values
    if not given:
        return values.repeat(count)
    sizes = [size for size in given if size != 1]
    if len(values) == count and (len(sizes) < 2 or sizes == [s for s in shape if s != 1]):
        return values
    if sizes == [size for size in (*shape, *row_dims) if size != 1]:
        return values.reshape(count, -1).max(axis=1)
    raise ValueError(
        f"The priorities have shape {list(given)}, for rows of shape {list(shape)}. Give one a row."
    )


def is_per_slice(rows: np.ndarray, priority: Any) -> bool:
    """Whether they are ``[slices, time]`` rows, with one priority a slice."""
    return rows.ndim == 2 and np.ndim(priority) == 1 and len(priority) == len(rows)


def addressed_priorities(
    target: Any, priority: Any, schema: Schema, sampler: Sampler
) -> tuple[np.ndarray, bool, np.ndarray]:
    """The rows that ``update_priority`` means, whether by id or else by slot, and their values."""
    row_dims, by_id = schema.batch_dims(()), isinstance(target, (Batch, RowList, Mapping))
    rows = own_row_ids(target, row_dims) if by_id else integers(target, "Slots")
    if is_per_slice(rows, priority) and slicing(sampler):
        steps = rows.shape[1] if weighs_every_step(sampler) else 1
        values = priorities_for(priority, rows.shape[:1], row_dims)
        return rows[:, :steps].ravel(), by_id, values.repeat(steps)
    return rows.ravel(), by_id, priorities_for(priority, rows.shape, row_dims)


def ids_in_slots(timeline: Timeline, slots: Any) -> tuple[np.ndarray, Shape | None]:
    """The rows that ``buffer[slots]`` means, and the shape of ``slots`` unless it is a slice."""
    if isinstance(slots, slice):
        ids = timeline.ids_in(np.arange(*slots.indices(timeline.slot_count())))
        return ids[ids != PADDING], None
    wanted = integers(slots, "Slots (to read a field, use buffer[:][key])")
    shape, wanted = wanted.shape, wanted.ravel()
    ids = timeline.ids_in(np.where(wanted < 0, wanted + timeline.slot_count(), wanted))
    if len(vacant := wanted[ids == PADDING]):
        raise IndexError(f"Slot {vacant[0]} holds no row; {len(timeline)} others do.")
    return ids, shape


def check_occupied(slots: np.ndarray, ids: np.ndarray) -> None:
    if len(vacant := slots[(ids == PADDING) & (slots != PADDING)]):
        raise IndexError(f"Slot {vacant[0]} holds no row, so it has no priority.")
