"""All that the layer needs of rbpipe's buffer and that has no public name there."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rbpipe.internals import HEAD, OBJECTS, Leaves, folder, ids_in_slots, independent
from rbpipe.paths import Place


def row_ids(native: Any, slots: Any) -> np.ndarray:
    """Of the rows that ``native[slots]`` gives, in its shape."""
    store = native.internals.source.store
    with store.lock:
        ids, shape = ids_in_slots(store.table.timeline, slots)
    return ids if shape is None else ids.reshape(shape)


def read_column(native: Any, key: tuple[str, ...], slots: Any) -> torch.Tensor | None:
    """``native[slots][key]``, without the other fields. None unless it is a field of numbers."""
    store = native.internals.source.store
    with store.lock:
        if (field := store.table.schema.fields.get(key)) is None or field.text:
            return None
        ids = row_ids(native, slots)
        values = store.table.read_values(key, ids.ravel())
        return values.reshape(ids.shape + field.shape).to(store.table.device or "cpu")


def replace_fields(native: Any, ids: np.ndarray, fields: Any) -> None:
    """``update_rows`` would take end flags for a slice's marks, and refuse them."""
    store, leaves = native.internals.source.store, Leaves(fields)
    keys = store.table.schema.fields_under(list(leaves.leaves), "The assignment")
    store.update_rows(ids.ravel(), store.table.schema.conform(leaves, ids.shape, keys))


def replace_objects(native: Any, slots: Any, rows: list[Any]) -> None:
    """``update_rows`` for a ``ListStorage``."""
    ids = row_ids(native, slots).ravel()
    if len(ids) != len(rows):
        raise ValueError(f"The index names {len(ids)} rows, and {len(rows)} are given.")
    native.internals.source.store.update_rows(ids, {OBJECTS: list(map(independent, rows))})


def next_step(native: Any) -> int:
    """The place along a stream that the next row takes."""
    if (planner := native.internals.source.store.current()) is None:
        return 0
    return planner.table.timeline.clock.item(0, HEAD) % planner.table.timeline.length


def dump(native: Any, path: Place, extra: bytes) -> None:
    native.internals.dump(path, "all", extra=extra)


def load(native: Any, path: Place, prepare: Callable[[bytes | None], Any]) -> Any:
    """``prepare`` gets the same checkpoint's ``extra`` before the rows load. Returns its result."""

    def prepared(take_on: Callable[[Any], Any], saved: Any) -> Any:
        result = prepare(saved["position"]["loader"] if saved.version > 1 else None)
        take_on(saved)
        return result

    return native.internals.restore_from(
        lambda take_on: folder.read(path, lambda saved: prepared(take_on, saved))
    )
