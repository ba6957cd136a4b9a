"""Rows of one schema, packed into records on a timeline."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.episodes import EpisodeRule
from rbpipe.schema import Columns, Schema
from rbpipe.storage import copying
from rbpipe.storage.arena import Directory
from rbpipe.storage.packer import compile_packer
from rbpipe.storage.text import TextTable
from rbpipe.storage.twins import Twins
from rbpipe.timeline import CUT, FIRST, FLOOR, HEAD, Geometry, Timeline, evict

_address = torch.Tensor.data_ptr
_NO_SPILL = np.zeros((0, 0), np.uint8)
_BYTES_PER_THREAD = 2 << 20
THREADED_BYTES = 2 * _BYTES_PER_THREAD
_SCAN_ROWS = 1 << 16


def describe(geometry: Geometry, schema: Schema, twins: list[Key], rule: EpisodeRule) -> Any:
    """The plain data that a table is opened from."""
    return {
        "geometry": list(geometry),
        "schema": schema.to_json(),
        "twins": [list(key) for key in twins],
        "rule": rule.to_json(),
    }


def record_layout(schema: Schema, twins: list[Key]) -> tuple[dict[Key, int], int]:
    """Each stored field's offset, and a record's width. Small fields share the first lines."""
    unstored = {("next", *key) for key in twins}
    offsets, width = {}, 0
    for field in sorted(schema.fields.values(), key=lambda field: (field.nbytes, field.key)):
        if field.key not in unstored:
            offsets[field.key] = width
            width += field.nbytes
    return offsets, width


def as_bytes(column: torch.Tensor) -> torch.Tensor:
    flat = column.reshape(-1)
    flat = flat.as_strided(flat.shape, (1,)) if flat.numel() < 2 else flat
    return flat.view(torch.uint8).reshape(len(column), column.nbytes // max(len(column), 1))


class Table:
    """Writes and reads records. The caller holds the arena's lock, and has checked the rows."""

    device: torch.device | None = None
    upload: Any = staticmethod(torch.from_numpy)  # makes a tensor that lives beside the records

    def __init__(self, directory: Directory) -> None:
        meta, self.directory = directory.meta, directory
        self.schema = schema = Schema.from_json(meta["schema"])
        self.rule = EpisodeRule.from_json(meta["rule"])
        twins = [tuple(key) for key in meta["twins"]]
        self.offsets, self.width = record_layout(schema, twins)
        geometry = Geometry(*meta["geometry"])
        cells = geometry.streams * geometry.cells
        self.records = self._open_records(cells)
        clock = directory.array("clock", (geometry.streams, 4), np.int64)
        self.timeline = Timeline(geometry, clock, directory.array("edges", (cells,), np.uint8))
        self.twins = Twins(directory, self.timeline, schema, twins) if twins else None
        self.text_keys = [key for key, field in schema.fields.items() if field.text]
        self.text = TextTable(directory) if self.text_keys else None
        self.pack = None if twins else compile_packer(schema, self.offsets)
        self._spans = self._spans_of(self.offsets)
        spans = {key: (*self._spans[column], column) for column, key in enumerate(self.offsets)}
        trajectory = spans[self.rule.trajectory] if self.rule.trajectory else (0, 0, 0)
        self._rule_spans = np.array([trajectory, *map(spans.get, self.rule.ends)], np.int64)

    def _open_records(self, cells: int) -> Any:
        return self.directory.array("records", (cells, self.width), np.uint8, bulk=True)

    def _spans_of(self, keys: Iterable[Key]) -> np.ndarray:
        spans = [(self.offsets[key], self.schema.fields[key].nbytes) for key in keys]
        return np.array(spans, np.int64).reshape(-1, 2)

    @property
    def nbytes(self) -> int:
        return sum(getattr(array, "nbytes", 0) for array in self.directory.arrays.values())

    def encode(self, columns: Columns) -> Columns:
        """Columns as they are stored: strings as ids, and everything where the records are."""
        if self.text is not None:
            intern = self.text.intern
            columns = {
                key: torch.from_numpy(intern(column)) if key in self.text_keys else column
                for key, column in columns.items()
            }
        return self._place(columns)

    def _place(self, columns: Columns) -> Columns:
        return {key: column if column.is_cpu else column.cpu() for key, column in columns.items()}

    def append_record(self, record: bytes, stream: int) -> int:
        timeline, packed = self.timeline, np.frombuffer(record, np.uint8)
        edges, clock = timeline.edges, timeline.clock
        slot: int = copying.append_record(
            self.records, edges, clock, self._rule_spans, packed, stream, timeline.length
        )
        return slot

    def append(
        self, columns: Columns, streams: np.ndarray, sources: np.ndarray, count: int
    ) -> None:
        """Add ``count`` encoded rows to each stream, from its ``sources`` row of the columns on.

        Of more rows than fit, the newest are kept, and begin at the slot where the head was;
        unless frame stacks still need rows from before the write, which must stay in step.
        """
        timeline, twins = self.timeline, self.twins
        kept = min(count, timeline.cells)
        sources = sources + (count - kept) if kept < count else sources
        spills = twins.prepare(columns, sources, kept) if twins else _NO_SPILL
        if count > timeline.length:
            skip = -(kept - timeline.length) % timeline.length
            for stream in streams:
                floor, head = timeline.clock[stream, [FLOOR, HEAD]]
                if kept == timeline.cells or floor == head:
                    timeline.restart(stream, head + skip)
        if twins is None:
            self._append(columns, streams, sources, kept)
            return
        for stream, source, spilled in zip(streams, sources, spills, strict=True):
            head = timeline.clock[stream, HEAD]
            evict(timeline.clock, stream, kept, timeline.length, timeline.cells)
            cells = timeline.cells_of(timeline.ids_between(stream, head, head + kept))
            twins.spill(columns, source, cells, spilled)
        self._append(columns, streams, sources, kept)
        for stream, source, spilled in zip(streams, sources, spills, strict=True):
            twins.join(columns, source, stream, spilled)

    def _append(
        self, columns: Columns, streams: np.ndarray, sources: np.ndarray, count: int
    ) -> None:
        timeline = self.timeline
        pointers = np.array([columns[key].data_ptr() for key in self.offsets], np.int64)
        copying.append_columns(
            *(self.records, timeline.edges, timeline.clock, self._rule_spans, self._spans),
            *(pointers, streams, sources, count, timeline.length),
        )

    def check_updatable(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if key not in self.offsets or (self.twins and key in self.twins.keys):
                raise ValueError(
                    f"{spell(key)} is stored once for two rows (share_next), so updating it would "
                    "change the neighbour too. Name only the other fields in share_next=[...]."
                )

    def update(self, ids: np.ndarray, columns: Columns) -> None:
        """Overwrite some encoded fields of held, distinct rows."""
        self._patch(self.timeline.cells_of(ids), columns)
        if not columns.keys().isdisjoint(self.rule.keys):
            self.mark_edges(np.concatenate([ids, ids + self.timeline.streams]))

    def _patch(self, cells: np.ndarray, columns: Columns) -> None:
        header = np.concatenate(
            [[len(cells), len(columns)], self._spans_of(columns).ravel(), cells]
        )
        data = [as_bytes(column).numpy().ravel() for column in columns.values()]
        patch = np.concatenate([header.view(np.uint8), *data, np.zeros(8, np.uint8)])
        patch = patch[: len(patch) & ~7].view(np.int64)
        if not self.directory.arena.shared:
            copying.apply_patch(self.records, patch)
            return
        # Logged first, so that whoever finds this process dead can finish the update.
        if len(self.directory.arrays.get("journal", ())) < len(patch):
            journal = self.directory.arena.allocate((2 * len(patch),), np.int64)
            self.directory.replace(journal=journal)
        journal = self.directory.arrays["journal"]
        journal[1 : len(patch)] = patch[1:]
        journal[0] = patch[0]
        copying.apply_patch(self.records, journal)
        journal[0] = 0

    def mark_edges(self, ids: np.ndarray) -> None:
        """Work out afresh, from their fields, which of these rows open an episode."""
        timeline = self.timeline
        ids = ids[timeline.keeps(ids) & timeline.keeps(ids - timeline.streams)]
        for start in range(0, len(ids), _SCAN_ROWS):
            rows = ids[start : start + _SCAN_ROWS]
            opens = self.rule.begins(self.read_bytes, rows - timeline.streams, rows)
            cells = timeline.cells_of(rows)
            timeline.edges[cells] = timeline.edges[cells] & CUT | opens * np.uint8(FIRST)

    def read_bytes(self, key: Key, ids: np.ndarray) -> np.ndarray:
        offset = self.offsets[key]
        return self.read_records(ids, slice(offset, offset + self.schema.fields[key].nbytes))

    def read_records(self, ids: np.ndarray, span: slice = slice(None)) -> np.ndarray:
        cells = self.timeline.cells_of(ids)
        if len(cells) and (np.diff(cells) == 1).all():
            return self.records[cells[0] : cells[-1] + 1, span]
        return self.records[cells, span]

    def gather(self, cells: np.ndarray, moves: np.ndarray, leaves: list[Any], nbytes: int) -> None:
        """Fill ``leaves`` with fields of the rows in ``cells``; see ``copying.gather``."""
        targets = np.array(list(map(_address, leaves)), np.int64)
        job = (self.records, self.twins.pool if self.twins else _NO_SPILL, cells, moves, targets)
        rows = cells.shape[1]
        if nbytes < THREADED_BYTES or torch.get_num_threads() == 1:
            copying.gather(*job, 0, rows)
            return
        shares = min(torch.get_num_threads(), nbytes // _BYTES_PER_THREAD)
        bounds = [rows * share // shares for share in range(shares + 1)]
        helpers = [
            threading.Thread(target=copying.gather, args=(*job, *bounds[share : share + 2]))
            for share in range(1, shares)
        ]
        for helper in helpers:
            helper.start()
        try:
            copying.gather(*job, 0, bounds[1])
        finally:
            for helper in helpers:
                helper.join()

    def gather_rows(self, ids: np.ndarray, moves: np.ndarray, leaves: list[Any]) -> None:
        targets, timeline = np.array(list(map(_address, leaves)), np.int64), self.timeline
        copying.gather_rows(self.records, ids, timeline.streams, timeline.length, moves, targets)

    def kept_ids(self) -> Iterable[np.ndarray]:
        for _, starts, stops in self.timeline.chunks(max(_SCAN_ROWS // self.timeline.streams, 1)):
            yield self.timeline.ids_of_chunk(starts, stops)

    def text_ids(self, ids: np.ndarray) -> np.ndarray:
        found = [self.read_bytes(key, ids).copy().view(np.int64).ravel() for key in self.text_keys]
        return np.unique(np.concatenate(found))

    def sweep_text(self) -> None:
        if self.text is not None:
            in_use = {i for ids in self.kept_ids() for i in self.text_ids(ids).tolist()}
            self.text.sweep(in_use, len(self.timeline))

    def clear(self) -> None:
        """Drop every row. Positions jump ahead, so slots begin at 0 again and ids are new."""
        timeline = self.timeline
        for stream, head in enumerate(timeline.clock[:, HEAD].tolist()):
            timeline.restart(stream, head + -head % timeline.length)
        if self.twins:
            self.twins.repair()
        self.sweep_text()

    def repair(self) -> None:
        """Make the table whole after a change that stopped part-way."""
        self.timeline.repair()
        journal = self.directory.arrays.get("journal")
        if journal is not None:
            if journal[0]:
                copying.apply_patch(self.records, journal)
                journal[0] = 0
            for ids in self.kept_ids():
                self.mark_edges(ids)
        if self.twins:
            self.twins.repair()
