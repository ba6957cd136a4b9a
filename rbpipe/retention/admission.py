"""Letting a write's rows in: judging them, and finding which rows must go to make room."""

from typing import NamedTuple

import numpy as np

from rbpipe.arguments import spell
from rbpipe.kernels.counters import POLICY_VERSION, WRITTEN
from rbpipe.kernels.retention import LAST_VERSION, NAME, TERMS, USES, WHOLE, WORTH, WORTH_REST
from rbpipe.retention import judging
from rbpipe.retention.book import BATCH_SIZE, SEED, WRITE_SIZE, Book
from rbpipe.retention.leases import NO_ROWS
from rbpipe.retention.policy import Policy
from rbpipe.retention.rules import NewRows
from rbpipe.rows.schema import Columns
from rbpipe.sampling import token_budget
from rbpipe.sampling.randomness import Randomness
from rbpipe.storage.table import Table
from rbpipe.storage.unordered import UnorderedTimeline


class Verdict(NamedTuple):
    """On a write. In a ring every row is stored, and it has only the terms."""

    terms: np.ndarray  # the first lines of the book, for every row written
    staying: np.ndarray = NO_ROWS  # the numbers of those that are stored
    ids: np.ndarray = NO_ROWS  # that they get
    leaving: np.ndarray = NO_ROWS  # the held rows that make way
    siblings: np.ndarray = NO_ROWS  # those in the groups that they join


class Admission:
    """The caller holds the lock."""

    def __init__(self, table: Table, book: Book, policy: Policy) -> None:
        self._table, self._timeline, self._book, self._policy = table, table.timeline, book, policy
        self._counters, self._randomness = table.directory.arena.counters, Randomness()

    def terms_of(self, new: NewRows, position: int) -> np.ndarray:
        self._randomness.begin(self._book.tally.item(SEED), position)
        return judging.terms_of(new, self._policy, self._randomness.for_rules())

    def judge(self, columns: Columns, count: int) -> Verdict | None:
        """Nothing changes as yet. None if the rows must wait for a queue to be drawn from."""
        new, timeline = NewRows(self._table.schema, columns.__getitem__, count), self._timeline
        terms = self.terms_of(new, self._counters[WRITTEN])
        if not isinstance(timeline, UnorderedTimeline):
            return Verdict(terms)
        siblings = self._siblings(new, terms[NAME], columns) if self._policy.groups else NO_ROWS
        self._book.tally[WRITE_SIZE] = count
        is_fresh = terms[LAST_VERSION] >= self._counters[POLICY_VERSION]
        staying, leaving = np.flatnonzero((terms[USES] > 0) & is_fresh), NO_ROWS
        if (lacking := len(timeline) + len(staying) - timeline.streams) > 0:
            if self._policy.worth:
                staying, leaving = self._by_worth(terms, staying, lacking)
            elif not (self._policy.is_queue or self._policy.groups):
                leaving = self._oldest(lacking)
                staying = staying[lacking - len(leaving) :]
            elif self._must_wait(len(staying)):
                return None
            else:
                leaving = self._oldest_groups(lacking, terms[NAME, staying])
        return Verdict(terms, staying, timeline.ids_for(len(staying), leaving), leaving, siblings)

    def make_room(self, verdict: Verdict, cuts: np.ndarray | None) -> None:
        """Just before the staying rows are appended, each to the stream that is its slot."""
        book, timeline, policy = self._book, self._timeline, self._policy
        if not isinstance(timeline, UnorderedTimeline):
            return
        terms, staying, ids, leaving, _ = verdict
        if turned_away := terms.shape[1] - len(staying):
            is_used = terms[USES] > 0
            stale = np.count_nonzero(
                is_used & (terms[LAST_VERSION] < self._counters[POLICY_VERSION])
            )
            book.count_dropped(policy.uses, unused := np.count_nonzero(~is_used))
            book.count_dropped(policy.last_version, stale)
            book.count_dropped(policy.worth, turned_away - unused - stale)
        if len(leaving):
            book.count_dropped(policy.worth, len(leaving))
            if policy.groups:
                book.count_incomplete(leaving)
            timeline.drop(leaving)
            book.follow_clock(timeline.slots_of(leaving))
        if len(ids):
            follows_a_gap = staying != np.append(0, staying[:-1] + 1)
            timeline.expect(ids, follows_a_gap if cuts is None else follows_a_gap | cuts)
            book.put(slice(TERMS), ids, terms[:, staying])
        if not len(ids) or staying[-1] + 1 < terms.shape[1]:
            timeline.end_episodes()

    def note(self, verdict: Verdict, slots: np.ndarray) -> np.ndarray:
        """Just after. Returns a slot for each row written, which is -1 if it was turned away."""
        book, (terms, staying, _, leaving, siblings) = self._book, verdict
        if not self._policy.is_unordered:
            book.lines[:TERMS, slots] = terms
            book.review(slots)
            return slots
        # Without groups, each row that left has a new one in its slot.
        others = np.append(siblings, leaving) if self._policy.groups else NO_ROWS
        book.review(np.append(slots, self._timeline.slots_of(others)))
        every = np.full(terms.shape[1], -1)
        every[staying] = slots
        return every

    def _siblings(self, new: NewRows, names: np.ndarray, columns: Columns) -> np.ndarray:
        book, groups = self._book, self._policy.groups
        assert groups is not None
        distinct, first, counts = np.unique(names, return_index=True, return_counts=True)
        members = book.members(distinct)
        counts += (members >= 0).sum(axis=1)
        if counts.max() > groups.size:
            value = new[groups.key][first[counts.argmax()]]
            raise ValueError(
                f"The group whose {spell(groups.key)} is {value} would have {counts.max()} rows, "
                f"and GroupSampler's size is {groups.size}. Nothing was written. Give each group "
                "a value of its own, even if it repeats a prompt."
            )
        siblings = members[members >= 0]
        if self._policy.token_budget:
            tokens = np.append(
                token_budget.tokens_in(columns), token_budget.tokens_of(self._table, siblings)
            )
            self._check_tokens(tokens, np.append(names, book.of(NAME, siblings)))
        return siblings

    def check_update(self, ids: np.ndarray, columns: Columns) -> None:
        """These held, distinct rows must not make a group too long."""
        table, book = self._table, self._book
        if (
            self._policy.groups
            and self._policy.token_budget
            and columns.keys() & table.schema.ragged
        ):
            members = np.sort(book.with_their_groups(ids))
            tokens = token_budget.tokens_of(table, members)
            tokens[np.searchsorted(members, ids)] = np.maximum(
                token_budget.tokens_in(columns), token_budget.tokens_of(table, ids, without=columns)
            )
            self._check_tokens(tokens, book.of(NAME, members))

    def _check_tokens(self, tokens: np.ndarray, names: np.ndarray) -> None:
        if (most := token_budget.most_in_a_group(tokens, names)) > (self._policy.token_budget or 0):
            raise ValueError(
                f"A group would have {most} tokens, so it fits no batch under token_budget="
                f"{self._policy.token_budget}. Nothing was written. Raise the budget."
            )

    def _by_worth(
        self, terms: np.ndarray, fit: np.ndarray, lacking: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which of the ``fit`` new rows stay, and which held ones leave."""
        book = self._book
        # New rows that beat no held one need no rival.
        hopeless = np.count_nonzero(
            terms[WORTH, fit, None] < book.of(WORTH, book.least("worst", 1))
        )
        rivals = book.least("worst", max(lacking - int(hopeless), 0))[::-1]
        # Of equal worth, the later in this list is the newer, and loses.
        worths = [np.append(book.of(n, rivals), terms[n, fit]) for n in (WORTH_REST, WORTH)]
        loses = np.zeros(len(rivals) + len(fit), bool)
        loses[np.lexsort([-np.arange(len(loses)), *worths])[:lacking]] = True
        return fit[~loses[len(rivals) :]], rivals[loses[: len(rivals)]]

    def _oldest(self, count: int) -> np.ndarray:
        return self._timeline.by_age(np.arange(min(count, len(self._timeline))))

    def _must_wait(self, count: int) -> bool:
        """Whether a queue can give a batch, and so make room, without another write."""
        book, policy, rows = self._book, self._policy, self._book.tally.item(BATCH_SIZE)
        if count > self._timeline.streams:
            raise ValueError(
                f"A write of {count} rows can never fit, since max_size={self._timeline.streams}. "
                "Nothing was written. Write fewer rows at a time, or raise max_size."
            )
        if not (policy.is_queue and policy.token_budget) or book.whole_rows >= rows:
            return policy.is_queue and book.whole_rows >= rows
        in_line = book.least("in_line", rows)
        within = token_budget.rows_within(self._table, in_line, policy.token_budget, policy.size)
        return book.open_rows < book.whole_rows or within < book.open_rows

    def _oldest_groups(self, rows: int, joining: np.ndarray) -> np.ndarray:
        """Enough to free so many rows, but none that the write joins. A queue spares whole ones."""
        book, policy, leaving = self._book, self._policy, NO_ROWS
        if policy.groups:
            spared = np.unique(joining)
            oldest = self._oldest(
                rows + len(spared) * policy.size + book.whole_rows * policy.is_queue
            )
            names = book.of(
                NAME, oldest[book.of(WHOLE, oldest) == 0] if policy.is_queue else oldest
            )
            names = names[~np.isin(names, spared)]
            members = book.members(names[np.sort(np.unique(names, return_index=True)[1])])
            members = members[: np.searchsorted(np.cumsum((members >= 0).sum(axis=1)), rows) + 1]
            leaving = members[members >= 0]
        if len(leaving) < rows:
            capacity = self._timeline.streams
            raise ValueError(
                f"With max_size={capacity}, a write of {len(joining)} rows and a batch of "
                f"{book.tally.item(BATCH_SIZE)} would wait for each other for ever. Nothing was "
                f"written. Write fewer rows at a time, or raise max_size to {capacity + rows} or "
                "more."
            )
        return leaving
