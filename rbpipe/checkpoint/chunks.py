"""Rows as checkpoint parts. A chunk stands alone, and is the same until one of its rows changes."""

import bisect
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from rbpipe.arguments import Key
from rbpipe.batch import BOOKKEEPING, Batch
from rbpipe.kernels.ring import CUT, FLOOR, HEAD
from rbpipe.rows.episodes import EpisodeRule
from rbpipe.rows.ragged import pad_key
from rbpipe.rows.schema import Columns, Field, Schema
from rbpipe.sampling.plans import Plan
from rbpipe.storage.arena import Arena, Directory
from rbpipe.storage.columns.column import Apart, Kept, distinct
from rbpipe.storage.columns.objects import OBJECTS
from rbpipe.storage.layout import as_stored, describe, record_layout, under_next
from rbpipe.storage.table import Table
from rbpipe.storage.timeline import Geometry, multiples, span
from rbpipe.storage.unordered import UnorderedTimeline
from rbpipe.views.reader import Reader

# Parts of 2 MB are copied fastest. A small buffer gets smaller ones, so that a second save writes
# little, and a huge one larger ones, so that the files stay few.
_SMALLEST, _USUAL, _LARGEST = 1 << 18, 1 << 21, 1 << 23
_PER_FIELD = 1 << 14  # each field costs some time in each part, which its bytes must outweigh
_OBJECTS_PER_CHUNK = _LEAST_STEPS_APART = 256
# What a value that is kept apart is taken to need. Its true size would move the chunks' bounds.
_SHRINKAGE, _BLOB_BYTES, _RAGGED_ITEMS = 8, 1024, 1024


class RingChunks:
    """The rows of a moment, cut at multiples of some number of steps."""

    def __init__(self, table: Table) -> None:
        timeline, self._cells = table.timeline, table.timeline.cells
        self._floors, self._heads = timeline.clock[:, [FLOOR, HEAD]].T
        self._steps = _chunk_steps(table, timeline.streams, timeline.length)
        self._multiples = multiples(self._floors, self._heads, self._steps)

    def names(self) -> list[str]:
        return [f"rows-{multiple}" for multiple in self._multiples.tolist()]

    def _span(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        return span(self._floors, self._heads, self._steps, self._multiples[number])

    def ids_of(self, table: Table, number: int) -> np.ndarray:
        return table.timeline.ids_between(*self._span(number))

    def export(self, table: Table, number: int) -> dict[str, Any]:
        return export(table, *self._span(number))

    def having(self, row: int) -> int:
        return int(self._multiples.searchsorted(row // len(self._heads) // self._steps))

    def mark(self, cells: np.ndarray) -> None:
        """Set just the cells of these rows."""
        starts, counts = self._floors % self._cells, self._heads - self._floors
        if cells.any():  # left by a save that failed. Otherwise the pages of no row stay unused
            cells[:] = False
        for own, start, stop in zip(
            cells.reshape(-1, self._cells), starts.tolist(), (starts + counts).tolist(), strict=True
        ):
            own[start:stop] = own[: max(stop - self._cells, 0)] = True


class UnorderedChunks:
    """Rows that leave in any order are saved oldest first, each chunk with their ids."""

    def __init__(self, table: Table) -> None:
        timeline = table.timeline
        self._ids = list(timeline.kept_ids(_chunk_steps(table, 1, timeline.streams)))
        self._edges = timeline.edges.copy()  # a row that leaves changes them

    def names(self) -> list[str]:
        return [f"rows-{ids[0]}" for ids in self._ids]

    def ids_of(self, table: Table, number: int) -> np.ndarray:
        return self._ids[number]

    def export(self, table: Table, number: int) -> dict[str, Any]:
        ids = self._ids[number]
        edges = self._edges[table.timeline.cells_of(ids)] & CUT
        return {"ids": ids} | of_rows(table, ids) | {"edges": edges}

    def having(self, row: int) -> int:
        return bisect.bisect_right(self._ids, row, key=lambda ids: ids[0]) - 1

    def mark(self, cells: np.ndarray) -> None:
        cells[:] = self._edges


Chunks: TypeAlias = RingChunks | UnorderedChunks


def as_held(table: Table) -> Chunks:
    return (
        UnorderedChunks(table)
        if isinstance(table.timeline, UnorderedTimeline)
        else RingChunks(table)
    )


def _chunk_steps(table: Table, streams: int, length: int) -> int:
    """How many positions of every stream a chunk covers."""
    if not table.schema.fields:
        return _OBJECTS_PER_CHUNK
    apart = [table.schema.fields[key] for column in table.apart for key in column.keys[:1]]
    beside = sum(map(_usual_bytes, apart))
    step_bytes = streams * (table.width + beside + 1)
    total = step_bytes * length
    wanted = max(_SMALLEST, min(total // 256, _USUAL), min(total // 4096, _LARGEST))
    wanted = max(wanted, _PER_FIELD * len(table.schema.fields))
    # Each chunk repeats the dictionaries that its values need, so it takes enough to pay for them.
    most = max(_LARGEST, _USUAL * len(apart))
    least = min(_LEAST_STEPS_APART, most // step_bytes) if apart else 1
    return max(wanted // step_bytes, least, 1)


def _usual_bytes(field: Field) -> int:
    if field.ragged:
        return _RAGGED_ITEMS * field.nbytes
    return _BLOB_BYTES if field.binary else field.nbytes // _SHRINKAGE


def export(table: Table, starts: np.ndarray, stops: np.ndarray) -> dict[str, Any]:
    """Positions ``starts`` to ``stops`` of each stream. It may share memory with the table."""
    used = np.flatnonzero(stops > starts)
    runs = np.stack([used, starts[used], stops[used]], axis=1)
    return {"runs": runs} | of_rows(table, table.timeline.ids_between(starts, stops))


def shifted(chunk: dict[str, Any], shift: np.ndarray) -> dict[str, Any]:
    """An exported chunk, with each stream's rows so many positions later."""
    runs = chunk["runs"]
    return chunk | {"runs": runs + shift[runs[:, :1]] * [0, 1, 1]}


def of_rows(table: Table, ids: np.ndarray) -> dict[str, Any]:
    chunk: dict[str, Any] = {"edges": table.timeline.edges[table.timeline.cells_of(ids)]}
    if table.schema.fields:
        chunk["records"] = table.read_records(ids)
    for column in table.columns:
        chunk |= column.export(table.handles(column, ids))
    if table.twins is not None:
        successors = table.successors(ids)
        spilled = np.append(successors[:-1] != table.places_of(ids[1:]), True)
        sources = successors[spilled]
        spill = np.empty((len(sources), table.twins.pool.shape[1]), np.uint8)
        spill[sources < 0] = table.twins.pool[~sources[sources < 0]]
        for key, at in table.twins.offsets.items():
            offset, size = table.offsets[key], table.stored.fields[key].nbytes
            stored = table.records[sources[sources >= 0], offset : offset + size]
            spill[sources >= 0, at : at + size] = stored
        chunk |= {"spilled": spilled, "spill": spill}
    if table.apart:
        chunk["records"] = chunk["records"].copy()
        chunk["apart"] = [_numbered(table, column, chunk) for column in table.apart]
    return chunk


def _numbered(table: Table, column: Apart, chunk: dict[str, Any]) -> dict[str, Any]:
    """Replace the column's handles in the chunk by numbers from 0, and return their values."""
    places, size = [], table.stored.fields[column.keys[0]].nbytes
    for key in column.keys:
        record_at, spill_at = table.place_of(key)
        array, at = (chunk["records"], record_at) if spill_at < 0 else (chunk["spill"], spill_at)
        places.append(array[:, at : at + size].view(np.int64))
    handles, numbers = distinct(np.concatenate(places, axis=None))
    for place in places:
        place[:], numbers = numbers[: place.size].reshape(place.shape), numbers[place.size :]
    return column.save(handles)


def columns_of(chunk: Mapping[str, Any], meta: Any, table: Table) -> tuple[Columns, Columns]:
    """A chunk of records as the columns that were written; and those that ``table`` has adopted.

    ``meta`` describes the table that it is from.
    """
    schema, apart = Schema.from_json(meta["schema"]), Kept.listed_in(meta)
    twins = [tuple(key) for key in meta["twins"]]
    columns = _stored_columns(chunk, as_stored(schema, apart), twins)
    adopted: Columns = {}
    for kept, saved in zip(apart, chunk.get("apart", ()), strict=True):
        kind, first = Table.kinds[kept.kind], kept.keys[0]
        column = table.column_of.get(first)
        becomes_twin = table.twins is not None and first in table.twins.keys and first not in twins
        if isinstance(column, kind) and not becomes_twin:
            handles = torch.from_numpy(column.adopt(saved))
            adopted |= {key: handles[columns.pop(key)] for key in kept.keys}
        else:
            values = kind.load(saved, schema.fields[first])
            columns |= {key: values[columns[key].numpy()] for key in kept.keys}
    return columns, adopted


def _stored_columns(chunk: Mapping[str, Any], schema: Schema, twins: list[Key]) -> Columns:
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
        if field.text and not field.binary:
            strings = [chunk["text"][text_id] for text_id in column.view(-1).tolist()]
            columns[key] = np.array(strings, object).reshape(column.shape)
    return columns


def columns_to_objects(columns: Columns, schema: Schema, count: int) -> Columns:
    meta = describe(Geometry(1, count, count), schema, [], EpisodeRule())
    table = Table(Directory(Arena(), meta))
    table.append(table.encode(columns), np.zeros(1, np.int64), count)
    reader = Reader(table)
    # One at a time if they are ragged, so that none is padded.
    pieces, rows = np.split(np.arange(count), count if schema.ragged else 1), []
    for ids in pieces:
        batch = reader.gather(Plan(ids)).fetch()
        if isinstance(batch, Batch):
            batch = batch.exclude(*BOOKKEEPING, *map(pad_key, schema.ragged))
        rows += [batch[row] for row in range(len(ids))]
    return {OBJECTS: rows}
