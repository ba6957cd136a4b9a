"""One store as the parts of a checkpoint, and back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rbpipe.arguments import spell
from rbpipe.checkpoint import chunks, fingerprints, loading, retention, saved_priorities, upgrade
from rbpipe.checkpoint.codec import pack
from rbpipe.checkpoint.folder import SavedParts
from rbpipe.checkpoint.manifest import VERSION, CheckpointError
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.kernels.counters import (
    DRAWN,
    ERA,
    FINISHED,
    LIVE,
    LOADS,
    POLICY_VERSION,
    ROW_VERSION,
    SAMPLED,
    WRITTEN,
)
from rbpipe.kernels.ring import CLOSED, CUT, FLOOR, HEAD, ORIGIN
from rbpipe.rows.episodes import EpisodeRule
from rbpipe.rows.schema import Schema
from rbpipe.storage.table import Table
from rbpipe.store.priority_lag import LateUpdate
from rbpipe.store.store import Store

# Which rows a save includes. A "live" buffer is one that was written after its first batch.
SavedRows: TypeAlias = Literal["all", "live", "none"]
_COUNTERS = {
    "written": WRITTEN,
    "sampled": SAMPLED,
    "finished": FINISHED,
    "drawn": DRAWN,
    "live": LIVE,
}
_DESCRIPTION = ("geometry", "schema", "twins", "apart", "loose")


class Restored(NamedTuple):
    """A load that has been checked."""

    same_places: bool  # whether rows keep their ids and slots, as a saved position needs
    commit: Callable[[], None]


def _turn_ends_into_cuts(parts: dict[str, Any], table: Table, rule: EpisodeRule) -> None:
    """Other fields are about to say where episodes end, and are zeros in these rows."""
    for name in parts["buffer"]["rows"]:
        parts[name]["edges"] = (parts[name]["edges"] != 0) * np.uint8(CUT)
    clock = parts["buffer"]["clock"]
    streams = np.flatnonzero(clock[:, HEAD] > clock[:, FLOOR])
    newest = (clock[streams, HEAD] - 1) * len(clock) + streams
    flags = {key: table.read_field(key, newest) for key in table.rule.ends}
    loses_its_id = table.rule.trajectory not in (None, rule.trajectory)
    clock[streams, CLOSED] |= table.rule.flagged(flags, len(newest)) | loses_its_id


class Snapshots:
    """A store's saves and loads. Without its rows, a save keeps their fingerprint."""

    def __init__(self, store: Store) -> None:
        self._store, self._config = store, store.config
        self._fingerprint = (-1, "")

    def fingerprint(self) -> str:
        """A hash of the rows held and their order."""
        with self._store.lock:
            table, version = self._store.table, self._store.counters[ROW_VERSION]
            if self._fingerprint[0] != version:
                self._fingerprint = version, fingerprints.of(table) if table else ""
            return self._fingerprint[1]

    def _has_our_rows(self, header: Any) -> bool:
        is_same = header["fingerprint"] == self.fingerprint()
        return is_same or upgrade.may_stand_for(header, self._store.table)

    def _own_rows_for(self, header: Any, prefix: str) -> dict[str, Any] | None:
        """If a position is in our rows but has other ids for them, those rows under its ids.

        The header then lists them, as that of a checkpoint with rows does.
        """
        table, shift = self._store.table, upgrade.shift_of_rows(header, self._store.table)
        if table is None or shift is None or header["written"] != self._store.counters[WRITTEN]:
            return None
        is_same = header["fingerprint"] == fingerprints.of(table, shift)
        if not (is_same or upgrade.may_stand_for(header, table, shift)):
            return None
        parts = dict(self.parts(prefix, "all", False))
        own = parts.pop(f"{prefix}buffer")
        header |= {name: own[name] for name in ("rows", "table")}
        return {name: chunks.shifted(chunk, shift) for name, chunk in parts.items()}

    def parts(
        self, prefix: str, rows: SavedRows, priorities: bool, unsaved: Unsaved | None = None
    ) -> Iterator[tuple[str, Any]]:
        store, config = self._store, self._config
        store.check_open()
        store.brief_sampler()
        is_live = bool(store.counters[LIVE])
        with_rows = rows == "all" or (rows == "live" and is_live)
        if store.table is not None:
            with_rows &= all(column.can_be_saved for column in store.table.apart)
        fixed = store.read_only or not (with_rows or is_live)
        header: dict[str, Any] = {
            **{name: store.counters[index] for name, index in _COUNTERS.items()},
            "table": None,
            "rows": [] if with_rows else None,
            "priorities": [],
            "fingerprint": self.fingerprint() if fixed else None,
            "signature": config.signature(),
            "sampler": store.hooks.save(store.table),
            "views": config.annealed(),
            "version": store.counters[POLICY_VERSION],
        }
        if config.prioritized:
            header["exponents"] = [config.prioritized.alpha, config.prioritized.beta]
        if priorities and store.late_updates:
            header["late_updates"] = [list(update.arguments()) for update in store.late_updates]
        if (planner := store.planner) is not None:
            table, tree, clock = planner.table, planner.tree, planner.table.timeline.saved_clock()
            header["table"] = {name: table.directory.meta[name] for name in _DESCRIPTION}
            header |= {"clock": clock[:, :ORIGIN].copy(), "origins": clock[:, ORIGIN].copy()}
            header["ndim"] = config.storage.ndim
            if priorities and tree is not None and tree.has_priorities:
                room = unsaved.room_for_priorities.pop(tree, None) if unsaved else None
                for name, part in saved_priorities.parts(tree, table.timeline, room):
                    header["priorities"].append(name)
                    yield prefix + name, part
            if with_rows and planner.keeper is not None:
                header["kept"] = retention.describe(table, planner.keeper, config.policy)
            if with_rows:
                header["rows"] = (held := chunks.as_held(table)).names()
                if unsaved is not None:
                    unsaved.add(store, held, prefix)
                for number, name in enumerate(header["rows"] if unsaved is None else ()):
                    yield prefix + name, held.export(table, number)
        yield f"{prefix}buffer", header

    def add_fields(self, given: Schema) -> None:
        """By loading its own rows into a wider table. The caller holds the lock, between saves."""
        own = self._store.laid_out().table.schema
        if given.fields.keys() <= own.fields.keys():
            return
        if clash := (given.fields.keys() & own.nodes.keys()) | (
            given.nodes.keys() & own.fields.keys()
        ):
            raise ValueError(f"{spell(min(clash))} would be both a field and a node of fields.")
        fields = (given.fields | own.fields).values()
        wider = Schema(fields, given.nodes | own.nodes, given.names | own.names)
        parts, table = dict(self.parts("", "all", True)), self._store.laid_out().table
        if (rule := self._config.rule_for(wider)) != table.rule:
            _turn_ends_into_cuts(parts, table, rule)
        saved = SavedParts(parts, pack, VERSION)
        with ExitStack() as drafts:
            self.restore(drafts, saved, "", wider).commit()

    def restore(
        self, drafts: ExitStack, saved: Mapping[str, Any], prefix: str, wider: Schema | None = None
    ) -> Restored:
        """Read and check everything, and change nothing as yet. The caller holds the lock."""
        store, header = self._store, saved[f"{prefix}buffer"]
        store.check_open()
        own_rows = self._own_rows_for(header, prefix)
        rows = own_rows or saved
        rebuild, draft, shift = header["rows"] is not None and not store.read_only, None, None
        if not rebuild:
            self._check_same_rows(header)
        elif layout := loading.layout_for(store, rows, prefix, header, wider):
            draft = drafts.enter_context(store.draft(*layout))
            shift = loading.fill(self._config.storage, draft.table, rows, prefix, header)
        if rebuild:
            store.check_owner()
        planner, counts = draft or store.planner, {}
        if header["rows"] is not None:
            counts = {index: header[name] for name, index in _COUNTERS.items()}
        elif header["fingerprint"] is not None:
            counts = {SAMPLED: header["sampled"]}
        if rebuild or not self._config.policy.applies:  # or else its rows were dropped by its own
            counts[POLICY_VERSION] = header["version"]
        saved_priorities.check(
            priorities := [saved[prefix + name] for name in header["priorities"]]
        )
        if draft is not None:
            saved_priorities.restore(draft, True, priorities, header, shift)
            if draft.keeper is not None:
                retention.take_on(draft.table, draft.keeper, self._config.policy, header)
        late = header.get("late_updates", ()) if shift is None and self._config.prioritized else ()
        late_updates, restore_sampler = tuple(LateUpdate.of(*update) for update in late), None
        if shift is None and header["signature"]["sampler"] == self._config.signature()["sampler"]:
            table = planner.table if planner else None
            restore_sampler = store.hooks.restorer(header["sampler"], table)
        restore_settings = self._config.restore_settings(header)
        publish = store.publisher(draft) if draft else None

        def commit() -> None:
            counters = store.counters
            store.arena.copies.announce(to_rows=False)
            if rebuild:
                store.watchers.announce()
            store.watchers.watch_appends()
            with store.mutation:
                if publish is not None:
                    publish()
                    counters[ERA] += 1
                    counters[LOADS] += 1
                elif planner is not None:
                    saved_priorities.restore(planner, False, priorities, header, shift)
                for index, count in counts.items():
                    counters[index] = count
            if own_rows:  # they may be encoded otherwise now, and a later save must match as well
                self._fingerprint = counters[ROW_VERSION], header["fingerprint"]
            store.late_updates = late_updates
            store.waiters.wake()
            restore_settings()
            if restore_sampler is not None:
                restore_sampler(counters[LOADS])

        return Restored(shift is None, commit)

    def _check_same_rows(self, header: Any) -> None:
        table = self._store.table
        if header["rows"] is not None and not self._has_our_rows(header):
            raise CheckpointError(
                "This buffer is a read-only dataset, and the checkpoint holds other rows. "
                "Load it into a buffer with LazyTensorStorage or LazyMemmapStorage."
            )
        if header["fingerprint"] is not None:
            if not self._has_our_rows(header):
                raise CheckpointError(
                    "The buffer's rows are not those that this state was saved with, so the run "
                    "cannot continue where it was. Fill it with the same data in the same order, "
                    "or load only the model's weights."
                )
        elif header["table"] is not None and (
            table is None
            or len(clock := table.timeline.saved_clock()) != len(header["clock"])
            or (clock[:, HEAD] < header["clock"][:, HEAD]).any()
        ):
            raise CheckpointError(
                "This state is a position in a buffer that was being written, and holds no rows. "
                "Restore those first, with buffer.loads(); under Lightning, ReplayDataModule saves "
                "and restores them for you."
            )
