"""Rows as checkpoint parts. A chunk stands alone, and is the same until one of its rows changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rbpipe.arguments import Key
from rbpipe.batch import BOOKKEEPING, Batch
from rbpipe.episodes import EpisodeRule
from rbpipe.sampling.draw import Draw
from rbpipe.sampling.plans import Plan
from rbpipe.schema import Columns, Schema
from rbpipe.storage.arena import Arena, Directory
from rbpipe.storage.objects import OBJECTS
from rbpipe.storage.table import Table, describe, record_layout, under_next
from rbpipe.timeline import Geometry

# Parts of 2 MB are copied fastest. A small buffer gets smaller ones, so that a second save writes
# little, and a huge one larger ones, so that the files stay few.
_SMALLEST, _USUAL, _LARGEST = 1 << 18, 1 << 21, 1 << 23
_OBJECTS_PER_CHUNK = 256


def chunk_steps(table: Table) -> int:
    """How many positions of every stream a chunk covers."""
    if not table.schema.fields:
        return _OBJECTS_PER_CHUNK
    step_bytes = table.timeline.streams * (table.width + 1)
    total = step_bytes * table.timeline.length
    wanted = max(_SMALLEST, min(total // 256, _USUAL), min(total // 4096, _LARGEST))
    return max(wanted // step_bytes, 1)


def export(table: Table, starts: np.ndarray, stops: np.ndarray) -> dict[str, Any]:
    """Positions ``starts`` to ``stops`` of each stream. It may share memory with the table."""
    timeline = table.timeline
    ids = timeline.ids_between(starts, stops)
    cells, used = timeline.cells_of(ids), np.flatnonzero(stops > starts)
    chunk: dict[str, Any] = {
        "runs": np.stack([used, starts[used], stops[used]], axis=1),
        "edges": timeline.edges[cells],
    }
    if table.schema.fields:
        chunk["records"] = table.read_records(ids)
    for column in table.columns:
        chunk |= column.export(table.handles(column, ids))
    if table.twins is not None:
        successors = table.twins.successors(cells)
        spilled = successors < 0
        spilled[np.cumsum((stops - starts)[used]) - 1] = True  # the next row is in another chunk
        sources = successors[spilled]
        spill = np.empty((len(sources), table.twins.pool.shape[1]), np.uint8)
        spill[sources < 0] = table.twins.pool[~sources[sources < 0]]
        for key, at in table.twins.offsets.items():
            offset, size = table.offsets[key], table.schema.fields[key].nbytes
            stored = table.records[sources[sources >= 0], offset : offset + size]
            spill[sources >= 0, at : at + size] = stored
        chunk |= {"spilled": spilled, "spill": spill}
    return chunk


def columns_of(chunk: Mapping[str, Any], schema: Schema, twins: list[Key]) -> Columns:
    """A chunk of records as the columns that were written."""
    records, offsets = chunk["records"], record_layout(schema, under_next(twins))[0]
    raw = {key: records[:, at : at + schema.fields[key].nbytes] for key, at in offsets.items()}
    at = 0
    for key in twins:
        following, size = np.roll(raw[key], -1, axis=0), schema.fields[key].nbytes
        following[chunk["spilled"]] = chunk["spill"][:, at : at + size]
        raw[("next", *key)], at = following, at + size
    columns: Columns = {}
    for key, field in schema.fields.items():
        column = columns[key] = field.from_bytes(raw[key])
        if field.text:
            strings = [chunk["text"][text_id] for text_id in column.view(-1).tolist()]
            columns[key] = np.array(strings, object).reshape(column.shape)
    return columns


def columns_to_objects(columns: Columns, schema: Schema, count: int) -> Columns:
    meta = describe(Geometry(1, count, count), schema, [], EpisodeRule())
    table = Table(Directory(Arena(), meta))
    table.append_now(table.encode(columns), 0, count)
    draw = Draw(table)
    batch = draw.gather(Plan(np.arange(count))).fetch()
    batch = batch.exclude(*BOOKKEEPING) if isinstance(batch, Batch) else batch
    return {OBJECTS: [batch[row] for row in range(count)]}
