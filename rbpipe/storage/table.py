"""Rows of one schema, packed into records on a timeline."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.atomic import Change, atomically
from rbpipe.episodes import EpisodeRule
from rbpipe.schema import Columns, Schema
from rbpipe.storage import copying
from rbpipe.storage.arena import Directory
from rbpipe.storage.packer import compile_packer
from rbpipe.storage.text import TextTable
from rbpipe.storage.twins import Twins
from rbpipe.threads import in_background
from rbpipe.timeline import CUT, FLOOR, HEAD, Geometry, Runs, Timeline, ranges
from rbpipe.values import addresses

_NO_SPILL = np.zeros((0, 0), np.uint8), np.zeros(0, np.int64)
_NO_TRAIL = np.zeros((0, 0, 0), np.int64)
_BYTES_PER_THREAD = 2 << 20
_SCAN_ROWS = 1 << 16


class Placement(NamedTuple):
    """Which rows of some columns go to which streams."""

    streams: np.ndarray
    sources: np.ndarray  # for each stream, its first row in the columns
    counts: np.ndarray  # at most a stream's cells
    positions: np.ndarray  # where that row lands: the stream's head, once the change is made
    cuts: np.ndarray | None = None  # of the columns' rows, those that must begin an episode


def describe(geometry: Geometry, schema: Schema, twins: list[Key], rule: EpisodeRule) -> Any:
    """The plain data that a table is opened from."""
    return {
        "geometry": list(geometry),
        "schema": schema.to_json(),
        "twins": [list(key) for key in twins],
        "rule": rule.to_json(),
    }


def record_layout(schema: Schema, left_out: Iterable[Key] = ()) -> tuple[dict[Key, int], int]:
    """Each stored field's offset, and a record's width. Small fields share the first lines."""
    offsets, width, left_out = {}, 0, set(left_out)
    for field in sorted(schema.fields.values(), key=lambda field: (field.nbytes, field.key)):
        if field.key not in left_out:
            offsets[field.key] = width
            width += field.nbytes
    return offsets, width


def under_next(keys: Iterable[Key]) -> list[Key]:
    return [("next", *key) for key in keys]


def as_bytes(column: torch.Tensor) -> torch.Tensor:
    flat = column.reshape(-1)
    flat = flat.as_strided(flat.shape, (1,)) if flat.numel() < 2 else flat
    return flat.view(torch.uint8).reshape(len(column), column.nbytes // max(len(column), 1))


class Table:
    """Reads records, and prepares changes to them. The caller holds the lock and has checked."""

    device: torch.device | None = None
    upload: Any = staticmethod(torch.from_numpy)  # makes a tensor that lives beside the records

    def __init__(self, directory: Directory) -> None:
        meta, self.directory = directory.meta, directory
        self.schema = schema = Schema.from_json(meta["schema"])
        self.rule = EpisodeRule.from_json(meta["rule"])
        twins = [tuple(key) for key in meta["twins"]]
        self.offsets, self.width = record_layout(schema, under_next(twins))
        geometry = Geometry(*meta["geometry"])
        cells = geometry.streams * geometry.cells
        self._host_offsets, width = record_layout(schema, [*under_next(twins), *self._elsewhere()])
        self._host = directory.array("records", (cells, width), np.uint8, bulk=True)
        self.records: Any = self._host
        clock = directory.array("clock", (geometry.streams, 4), np.int64)
        self.timeline = Timeline(geometry, clock, directory.array("edges", (cells,), np.uint8))
        self.twins = Twins(directory, self.timeline, schema, twins) if twins else None
        self.text_keys = [key for key, field in schema.fields.items() if field.text]
        self.text = TextTable(directory) if self.text_keys else None
        self.pack = None if twins else compile_packer(schema, self.offsets)
        self._spans = self._spans_of(self._host_offsets)
        rule = self.rule.for_kernels(schema, self._host_offsets)
        self._state = self._host, self.timeline.edges, clock, rule
        self._ring, self.is_frozen = (geometry.streams, geometry.length), "digest" in meta
        self._scratch = np.empty(len(rule), np.int64)

    def _elsewhere(self) -> list[Key]:
        """The fields that the records in this machine's memory leave out."""
        return []

    def _spans_of(self, keys: Iterable[Key]) -> np.ndarray:
        spans = [(self._host_offsets[key], self.schema.fields[key].nbytes) for key in keys]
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
        return self._moved(columns)

    def _moved(self, columns: Columns) -> Columns:
        return {key: column if column.is_cpu else column.cpu() for key, column in columns.items()}

    def append_record(self, change: Change, record: bytes, stream: int) -> int:
        """Add one packed row, and return its slot."""
        (records, edges, clock, rule), length = self._state, self.timeline.length
        kernel, scratch = copying.append_record, self._scratch
        change.run(kernel, records, edges, clock, rule, scratch, record, stream, length)
        return stream * length + clock.item(stream, HEAD) % length

    def make_room(
        self, change: Change, streams: np.ndarray, sources: np.ndarray, count: int
    ) -> Placement:
        """Where ``count`` rows for each stream go, from its ``sources`` row of some columns on.

        Of more rows than fit, the newest are kept, and begin at the slot where the head was;
        unless frame stacks still need rows from before the write, which must stay in step.
        """
        timeline = self.timeline
        kept, heads = min(count, timeline.cells), timeline.clock[:, HEAD].take(streams)
        if count > timeline.length:
            sources = sources + (count - kept)
            afresh = (timeline.clock[streams, FLOOR] == heads) | (kept == timeline.cells)
            heads[afresh] += -(kept - timeline.length) % timeline.length
            timeline.restart(change, streams[afresh], heads[afresh])
        return Placement(streams, sources, np.array((kept,)).repeat(len(streams)), heads)

    def append(self, change: Change, columns: Columns, placement: Placement) -> None:
        """Add encoded rows."""
        streams, sources, counts, positions, cuts = placement
        on_host = [columns[key] for key in self._host_offsets]
        on_host = on_host if self.device is None else [column.cpu() for column in on_host]
        change.keep((columns, on_host))
        if self.twins is not None:
            self.twins.spill(change, columns, streams, sources, counts)
        rows = self._spans, addresses(on_host), streams, sources, counts
        change.run(copying.append_columns, *self._state, *rows, self.timeline.length)
        if cuts is not None:
            ids = self.timeline.ids_of(Runs(positions * self.timeline.streams + streams, counts))
            self.timeline.cut_before(change, ids[cuts[ranges(sources, counts)]])
        if self.twins is not None:
            self.twins.join(change, columns, streams, sources, counts)

    def append_now(
        self, columns: Columns, source: int, count: int, cuts: np.ndarray | None = None
    ) -> None:
        """Add encoded rows to the one stream of a table that no buffer uses."""

        def prepare(change: Change) -> None:
            stream = np.zeros(1, np.int64)
            placement = self.make_room(change, stream, stream + source, count)
            self.append(change, columns, placement._replace(cuts=cuts))

        atomically(prepare)

    def check_updatable(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if key not in self.offsets or (self.twins and key in self.twins.keys):
                raise ValueError(
                    f"{spell(key)} is stored once for two rows (share_next), so updating it would "
                    "change the neighbour too. Name only the other fields in share_next=[...]."
                )

    def update(self, change: Change, ids: np.ndarray, columns: Columns) -> None:
        """Overwrite some encoded fields of held, distinct rows."""
        keys = [key for key in columns if key in self._host_offsets]
        cells = self.timeline.cells_of(ids)
        header = np.concatenate([[len(ids), len(keys)], self._spans_of(keys).ravel(), cells])
        data = [as_bytes(columns[key]).cpu().numpy().ravel() for key in keys]
        patch = np.concatenate([header.view(np.uint8), *data, np.zeros(8, "u1")])
        patch = patch[: len(patch) & ~7].view(np.int64)
        if self.directory.arena.shared:
            self._journal(change, patch)
        change.run(copying.apply_patch, self._host, patch)
        if not columns.keys().isdisjoint(self.rule.keys):
            touched = np.concatenate([ids, ids + self.timeline.streams])
            change.run(copying.mark_edges, *self._state, touched)

    def _journal(self, change: Change, patch: np.ndarray) -> None:
        """Log the patch first, so that whoever finds this process dead can finish the update."""
        if len(self.directory.arrays.get("journal", ())) < len(patch):
            self.directory.replace(journal=self.directory.allocate((2 * len(patch),), np.int64))
        journal = self.directory.arrays["journal"]
        journal[1 : len(patch)] = patch[1:]
        change.put(journal, 0, patch[0])
        change.put_last(journal, 0, 0)

    def mark_all_edges(self) -> None:
        """Work out afresh, from their fields, which rows open an episode."""
        for ids in self.kept_ids():
            copying.mark_edges(*self._state, ids)

    def unmarked_starts(self, ids: np.ndarray) -> np.ndarray:
        """Which of these rows begin an episode, though the row before has no end flag."""
        timeline, before = self.timeline, ids - self.timeline.streams
        starts = ~timeline.keeps(before)
        cut = np.flatnonzero(~starts & (timeline.edges[timeline.cells_of(ids)] & CUT > 0))
        flags = {key: self.read_field(key, before[cut]) for key in self.rule.ends}
        starts[cut] = ~self.rule.flagged(flags, len(cut))
        return starts

    def read_field(self, key: Key, ids: np.ndarray) -> torch.Tensor:
        field, (offset, spill_at) = self.schema.fields[key], self.place_of(key)
        if self.twins is None or spill_at < 0:
            return field.from_bytes(self.read_records(ids, slice(offset, offset + field.nbytes)))
        column = torch.empty((len(ids), *field.shape), dtype=field.dtype, device="cpu")
        move = copying.Move(0, offset, spill_at, False, field.nbytes, 0, 0, field.nbytes)
        unused = torch.empty(len(ids), dtype=torch.int64, device="cpu")
        self.gather(ids, None, np.array([move], np.int64), [column, unused, unused], 0)
        return column

    def read_records(self, ids: np.ndarray, span: slice = slice(None)) -> np.ndarray:
        cells = self.timeline.cells_of(ids)
        if len(cells) and (np.diff(cells) == 1).all():
            return self.records[cells[0] : cells[-1] + 1, span]
        return self.records[cells, span]

    def place_of(self, key: Key) -> tuple[int, int]:
        """A field's ``record_at`` and ``spill_at``; see ``copying.Move``."""
        if key in self.offsets or self.twins is None:
            return self.offsets[key], -1
        return self.offsets[key[1:]], self.twins.offsets[key[1:]]

    def gather(
        self, ids: np.ndarray, trail: Any, moves: np.ndarray, leaves: list[Any], nbytes: int
    ) -> None:
        """Fill ``leaves``; see ``copying.gather``."""
        spill = _NO_SPILL if self.twins is None else (self.twins.pool, self.twins.links)
        job = (
            self.records,
            *spill,
            ids,
            _NO_TRAIL if trail is None else trail,
            moves,
            addresses(leaves),
        )
        if nbytes < 2 * _BYTES_PER_THREAD or torch.get_num_threads() == 1:
            copying.gather(*job, *self._ring, 0, len(ids))
            return
        shares = min(torch.get_num_threads(), nbytes // _BYTES_PER_THREAD)

        def fill(share: int, alive: tuple[Any, ...] = tuple(leaves)) -> None:
            # `alive` outlasts this call, even on a thread that nobody waits for after a Ctrl-C.
            bounds = len(ids) * share // shares, len(ids) * (share + 1) // shares
            copying.gather(*job, *self._ring, *bounds)

        helpers = [in_background(fill, share) for share in range(1, shares)]
        fill(0)
        for helper in helpers:
            helper.result()

    def kept_ids(self) -> Iterable[np.ndarray]:
        for _, starts, stops in self.timeline.chunks(max(_SCAN_ROWS // self.timeline.streams, 1)):
            yield self.timeline.ids_between(starts, stops)

    def text_ids(self, ids: np.ndarray) -> np.ndarray:
        found = [self.read_field(key, ids).numpy().ravel() for key in self.text_keys]
        return np.unique(np.concatenate(found))

    def sweep_text(self) -> None:
        """Forget the strings that no row holds. No result changes by it."""
        if self.text is not None:
            in_use = {i for ids in self.kept_ids() for i in self.text_ids(ids).tolist()}
            self.text.sweep(in_use, len(self.timeline))

    def clear(self, change: Change) -> None:
        """Drop every row. Positions jump ahead, so slots begin at 0 again and ids are new."""
        timeline = self.timeline
        heads = timeline.clock[:, HEAD]
        timeline.restart(change, np.arange(timeline.streams), heads + -heads % timeline.length)
        if self.twins:
            self.twins.clear(change)

    def repair(self) -> None:
        """Make the table whole after a process was killed in the middle of a change."""
        self.timeline.repair()
        journal = self.directory.arrays.get("journal")
        if journal is not None:
            if journal[0]:
                copying.apply_patch(self.records, journal)
                journal[0] = 0
            self.mark_all_edges()
        if self.twins:
            self.twins.repair()
