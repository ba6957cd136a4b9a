"""One store as the parts of a checkpoint, and back."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rbpipe.arguments import spell
from rbpipe.checkpoint import chunks, fingerprints, kept, refilling, upgrade, weights
from rbpipe.checkpoint.codec import Later, pack
from rbpipe.checkpoint.folder import SavedParts
from rbpipe.checkpoint.manifest import VERSION, CheckpointError
from rbpipe.checkpoint.shelf import Contents
from rbpipe.checkpoint.unsaved import Loan, Unsaved
from rbpipe.episodes import EpisodeRule
from rbpipe.keeping.planner import KeepingPlanner
from rbpipe.keeping.store import KeepingStore
from rbpipe.lock import Result
from rbpipe.sampling.planner import Planner
from rbpipe.schema import Schema
from rbpipe.settings import owners_of
from rbpipe.state.lagging import LateUpdate
from rbpipe.state.store import Store, Tally
from rbpipe.storage.table import Table
from rbpipe.timeline import CLOSED, CUT, FLOOR, HEAD, ORIGIN

# Which rows a save includes. A "live" buffer is one that was written after its first batch.
SavedRows: TypeAlias = Literal["all", "live", "none"]
_DESCRIPTION = ("geometry", "schema", "twins", "apart", "loose")


class Restored(NamedTuple):
    """A load that has been checked, and how things will stand after it."""

    same_places: bool  # whether rows keep their ids and slots, as a saved position needs
    written: int
    sampled: int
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
    """A store's ``Saver``. Without its rows, a save keeps their fingerprint."""

    def __init__(self, store: Store) -> None:
        self._store, self._setup = store, store.setup
        self._fingerprint = (-1, "")
        store.unsaved = self._unsaved = Unsaved()

    def hold(self, action: Callable[..., Result], *args: Any) -> Result:
        return self._store.hold(action, *args)

    def check_not_interrupting(self) -> None:
        self._store.check_not_interrupting()

    def is_held_here(self) -> bool:
        return self._store.is_held_here()

    def can_lend(self) -> bool:
        planner = self._store.planner
        return planner is None or not self._unsaved.is_busy(planner)

    def set_aside(self) -> None:
        if self._store.planner is not None:
            self._unsaved.keep(self._store.planner, None)

    def signature(self) -> dict[str, Any]:
        return self._setup.signature()

    @property
    def live(self) -> bool:
        return bool(self._store.tally().live)

    def expect_writes(self, expected: bool) -> None:
        store = self._store
        changes_anyway = store.ledger is not None or self._setup.terms.watches_batches
        store.expect_writes(expected or changes_anyway or not store.hold(store.held))

    def end_episodes(self) -> None:
        self._store.end_episodes()

    def fingerprint(self) -> str:
        """A hash of the rows held and their order."""

        def hashed() -> str:
            table, version = self._store.table, self._store.row_version()
            if self._fingerprint[0] != version:
                self._fingerprint = version, fingerprints.of(table) if table else ""
            return self._fingerprint[1]

        return self.hold(hashed)

    def _has_our_rows(self, header: Any) -> bool:
        is_same = header["fingerprint"] == self.fingerprint()
        return is_same or upgrade.may_stand_for(header, self._store.table)

    def parts(
        self, prefix: str, rows: SavedRows, priorities: bool, loan: Loan | None = None
    ) -> Iterator[tuple[str, Any]]:
        store, setup = self._store, self._setup
        store.check_open()
        store.brief_sampler()
        with_rows = rows == "all" or (rows == "live" and self.live)
        if store.table is not None:
            with_rows &= all(column.can_be_saved for column in store.table.apart)
        fixed = store.read_only or not (with_rows or self.live)
        header: dict[str, Any] = {
            **store.tally()._asdict(),
            "table": None,
            "rows": [] if with_rows else None,
            "priorities": [],
            "fingerprint": self.fingerprint() if fixed else None,
            "signature": setup.signature(),
            "sampler": store.briefing.save(store.table),
            "views": setup.annealed(),
            "version": store.version,
        }
        if setup.prioritized:
            header["exponents"] = [setup.prioritized.alpha, setup.prioritized.beta]
        if priorities and store.late_updates:
            header["late_updates"] = [list(update.arguments()) for update in store.late_updates]
        if store.planner is not None:
            timeline, meta = store.planner.table.timeline, store.planner.table.directory.meta
            header["table"] = {name: meta[name] for name in _DESCRIPTION}
            clock = timeline.saved_clock()
            header |= {"clock": clock[:, :ORIGIN].copy(), "origins": clock[:, ORIGIN].copy()}
            header["ndim"] = setup.storage.ndim
            if with_rows and isinstance(store, KeepingStore):
                header["kept"] = kept.describe(store)
            for kind, name, part in self._large_parts(store.planner, with_rows, priorities, loan):
                header[kind].append(name)
                yield prefix + name, part
        yield f"{prefix}buffer", header

    def _large_parts(
        self, planner: Planner, rows: bool, priorities: bool, loan: Loan | None
    ) -> Iterator[tuple[str, str, Any]]:
        """Priorities come first, since each update is noted until they have been read."""
        table, tree = planner.table, planner.tree
        tree = tree if priorities and tree is not None and tree.has_priorities else None
        held = chunks.as_held(table) if rows else chunks.NO_CHUNKS
        contents = Contents(held, weights.slots_to_borrow(table.timeline) if tree else 0)
        has_any = held.number or contents.slots
        lent = self._unsaved.begin(self._store, contents, loan) if loan and has_any else None
        by_slot = lent.priorities_by_slot if lent else None
        for name, part in weights.parts(tree, table.timeline, by_slot) if tree else ():
            yield "priorities", name, part
        for number, name in enumerate(held.names()):
            chunk = Later(partial(lent.piece, number)) if lent else held.export(table, number)
            yield "rows", name, chunk

    def add_fields(self, given: Schema) -> None:
        """By loading its own rows into a wider table. The caller holds the lock."""
        own = self._store.laid_out().table.schema
        if given.fields.keys() <= own.fields.keys():
            return
        if clash := (given.fields.keys() & own.nodes.keys()) | (
            given.nodes.keys() & own.fields.keys()
        ):
            raise ValueError(f"{spell(min(clash))} would be both a field and a node of fields.")
        fields = (given.fields | own.fields).values()
        wider = Schema(fields, given.nodes | own.nodes, given.names | own.names)
        self.set_aside()
        parts, table = dict(self.parts("", "all", True)), self._store.laid_out().table
        if (rule := self._setup.rule_for(wider)) != table.rule:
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
        rebuild, draft, shift = header["rows"] is not None and not store.read_only, None, None
        if not rebuild:
            self._check_same_rows(header)
        elif layout := refilling.layout_for(store, saved, prefix, header, wider):
            draft = drafts.enter_context(store.draft(*layout))
            shift = refilling.fill(self._setup.storage, draft, saved, prefix, header)
        store.take_over()
        planner, tally = draft or store.planner, store.tally()
        if header["rows"] is not None:
            tally = Tally(*(header[name] for name in Tally._fields))
        elif header["fingerprint"] is not None:
            tally = tally._replace(sampled=header["sampled"])
        weights.check(priorities := [saved[prefix + name] for name in header["priorities"]])
        if draft is not None:
            weights.restore(draft, True, priorities, header, shift)
        if isinstance(store, KeepingStore) and isinstance(draft, KeepingPlanner):
            kept.take_on(store, draft, header)
        late = header.get("late_updates", ()) if shift is None and self._setup.prioritized else ()
        late_updates, restore_sampler = tuple(LateUpdate.of(*update) for update in late), None
        if shift is None and header["signature"]["sampler"] == self.signature()["sampler"]:
            table = planner.table if planner else None
            restore_sampler = store.briefing.restorer(header["sampler"], table)
        keeps_version = not rebuild and self._setup.terms.apply  # its rows were dropped by that
        version = store.version if keeps_version else header["version"]
        # Asked now, since in a mixture another buffer's load may set a view that both have.
        same_views = header["signature"]["views"] == self.signature()["views"]
        changes_views = same_views and header["views"] != self._setup.annealed()
        publish = store.publisher(draft) if draft else None

        def commit() -> None:
            store.announce_load(to_rows=rebuild)
            with store.mutation():
                if publish is not None:
                    publish()
                elif planner is not None:
                    weights.restore(planner, False, priorities, header, shift)
                store.restore_counters(tally, version, has_new_rows=draft is not None)
            store.late_updates = late_updates
            self._restore_settings(header, changes_views)
            if restore_sampler is not None:
                restore_sampler(store.era()[1])

        return Restored(shift is None, tally.written, tally.sampled, commit)

    def _restore_settings(self, header: Any, changes_views: bool) -> None:
        """Those that a run anneals."""
        setup = self._setup
        if setup.prioritized and "exponents" in header:
            alpha, beta = header["exponents"]
            setup.prioritized.exponents.put(alpha=alpha, beta=beta)
        if changes_views:
            each = zip(setup.views, setup.first_settings, header["views"], strict=True)
            for view, first, annealed in each:
                for name, value in copy.deepcopy(first | annealed).items():
                    object.__setattr__(view, name, value)
                for owner in owners_of(view):  # other buffers may have the same view
                    if isinstance(owner, Store):
                        owner.note_changed_views()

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
