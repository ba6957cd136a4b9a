"""A store that judges its rows as they are written, and drops those that go stale."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rbpipe.arguments import Key, as_key, spell
from rbpipe.keeping import judging
from rbpipe.keeping.book import NAME
from rbpipe.keeping.keeper import BATCH_SIZE, SEED, WRITE_SIZE, Keeper
from rbpipe.keeping.leases import EVERY_LEASE
from rbpipe.keeping.planner import KeepingPlanner
from rbpipe.keeping.room import room_for
from rbpipe.loose import LooseTimeline
from rbpipe.ragged import Ragged
from rbpipe.sampling import budget
from rbpipe.sampling.dice import Dice
from rbpipe.sampling.new_rows import NewRows
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.retention import keys_of
from rbpipe.schema import Columns, Schema, lookup
from rbpipe.state.appending import append_encoded
from rbpipe.state.setup import Setup
from rbpipe.state.store import Store
from rbpipe.state.writes import Write, some_rows
from rbpipe.storage import kinds
from rbpipe.storage.arena import Directory
from rbpipe.storage.counters import WRITTEN


class JudgingStore(Store):
    def __init__(self, setup: Setup, batch_size: int | None, seed: int) -> None:
        self.terms, self._seed, self._batch_size = setup.terms, seed, batch_size or setup.terms.size
        self._dice = Dice()
        self.writers_wait = self.terms.is_queue
        super().__init__(setup, batch_size)

    def _open(self, directory: Directory) -> Planner:
        return KeepingPlanner(kinds.open_table(self.setup.storage, directory), self.setup)

    def _adopt(self, directory: Directory) -> None:
        raise ValueError(
            "A dataset's rows never leave, so it takes no queue, groups or retention. Copy them "
            "into a buffer that does, with buffer.extend(dataset[:])."
        )

    @property
    def kept(self) -> KeepingPlanner:
        planner = self.laid_out()
        assert isinstance(planner, KeepingPlanner)
        return planner

    @property
    def keeper(self) -> Keeper:
        return self.kept.keeper

    @contextlib.contextmanager
    def draft(self, schema: Schema, streams: int) -> Iterator[Planner]:
        with super().draft(schema, streams) as planner:
            assert isinstance(planner, KeepingPlanner)
            planner.keeper.tally[[SEED, BATCH_SIZE]] = self._seed, self._batch_size
            yield planner

    def _repair(self) -> None:
        super()._repair()
        if self.planner is not None:
            self.keeper.book.rebuild()

    def _clear(self, planner: Planner) -> None:
        timeline = planner.table.timeline
        slots = timeline.slots_of(timeline.ids_of(timeline.held()))
        super()._clear(planner)
        self.keeper.leases.end(EVERY_LEASE)
        self.keeper.book.review(slots)

    def stats(self) -> dict[str, float]:
        return self.keeper.stats()

    # Writing

    def judged(self, new: NewRows, keeper: Keeper, written: int) -> np.ndarray:
        self._dice.begin(keeper.tally.item(SEED), written)
        return judging.terms_of(new, self.terms, self._dice.for_rules())

    def _append_to(self, planner: Planner, write: Write) -> np.ndarray | None:
        assert isinstance(planner, KeepingPlanner)
        keeper, rows = planner.keeper, (write.sources[:, None] + np.arange(write.steps)).ravel()
        shown = NewRows(write.schema, write.columns.__getitem__, len(rows), rows)
        new = self.judged(shown, keeper, self._counters[WRITTEN])
        if self.terms.are_loose:
            return self._append_loose(planner, write, shown, new)
        table, in_order = planner.table, self.setup.needs_episodes
        columns = table.encode(write.columns, write.streams, write.sources)
        self._before_append(write.streams, write.steps)
        with self.mutation():
            slots = append_encoded(table, planner.tree, write, columns, in_order)
            keeper.note(slots.ravel(), new)
            keeper.book.review(slots.ravel())
        return slots

    def _append_loose(
        self, planner: KeepingPlanner, write: Write, shown: NewRows, new: np.ndarray
    ) -> np.ndarray | None:
        terms, keeper, timeline = self.terms, planner.keeper, planner.table.timeline
        assert isinstance(timeline, LooseTimeline)
        siblings = keeper.check_groups(new[NAME], lambda row: shown[terms.groups.key][row])  # type: ignore[union-attr]
        if terms.groups and self.setup.token_budget:
            self._check_group_tokens(
                np.append(
                    budget.tokens_in(write.columns), budget.tokens_of(planner.table, siblings)
                ),
                np.append(new[NAME], keeper.book.of(NAME, siblings)),
            )
        unused, stale = keeper.unfit(new, self.version)
        fit, keeper.tally[WRITE_SIZE] = np.flatnonzero(~(unused | stale)), write.steps
        sizes = timeline.streams, len(timeline), keeper.tally.item(BATCH_SIZE)
        if (room := room_for(new[:, fit], keeper.book, terms, *sizes, planner.has_batch)) is None:
            return None
        rows, leaving = fit[room.staying], room.leaving
        columns = write.columns if len(rows) == write.steps else some_rows(write.columns, rows)
        encoded = planner.table.encode(columns) if len(rows) else None
        slots = np.full(write.steps, -1)
        self._before_append(write.streams, write.steps)
        if len(leaving):
            self._protect(leaving)
            self.keep_for_save(leaving)
        with self.mutation():
            keeper.count_dropped(terms.uses, np.count_nonzero(unused))
            keeper.count_dropped(terms.last_version, np.count_nonzero(stale))
            keeper.count_dropped(terms.worth, len(leaving) + len(fit) - len(rows))
            if encoded is None:
                return slots
            if terms.groups and len(leaving):
                keeper.count_incomplete(leaving)
            ids = timeline.ids_for(len(rows), leaving)
            slots[rows] = placed = keeper.place(encoded, new[:, rows], ids, leaving)
            if terms.groups:  # otherwise each row that leaves has a new one in its slot
                placed = np.append(placed, timeline.slots_of(np.append(siblings, leaving)))
            keeper.book.review(placed)
            if planner.tree is not None and write.priorities is not None:
                planner.tree.update(ids, write.priorities[rows])
        return slots

    def update_rows(self, ids: np.ndarray, columns: Columns) -> int:
        lengthens = any(isinstance(column, Ragged) for column in columns.values())
        if lengthens and self.terms.groups and self.setup.token_budget:
            self.hold(self._check_updated_groups, ids, columns)
        return super().update_rows(ids, columns)

    def _check_updated_groups(self, ids: np.ndarray, columns: Columns) -> None:
        table, book = self.kept.table, self.keeper.book
        held = table.timeline.holds(ids)
        members = np.sort(book.with_their_groups(ids[held]))
        tokens = budget.tokens_of(table, members)
        tokens[np.searchsorted(members, ids[held])] = np.maximum(
            budget.tokens_in(columns)[held], budget.tokens_of(table, ids[held], without=columns)
        )
        self._check_group_tokens(tokens, book.of(NAME, members))

    def _check_group_tokens(self, tokens: np.ndarray, names: np.ndarray) -> None:
        most = budget.most_in_a_group(tokens, names)
        if most > (self.setup.token_budget or 0):
            raise ValueError(
                f"A group would have {most} tokens, so it fits no batch under token_budget="
                f"{self.setup.token_budget}. Nothing was written. Raise the budget."
            )

    def _drop(self, ids: np.ndarray) -> np.ndarray:
        if self.terms.are_loose:
            self.keep_for_save(ids)
        else:  # in a ring, their bytes stay until they are overwritten
            self.keep_priorities_for_save(self.kept.table.timeline.gone_with(ids))
        return self.keeper.drop(ids)

    def _protect(self, leaving: np.ndarray) -> None:
        for ticket in list(self.tickets):
            ticket.protect_from(leaving)

    def awaited_by_writers(self) -> str:
        if not self.terms.is_queue or self.planner is None:
            return super().awaited_by_writers()
        either = " or for the rate limiter" if self.ledger else ""
        return f"room in the queue{either}, which holds {self.held()} rows; nothing was written"

    def check_updatable(self, keys: list[Key]) -> None:
        super().check_updatable(keys)
        judges: list[Any] = [(rule, key) for rule in self.terms.rules for key in keys_of(rule)]
        for judge, key in judges + [(g, g.key) for g in filter(None, [self.terms.groups])]:
            if found := lookup(as_key(key), dict.fromkeys(keys)):
                raise ValueError(
                    f"{type(judge).__name__} has placed the rows by {spell(found)}, so that cannot "
                    "be updated. Write the rows again with their new values."
                )

    # Versions

    def _set_version(self, version: int) -> None:
        super()._set_version(version)
        self._drop_expired(version)

    def _drop_expired(self, version: int) -> None:
        if self.planner is not None and len(expired := self.keeper.book.expired(version)):
            self.before_rows_change(appending=0)
            with self.mutation():
                gone = self._drop(self.keeper.book.with_their_groups(expired))
                self.keeper.count_dropped(self.terms.last_version, len(gone))

    def _after_write(self, sweep_all: bool = False) -> None:
        if self.terms.last_version and not self.terms.are_loose:  # a ring stores a stale row first
            self._drop_expired(self.version)
        super()._after_write(sweep_all)
