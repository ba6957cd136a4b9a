"""Rows of one schema, packed into records on a timeline."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.episodes import EpisodeRule
from rbpipe.loose import TALLY, LooseTimeline
from rbpipe.native import compiled
from rbpipe.schema import Columns, Schema
from rbpipe.storage import copying, gathering
from rbpipe.storage.apart import Apart, Kept, Site, site_name
from rbpipe.storage.arena import Directory
from rbpipe.storage.blobs import Blobs
from rbpipe.storage.bounds import EpisodeIndex
from rbpipe.storage.columns import Column
from rbpipe.storage.compressed import Compressed
from rbpipe.storage.layout import BYTES, COMPRESSED, RAGGED, as_stored, record_layout, under_next
from rbpipe.storage.objects import Objects
from rbpipe.storage.origins import steps_before
from rbpipe.storage.packer import compile_packer
from rbpipe.storage.paging import Pager
from rbpipe.storage.text import Text
from rbpipe.storage.tokens import RaggedRows
from rbpipe.storage.twins import Twins
from rbpipe.timeline import (
    CLOCK_COLUMNS,
    CUT,
    FLOOR,
    HEAD,
    ORIGIN,
    Geometry,
    Runs,
    Timeline,
    ranges,
)
from rbpipe.values import addresses, as_bytes

_SCAN_ROWS = 1 << 16


class Placement(NamedTuple):
    """Which rows of some columns go to which streams."""

    streams: np.ndarray
    sources: np.ndarray  # for each stream, its first row in the columns
    counts: np.ndarray  # at most a stream's cells
    positions: np.ndarray  # where that row lands: the stream's head, unless it restarts
    cuts: np.ndarray | None = None  # of the columns' rows, those that must begin an episode
    origins: np.ndarray | None = None  # if they replace all rows, where their first episodes began
    restarts: Any = None  # of the streams, those that drop their rows and go on from there


class Table:
    """Reads and changes records. The caller holds the lock and has checked."""

    device: torch.device | None = None
    upload: Any = staticmethod(torch.from_numpy)  # makes a tensor that lives beside the records
    kinds: ClassVar[dict[str, type[Apart]]] = {
        COMPRESSED: Compressed,
        BYTES: Blobs,
        RAGGED: RaggedRows,
    }

    def __init__(self, directory: Directory) -> None:
        meta, self.directory = directory.meta, directory
        self.schema, kept = Schema.from_json(meta["schema"]), Kept.listed_in(meta)
        self.stored = schema = as_stored(self.schema, kept)
        self.rule = EpisodeRule.from_json(meta["rule"])
        twins = [tuple(key) for key in meta["twins"]]
        self.offsets, self.width = record_layout(schema, under_next(twins))
        geometry = Geometry(*meta["geometry"])
        cells = geometry.streams * geometry.cells
        self._host_offsets, width = record_layout(schema, [*under_next(twins), *self._elsewhere()])
        self._host = directory.array("records", (cells, width), np.uint8, bulk=True)
        self.records: Any = self._host
        clock = directory.array("clock", (geometry.streams, CLOCK_COLUMNS), np.int64)
        edges = directory.array("edges", (cells,), np.uint8)
        self.timeline = Timeline(geometry, clock, edges)
        if meta["loose"]:
            tally = directory.array("loose", (TALLY,), np.int64)
            self.timeline = LooseTimeline(geometry, clock, edges, tally)
        self.twins = Twins(directory, self.timeline, schema, twins) if twins else None
        texts = [key for key, field in schema.fields.items() if field.text and not field.binary]
        self.text = Text(directory, texts) if texts else None
        self.apart = [self._open_column(*each) for each in enumerate(kept)]
        self.columns: list[Column] = [*filter(None, [self.text]), *self.apart]
        self.columns += [] if schema.fields else [Objects(directory, self.timeline)]
        self.column_of = {key: column for column in self.columns for key in column.keys}
        is_packable = not (twins or self.columns) and geometry.cells > 1
        self.pack = compile_packer(schema, self.offsets) if is_packable else None
        # How often `update` has changed each field, for whoever keeps what follows from them.
        self._edits = directory.array("edits", (len(schema.fields),), np.int64)
        self._numbers = {key: number for number, key in enumerate(schema.fields)}
        of_rule = [self._numbers[key] for key in self.rule.keys]
        self.episodes = EpisodeIndex(self.timeline, self._edits, of_rule)
        self._spans = self._spans_of(self._host_offsets)
        rule = self.rule.for_kernels(schema, self._host_offsets)
        self._state = self._host, self.timeline.edges, clock, rule
        self._ring, self.is_frozen = (geometry.streams, geometry.length), "digest" in meta
        is_in_a_file = self.is_frozen or directory.arena.on_disk
        self._pager = Pager(self._host, geometry.streams) if is_in_a_file else None
        self._append_block: Any = None
        self.all_streams = np.arange(geometry.streams if is_packable and not meta["loose"] else 0)

    def _open_column(self, number: int, kept: Kept) -> Apart:
        field = self.schema.fields[kept.keys[0]]
        site = Site(self.directory, self.timeline, site_name(number), kept.keys, field)
        return self.kinds[kept.kind](site)

    def _elsewhere(self) -> list[Key]:
        """The fields that the records in this machine's memory leave out."""
        return []

    def _spans_of(self, keys: Iterable[Key]) -> np.ndarray:
        spans = [(self._host_offsets[key], self.stored.fields[key].nbytes) for key in keys]
        return np.array(spans, np.int64).reshape(-1, 2)

    @property
    def nbytes(self) -> int:
        return sum(getattr(array, "nbytes", 0) for array in self.directory.arrays.values())

    def take_turn(self) -> None:
        """On a GPU, order what this thread does next after the last access, on whatever stream."""

    def copy_of(self, batch: Any) -> Any:
        """Of a batch that was gathered earlier. On a device, the caller holds the lock."""
        return batch.clone()

    def edits(self, keys: Iterable[Key]) -> int:
        """Goes up when ``update`` changes one of these fields."""
        return sum(self._edits.item(self._numbers[key]) for key in keys)

    def encode(self, columns: Columns, *going_on: np.ndarray) -> Columns:
        """Columns as they are stored: with handles for values, and where the records are.

        ``going_on`` is the streams that they are for, and each one's first row among them.
        """
        for column in self.columns:
            if not (keys := [key for key in column.keys if key in columns]):
                continue
            if self.twins is not None and keys[0] in self.twins.keys:
                columns = columns | self.twins.encode(column, columns, *going_on)
            else:
                columns = columns | {key: column.encode(columns[key]) for key in keys}
        return self._moved(columns) if self.offsets else columns

    def _moved(self, columns: Columns) -> Columns:
        return {key: column if column.is_cpu else column.cpu() for key, column in columns.items()}

    def append_block(self, block: bytes, streams: np.ndarray, steps: int) -> np.ndarray:
        """Add what ``pack`` gave, and return the slots, stream by stream."""
        slots = np.empty(len(streams) * steps, np.int64)
        if self._append_block is None:
            fixed = *self._state, self._spans, self.timeline.length
            kernel = compiled(copying.append_block, (*fixed, block, streams, steps, slots))
            self._append_block = functools.partial(kernel, *fixed)
        self._append_block(block, streams, steps, slots)
        return slots

    def placement(
        self,
        columns: Columns,
        streams: np.ndarray,
        sources: np.ndarray,
        count: int,
        cuts: np.ndarray | None,
    ) -> Placement:
        """Where ``count`` rows for each stream go, from its ``sources`` row of the columns on.

        Of more rows than fit, the newest are kept, and begin at the slot where the head was;
        unless views still need rows from before the write, which must stay in step.
        """
        timeline, origins, afresh = self.timeline, None, None
        kept, heads = min(count, timeline.cells), timeline.clock[:, HEAD].take(streams)
        if count > timeline.length:
            afresh = (timeline.clock[streams, FLOOR] == heads) | (kept == timeline.cells)
            heads[afresh] += -(kept - timeline.length) % timeline.length
        if kept == timeline.cells:
            rows = sources[:, None] + np.arange(count - kept + 1)
            own = [columns[key].cpu() for key in self._host_offsets]
            origins = heads - steps_before(self._state, timeline, own, streams, rows, cuts)
        sources = sources + (count - kept) if count > kept else sources
        counts = np.array((kept,)).repeat(len(streams))
        return Placement(streams, sources, counts, heads, cuts, origins, afresh)

    def append(self, columns: Columns, placement: Placement) -> None:
        """Add encoded rows. If there is no memory for them, nothing changes."""
        streams, sources, counts, positions, cuts, origins, restarts = placement
        on_host = [columns[key] for key in self._host_offsets]
        on_host = on_host if self.device is None else [column.cpu() for column in on_host]
        spills = self.twins.reserve(columns, sources, counts) if self.twins else None
        if restarts is not None:
            self.timeline.restart(streams[restarts], positions[restarts])
        if self.twins is not None and spills is not None:
            self.twins.spill(columns, spills, streams, sources, counts)
        rows = self._spans, addresses(on_host), streams, sources, counts
        copying.append_columns(*self._state, *rows, self.timeline.length)
        if origins is not None:
            self.timeline.clock[streams, ORIGIN] = origins
        if cuts is not None or self.columns:
            runs = Runs(positions * self.timeline.streams + streams, counts)
            for column in self.columns:
                column.append(runs, columns, sources[0])
            if cuts is not None:
                ids = self.timeline.ids_of(runs)
                self.timeline.cut_before(ids[cuts[ranges(sources, counts)]])
        if self.twins is not None:
            self.twins.join(columns, streams, sources, counts)

    def append_now(
        self, columns: Columns, source: int, count: int, cuts: np.ndarray | None = None
    ) -> None:
        """Add encoded rows to the one stream of a table that no buffer uses."""
        stream = np.zeros(1, np.int64)
        self.append(columns, self.placement(columns, stream, stream + source, count, cuts))

    def check_updatable(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if key not in self.offsets or (self.twins and key in self.twins.keys):
                raise ValueError(
                    f"{spell(key)} is stored once for two rows (share_next), so updating it would "
                    "change the neighbour too. Name only the other fields in share_next=[...]."
                )

    def update(self, ids: np.ndarray, columns: Columns) -> None:
        """Overwrite some encoded fields of held, distinct rows."""
        keys = [key for key in columns if key in self._host_offsets]
        cells = self.timeline.cells_of(ids)
        header = np.concatenate([[len(ids), len(keys)], self._spans_of(keys).ravel(), cells])
        data = [as_bytes(columns[key]).cpu().numpy().ravel() for key in keys]
        patch = np.concatenate([header.view(np.uint8), *data, np.zeros(8, "u1")])
        patch = patch[: len(patch) & ~7].view(np.int64)
        # Whoever finds this process dead finishes the update from the journal.
        journal = self._journal(patch) if self.directory.arena.shared else None
        self._edits[[self._numbers[key] for key in columns]] += 1
        copying.apply_patch(self._host, patch)
        if not columns.keys().isdisjoint(self.rule.keys):
            copying.mark_edges(*self._state, np.concatenate([ids, ids + self.timeline.streams]))
        if journal is not None:
            journal[0] = 0

    def _journal(self, patch: np.ndarray) -> np.ndarray:
        if len(self.directory.arrays.get("journal", ())) < len(patch):
            self.directory.replace(journal=self.directory.allocate((2 * len(patch),), np.int64))
        journal = self.directory.arrays["journal"]
        journal[1 : len(patch)] = patch[1:]
        journal[0] = patch[0]
        return journal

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
        """As the records hold it, which may be as handles."""
        field, (offset, spill_at) = self.stored.fields[key], self.place_of(key)
        if self.twins is None or spill_at < 0:
            return field.from_bytes(self.read_records(ids, slice(offset, offset + field.nbytes)))
        column = torch.empty((len(ids), *field.shape), dtype=field.dtype, device="cpu")
        move = gathering.Move(
            0, offset, spill_at, gathering.NEVER, field.nbytes, 0, 0, field.nbytes
        )
        unused = torch.empty(len(ids), dtype=torch.int64, device="cpu")
        self.gather(np.array([move], np.int64), ids, gathering.NO_TRAIL, [column, unused, unused])
        return column

    def read_values(self, key: Key, ids: np.ndarray) -> Any:
        """As they were written: a tensor, ``Ragged`` rows, or an array of strings or objects."""
        column = self.column_of.get(key)
        if not self.schema.fields:
            return self.columns[0].values(ids)
        stored = self.read_field(key, ids)
        return stored if column is None else column.values(stored.numpy())

    def places_of(self, ids: np.ndarray) -> np.ndarray:
        """Where in ``records`` these rows are."""
        return self.timeline.cells_of(ids)

    def successors(self, ids: np.ndarray) -> np.ndarray:
        """Where in ``records`` each row's ``next`` values are, or ``~entry`` in the twins' pool."""
        assert self.twins is not None
        return self.twins.successors(self.timeline.cells_of(ids))

    def read_records(self, ids: np.ndarray, span: slice = slice(None)) -> np.ndarray:
        cells = self.places_of(ids)
        if len(cells) and (np.diff(cells) == 1).all():
            return self.records[cells[0] : cells[-1] + 1, span]
        return self.records[cells, span]

    def place_of(self, key: Key) -> tuple[int, int]:
        """A field's ``record_at`` and ``spill_at``; see ``gathering.Move``."""
        if key in self.offsets or self.twins is None:
            return self.offsets[key], -1
        return self.offsets[key[1:]], self.twins.offsets[key[1:]]

    def kernel_for(self, moves: np.ndarray) -> Any:
        """``gathering.gather`` with its arguments up to the moves. None if it cannot be used."""
        records, twins, rest = self.records, self.twins, (*self._ring, moves)

        def with_twins(*job: Any) -> bool:
            assert twins is not None  # whose pool is replaced as it grows
            return gathering.gather(records, twins.pool, twins.links, *rest, *job)

        plain = functools.partial(gathering.gather, records, *gathering.NO_SPILL, *rest)
        kernel: Any = plain if twins is None else with_twins
        return kernel if self._pager is None else self._pager.ahead_of(kernel, moves)

    def gather(
        self,
        moves: np.ndarray,
        ids: np.ndarray,
        trail: np.ndarray,
        leaves: list[Any],
        nbytes: int = 0,
        at: int = 0,
    ) -> None:
        """Fill the leaves from row ``at`` on; see ``gathering.gather``."""
        gathering.gather_in_threads(self.kernel_for(moves), ids, trail, leaves, nbytes, at)

    def kept_ids(self) -> Iterable[np.ndarray]:
        return self.timeline.kept_ids(_SCAN_ROWS)

    def handles(self, column: Column, ids: np.ndarray) -> np.ndarray:
        """All that these rows have in the column, flat."""
        found = []
        for key in (key for key in column.keys if key in self.stored.fields):
            own = ids if key in self.offsets else ids[self.successors(ids) < 0]
            found.append(self.read_field(key, own).numpy().ravel())
        return np.concatenate(found or [ids])

    def sweep(self, always: bool) -> None:
        """Let the columns forget values that no row holds. No result changes by it."""
        for column in self.columns:
            if always or column.is_overgrown:
                in_use = (self.handles(column, ids) for ids in self.kept_ids())
                column.sweep(in_use, len(self.timeline))

    def clear(self) -> None:
        self.timeline.clear()
        if self.twins:
            self.twins.clear()
        for column in self.columns:
            column.clear()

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
