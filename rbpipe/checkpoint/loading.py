"""A checkpoint's rows into a new table, which may be of another kind and capacity."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rbpipe.arguments import spell
from rbpipe.checkpoint import chunks, folder, retention
from rbpipe.checkpoint.manifest import CheckpointError
from rbpipe.kernels.ring import CLOSED, CUT, FIRST, FLOOR, HEAD, ORIGIN, TAIL
from rbpipe.rows.ragged import Ragged
from rbpipe.rows.schema import Field, Leaves, Schema, lookup, some_rows
from rbpipe.storage.columns.column import Kept
from rbpipe.storage.columns.objects import OBJECTS
from rbpipe.storage.layout import COMPRESSED
from rbpipe.storage.storages import LazyMemmapStorage, Storage
from rbpipe.storage.table import Table
from rbpipe.storage.timeline import Runs, ranges
from rbpipe.storage.unordered import UnorderedTimeline
from rbpipe.store.store import Store


def layout_for(
    store: Store,
    saved: Mapping[str, Any],
    prefix: str,
    header: Any,
    wider: Schema | None = None,
) -> tuple[Schema, int] | None:
    """The schema and the streams of the table to load into, if there is to be one."""
    storage, current, dtypes = store.config.storage, store.table, store.config.dtypes
    if header["table"] is None:
        return None if current is None else (current.schema, current.timeline.streams)
    schema, streams = Schema.from_json(header["table"]["schema"]), len(header["clock"])
    if wider is not None:
        return (wider, streams)
    own_streams = len(current.timeline.saved_clock()) if current else storage.streams
    if header["ndim"] != storage.ndim or own_streams not in (None, streams):
        raise CheckpointError(
            f"The checkpoint has ndim={header['ndim']} and {streams} stream(s), and this "
            f"storage ndim={storage.ndim} and {own_streams or 'unset'}. Create it to match."
        )
    longest = int((header["clock"][:, HEAD] - header["clock"][:, TAIL]).max())
    if longest > storage.max_size // streams:
        raise CheckpointError(
            f"The checkpoint's rows need max_size={longest * streams} or more, and this "
            f"storage has {storage.max_size}."
        )
    if storage.holds_objects:
        return (Schema([], {}), streams)
    if not schema.fields:
        if not header["rows"]:
            return None if current is None else (current.schema, streams)
        first = Leaves(saved[prefix + header["rows"][0]]["objects"][0], storage.ragged)
        schema = current.schema if current else Schema.infer(first, 0, dtypes)
    faults = current.schema.differences(schema) if current else []
    for key, dtype in dtypes.items():
        found = lookup(key, schema.fields)
        if found is None or schema.fields[found].dtype != dtype:
            faults.append(f"dtypes= makes {spell(key)} {dtype}, which it is not there")
    if faults:
        raise CheckpointError(
            f"The checkpoint's rows do not fit this buffer: {'; '.join(faults)}. Load it into "
            "a new buffer."
        )
    return (schema, streams)


def fill(storage: Storage, table: Table, saved: Mapping[str, Any], prefix: str, header: Any) -> Any:
    """Write the rows anew. With another capacity they move; returns each stream's shift."""
    if header["table"] is None:
        return None
    clock = header["clock"]
    each = (saved[prefix + name] for name in header["rows"])
    encoded = ((chunk, _encoded(chunk, header["table"], table)) for chunk in each)
    if isinstance(table.timeline, UnorderedTimeline):
        return None if retention.fill_unordered(table, header, encoded) else np.zeros(1, np.int64)
    timeline, was_unordered = table.timeline, header["table"]["loose"]
    moved = bool(was_unordered) or header["table"]["geometry"][1] != timeline.length
    shift = -clock[:, TAIL] % timeline.length * moved
    if table.twins is not None:
        table.twins.warned = True  # the saved cuts, which explain a mismatch, come too late
    # A reader that knows no keys of its own trusts the saver's, unless flags are per agent.
    single = all(table.schema.fields[key].shape in ((), (1,)) for key in table.rule.ends)
    taken_over = CUT | FIRST * (isinstance(storage, _AsSaved) and single)
    floors = np.maximum(clock[:, FLOOR], clock[:, HEAD] - timeline.cells)
    timeline.clock[:, [HEAD, TAIL, FLOOR, ORIGIN]] = (floors + shift)[:, None]
    for chunk, columns in encoded:
        if was_unordered:
            start = timeline.clock[0, HEAD] - shift[0]
            chunk["runs"] = np.array([[0, start, start + len(chunk["ids"])]])
        _append_chunk(table, chunk, columns, floors, shift, taken_over)
    if (timeline.clock[:, HEAD] != clock[:, HEAD] + shift).any():
        raise CheckpointError("The checkpoint's parts do not add up to the rows it lists.")
    timeline.clock[:, TAIL], timeline.clock[:, CLOSED] = (
        clock[:, TAIL] + shift,
        clock[:, CLOSED],
    )
    timeline.clock[:, ORIGIN] = np.minimum(header["origins"], floors) + shift
    return shift if moved else None


def _encoded(chunk: Any, meta: Any, table: Table) -> Any:
    holds_objects = not table.schema.fields
    if "objects" in chunk:
        objects = chunk["objects"]
        return table.encode({OBJECTS: objects} if holds_objects else table.schema.stack(objects))
    columns, adopted = chunks.columns_of(chunk, meta, table)
    if holds_objects:
        schema = Schema.from_json(meta["schema"])
        columns = chunks.columns_to_objects(columns, schema, len(chunk["edges"]))
    for key in table.schema.fields.keys() - columns.keys() - adopted.keys():
        columns[key] = _blank(table.schema.fields[key], len(chunk["edges"]))
    return table.encode(columns) | adopted


def _blank(field: Field, rows: int) -> Any:
    """A column of a field that was added after these rows."""
    shape = rows, *field.shape
    if field.ragged:
        items = torch.zeros((0, *field.shape), dtype=field.dtype, device="cpu")
        return Ragged(items, np.zeros(rows, np.int64), (rows,))
    if field.text:
        return np.full(shape, b"" if field.binary else "", object)
    return torch.zeros(shape, dtype=field.dtype, device="cpu")


def _append_chunk(
    table: Table, chunk: Any, columns: Any, floors: Any, shift: Any, taken_over: int
) -> None:
    """Episode ends follow from the rows by this table's rule, and from some saved edge bits."""
    timeline, (streams, starts, stops) = table.timeline, chunk["runs"].T
    ends = np.cumsum(stops - starts)
    counts = stops - np.maximum(starts, floors[streams])
    streams, sources, counts = (each[counts > 0] for each in (streams, ends - counts, counts))
    heads = timeline.clock[streams, HEAD]
    if (counts > timeline.cells).any() or ends[-1] != len(chunk["edges"]):
        raise CheckpointError("The checkpoint's parts do not add up to the rows it lists.")
    for count in np.unique(counts).tolist():
        rows = ranges(sources[counts == count], counts[counts == count])
        own = columns if len(rows) == ends[-1] else some_rows(columns, rows)
        table.append(own, streams[counts == count], count)
    firsts = heads * timeline.streams + streams
    cuts = chunk["edges"][ranges(sources, counts)] & np.uint8(taken_over)
    if cuts.any():
        timeline.edges[timeline.cells_of(timeline.ids_of(Runs(firsts, counts)))] |= cuts
    oldest = heads == floors[streams] + shift[streams]
    timeline.edges[timeline.cells_of(firsts[oldest])] = chunk["edges"][sources[oldest]]


class _AsSaved(LazyMemmapStorage):
    """Keeps the episodes of a checkpoint, whichever keys its sampler ended them by."""


def storage_for(path: str | Path) -> LazyMemmapStorage:
    """An empty storage that the rows of the checkpoint at ``path`` just fit."""
    header = folder.read(path, lambda saved: saved["0/buffer"])
    if header["table"] is None:
        raise CheckpointError(f"{path} holds no rows.")
    clock = header["clock"]
    streams, length = len(clock), (clock[:, HEAD] - clock[:, TAIL]).max(initial=1)
    ragged = Schema.from_json(header["table"]["schema"]).ragged
    twins = [tuple(key) for key in header["table"]["twins"]]
    compress = [own.keys[0] for own in Kept.listed_in(header["table"]) if own.kind == COMPRESSED]
    shape = {"ndim": header["ndim"], "share_next": twins or False, "compress": compress}
    return _AsSaved(streams * length, ragged=ragged, **shape)
