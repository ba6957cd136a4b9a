"""Rows of one schema, packed into records on a timeline."""

import functools
from collections.abc import Callable, Iterable, Sequence
from operator import call
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch

from rbpipe.arguments import Key
from rbpipe.kernels import writing
from rbpipe.kernels.compiling import bound
from rbpipe.kernels.reading import NEVER, Move
from rbpipe.kernels.ring import CLOCK_COLUMNS, CUT, FLOOR
from rbpipe.rows.convert import addresses, as_bytes
from rbpipe.rows.episodes import EpisodeRule
from rbpipe.rows.schema import Columns, Schema
from rbpipe.storage import gather
from rbpipe.storage.arena import Directory
from rbpipe.storage.columns.column import Apart, Column, Kept, Site, site_name
from rbpipe.storage.columns.compressed import Compressed
from rbpipe.storage.columns.objects import OBJECTS, Objects
from rbpipe.storage.columns.ragged import Blobs, RaggedRows
from rbpipe.storage.columns.text import Text
from rbpipe.storage.episode_index import EpisodeIndex
from rbpipe.storage.layout import BYTES, COMPRESSED, RAGGED, as_stored, record_layout, under_next
from rbpipe.storage.share_next import Twins
from rbpipe.storage.timeline import Geometry, Timeline
from rbpipe.storage.unordered import UnorderedTimeline
from rbpipe.threads import in_shares

# Each field's rows in turn in one block of bytes, or a contiguous tensor for each.
Values: TypeAlias = np.ndarray | list[torch.Tensor]

_NO_COLUMNS, _NO_CUTS = np.zeros(0, np.int64), np.zeros(0, bool)
BYTES_PER_THREAD = 2 << 20
_NO_BLOCK = np.frombuffer(b"", np.uint8)
_LIKE_A_WRITE = _NO_BLOCK, _NO_COLUMNS, _NO_CUTS, _NO_COLUMNS, 0, _NO_COLUMNS
_SCAN_ROWS = 1 << 16
_MOST_BYTES_WITH_GIL = 1 << 20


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
        self.records: Any = directory.array("records", (cells, width), np.uint8, bulk=True)
        clock = directory.array("clock", (geometry.streams, CLOCK_COLUMNS), np.int64)
        edges = directory.array("edges", (cells,), np.uint8)
        self.unsaved = directory.array("unsaved", (cells,), bool)  # what a save has yet to read
        self.timeline = Timeline(geometry, clock, edges)
        if meta["loose"]:
            self.timeline = UnorderedTimeline(geometry, clock, edges, directory.array)
        self.twins = Twins(directory, self.timeline, schema, twins) if twins else None
        texts = [key for key, field in schema.fields.items() if field.text and not field.binary]
        self.text = Text(directory, texts) if texts else None
        self.objects = None if schema.fields else Objects(directory, self.timeline)
        self.apart = [self._open_column(*each) for each in enumerate(kept)]
        self.columns: list[Column] = [*filter(None, [self.text, self.objects]), *self.apart]
        self.column_of = {key: column for column in self.columns for key in column.keys}
        # How often `update` has changed each field, for whoever keeps what follows from them.
        self._edits = directory.array("edits", (len(schema.fields),), np.int64)
        self._numbers = {key: number for number, key in enumerate(schema.fields)}
        of_rule = [self._numbers[key] for key in self.rule.keys]
        self.episodes = EpisodeIndex(self.timeline, self._edits, of_rule)
        flags = self.rule.flag_bytes(schema, self._host_offsets)
        id_key, spans = self.rule.trajectory, self._spans_of(self._host_offsets)
        trajectory = (0, 0) if id_key is None else tuple(self._spans_of([id_key])[0].tolist())
        self._host = writing.Records(self.records, spans, flags, trajectory)
        self.is_frozen = "digest" in meta
        is_in_a_file = self.is_frozen or directory.arena.on_disk
        self._pager = gather.Pager(self.records, geometry.streams) if is_in_a_file else None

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

    def encode(self, columns: Columns, streams: np.ndarray | None = None) -> Columns:
        """Columns as they are stored: with handles for values, and where the records are.

        ``streams`` are those that they will be appended to.
        """
        encoded = dict(columns)
        for column in self.columns:
            keys = [key for key in column.keys if key in columns]
            if keys and self.twins is not None and keys[0] in self.twins.keys:
                encoded |= self.twins.encode(column, columns, streams)
            else:
                encoded |= {key: column.encode(columns[key]) for key in keys}
        return self._moved(encoded) if self.offsets else encoded

    def _moved(self, columns: Columns) -> Columns:
        return {key: column if column.is_cpu else column.cpu() for key, column in columns.items()}

    @functools.cached_property
    def _append(self) -> Callable[..., bool]:
        return bound(writing.append, (self._host, self.timeline.ring), *_LIKE_A_WRITE)

    @functools.cached_property
    def _append_without_gil(self) -> Callable[..., bool]:
        return bound(writing.append_without_gil, (self._host, self.timeline.ring), *_LIKE_A_WRITE)

    def appending(
        self,
        values: Values,
        streams: np.ndarray,
        steps: int,
        slots: np.ndarray,
        cuts: np.ndarray = _NO_CUTS,
    ) -> tuple[Any, ...]:
        """The kernel that appends these, and its arguments. The caller keeps the values alive."""
        if isinstance(values, np.ndarray):
            return self._append, values, _NO_COLUMNS, cuts, streams, steps, slots
        arguments = _NO_BLOCK, addresses(values), cuts, streams, steps, slots
        if len(slots) * self.width <= _MOST_BYTES_WITH_GIL:
            return self._append, *arguments
        return self._append_without_gil, *arguments

    def append(
        self, columns: Columns, streams: np.ndarray, steps: int, cuts: np.ndarray | None = None
    ) -> np.ndarray:
        """Add ``steps`` encoded rows to each stream, and return their slots.

        ``cuts`` marks rows that must begin an episode. If there is no memory, nothing changes.
        """
        on_host = [columns[key] for key in self._host_offsets]
        on_host = on_host if self.device is None else [column.cpu() for column in on_host]
        cuts = _NO_CUTS if cuts is None else np.array(cuts, bool)
        slots = np.empty(len(streams) * steps, np.int64)
        appending = self.appending(on_host, streams.astype(np.int64), steps, slots, cuts)
        if self.twins is not None:
            self.twins.spill(columns, streams, steps)
        if self.objects is not None:
            kept = columns[OBJECTS][-len(streams) * self.timeline.cells :]
            self.objects.put(self.timeline.next_cells(streams, steps), kept)
        call(*appending)
        if self.twins is not None:
            self.twins.join(columns, streams, steps)
        return slots

    def update(self, ids: np.ndarray, columns: Columns) -> None:
        """Overwrite some encoded fields of held, distinct rows."""
        keys = [key for key in columns if key in self._host_offsets]
        cells = self.timeline.cells_of(ids)
        if self.objects is not None:
            self.objects.put(cells, columns[OBJECTS])
            return
        header = np.concatenate([[len(ids), len(keys)], self._spans_of(keys).ravel(), cells])
        data = [as_bytes(columns[key]).cpu().numpy().ravel() for key in keys]
        patch = np.concatenate([header.view(np.uint8), *data, np.zeros(8, "u1")])
        patch = patch[: len(patch) & ~7].view(np.int64)
        # Whoever finds this process dead finishes the update from the journal.
        journal = self._journal(patch) if self.directory.arena.shared else None
        self._edits[[self._numbers[key] for key in columns]] += 1
        writing.apply_patch(self._host.data, patch)
        if not columns.keys().isdisjoint(self.rule.keys):
            self._mark_edges(np.concatenate([ids, ids + self.timeline.streams]))
        if journal is not None:
            journal[0] = 0

    def _journal(self, patch: np.ndarray) -> np.ndarray:
        if len(self.directory.arrays.get("journal", ())) < len(patch):
            self.directory.replace(journal=self.directory.allocate((2 * len(patch),), np.int64))
        journal = self.directory.arrays["journal"]
        journal[1 : len(patch)] = patch[1:]
        journal[0] = patch[0]
        return journal

    def _mark_edges(self, ids: np.ndarray) -> None:
        writing.mark_edges(self._host, self.timeline.ring, ids)

    def mark_all_edges(self) -> None:
        """Work out afresh, from their fields, which rows open an episode."""
        for ids in self.kept_ids():
            self._mark_edges(ids)

    def episode_lengths(self) -> np.ndarray:
        """Of the episodes among ``timeline.held_ids()``."""
        if not isinstance(self.timeline, UnorderedTimeline):
            return self.episodes.runs().lengths
        ids, rule = self.timeline.held_ids(), EpisodeRule.resolve(self.stored, None, None)
        columns = {key: self.read_field(key, ids) for key in rule.keys}
        ends = rule.flagged(columns, len(ids))
        ends[:-1] |= self.timeline.edges[self.timeline.cells_of(ids[1:])] == CUT
        if rule.trajectory is not None:
            ends[:-1] |= np.diff(as_bytes(columns[rule.trajectory]).numpy(), axis=0).any(axis=1)
        ends[-1:] = True
        return np.diff(np.flatnonzero(ends), prepend=-1)

    def unmarked_starts(self, ids: np.ndarray) -> np.ndarray:
        """Which of these rows begin an episode, though the row before has no end flag."""
        timeline, before = self.timeline, ids - self.timeline.streams
        starts = ~timeline.holds(before, FLOOR)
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
        moves = [Move(0, offset, spill_at, NEVER, field.nbytes, 0, 0, field.nbytes)]
        unused = torch.empty(len(ids), dtype=torch.int64, device="cpu")
        self.gather(moves, ids, None, [column, unused, unused])
        return column

    def read_values(self, key: Key, ids: np.ndarray) -> Any:
        """As they were written: a tensor, ``Ragged`` rows, or an array of strings or objects."""
        column = self.column_of.get(key)
        if self.objects is not None:
            return self.objects.values(ids)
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
        """A field's ``record_at`` and ``spill_at``; see ``Move``."""
        if key in self.offsets or self.twins is None:
            return self.offsets[key], -1
        return self.offsets[key[1:]], self.twins.offsets[key[1:]]

    def kernel_for(self, moves: Sequence[Move]) -> gather.Gather | None:
        """None if the records are not in this machine's memory."""
        kernel = gather.prepare(self.records, self.timeline, self.twins, moves)
        return kernel if self._pager is None else self._pager.ahead_of(kernel, moves)

    def gather(
        self,
        moves: Sequence[Move],
        ids: np.ndarray,
        trail: np.ndarray | None,
        leaves: list[torch.Tensor],
        nbytes: int = 0,
        at: int = 0,
    ) -> None:
        """Fill the leaves from row ``at`` on. Torch sets how many threads share a large batch."""
        kernel, targets = self.kernel_for(moves), addresses(leaves)
        assert kernel is not None
        shares = min(torch.get_num_threads(), nbytes // BYTES_PER_THREAD)
        in_shares(
            lambda start, stop: kernel(ids, trail, targets, start, stop, at),
            (),
            len(ids),
            shares,
            leaves,
        )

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
                writing.apply_patch(self.records, journal)
                journal[0] = 0
            self.mark_all_edges()
        if self.twins:
            self.twins.repair()
