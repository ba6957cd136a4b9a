"""Picking a batch's rows among those that are open, and reserving them."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from rbpipe.keeping.book import NAME, OPEN, RESERVED, USES, Book
from rbpipe.keeping.keeper import Keeper
from rbpipe.keeping.room import NO_ROWS
from rbpipe.loose import LooseTimeline
from rbpipe.native import derive
from rbpipe.sampling import budget
from rbpipe.sampling.dice import Dice
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.plans import NothingToSample, Plan, Request
from rbpipe.sampling.rows import Rows
from rbpipe.sampling.tree import Tree
from rbpipe.state.setup import Setup
from rbpipe.storage.table import Table
from rbpipe.values import integers

_MOST_FRUITLESS_DRAWS = 200


class LooseRows(Rows):
    """Rows that leave in any order. The last two methods are for the built-in samplers."""

    def __init__(
        self,
        table: Table,
        tree: Tree | None,
        dice: Dice,
        explain: Callable[[int], NoReturn],
        book: Book,
    ) -> None:
        super().__init__(table, tree, dice, explain)
        self._book = book

    def ids(self, ranks: Any) -> np.ndarray:
        assert isinstance(self._timeline, LooseTimeline)
        return self._timeline.by_age()[integers(ranks, "Ranks")]

    def random_ids(self, count: int) -> np.ndarray:
        if self._tree is None or self._tree.has_priorities:
            return super().random_ids(count)
        return self.weighted_ids(count)[0]

    def next_in_line(self, count: int) -> np.ndarray:
        return self._book.in_line(count)

    def groups_of(self, ids: np.ndarray) -> np.ndarray:
        return self._book.members(self._book.of(NAME, ids)).ravel()


class KeepingPlanner(Planner):
    def __init__(self, table: Table, setup: Setup) -> None:
        self._terms = terms = setup.terms
        draws_by_tree = terms.are_loose and not (terms.is_queue or setup.sampler.exhausts)
        super().__init__(
            table, setup.sampler, setup.views, setup.decodes, setup.token_budget, draws_by_tree
        )
        table.pack = None  # each row must be judged

    def _new_rows(self, dice: Dice) -> Rows:
        if not hasattr(self, "keeper"):
            self.keeper = Keeper(self.table, self.tree, self._terms)
        if not self._terms.are_loose:
            return super()._new_rows(dice)
        return LooseRows(self.table, self.tree, dice, self._explain, self.keeper.book)

    def _explain(self, window: int) -> NoReturn:
        self.check_open_rows()
        self._short.explain_nothing(window)

    def lack(self, wanted: int) -> NothingToSample:
        book, held = self.keeper.book, len(self._timeline)
        others = {
            "are reserved by planned batches": book.whole_rows - book.open_rows,
            f"are in groups that lack some of their {self._terms.size}": held - book.whole_rows,
        }
        facts = [f"{rows} {fact}" for fact, rows in others.items() if rows]
        facts += [
            f"{name} has dropped {rows}" for name, rows in self.keeper.dropped().items() if rows
        ]
        state = ", ".join([f"of {held} rows held, {book.open_rows} can be drawn", *facts])
        error = NothingToSample(
            f"There is no batch yet: {state}. Write more, or wait with timeout=."
        )
        error.awaited = f"a batch of {wanted} rows: {state}"
        return error

    def check_open_rows(self, wanted: int = 1) -> None:
        if not self.keeper.book.open_rows:
            raise self.lack(wanted)

    def pick(self, request: Request, reserve: Callable[[np.ndarray], None], is_last: bool) -> Plan:
        """``is_last`` says that no more rows will come. ``reserve`` may be called several times."""
        terms = self._terms
        self.check_open_rows(request.anchors)
        if terms.is_queue:
            ids = self.keeper.book.in_line(request.anchors)
            rows = self._within_budget(ids)
            if rows == len(ids) < request.anchors and not is_last:
                raise self.lack(request.anchors)
            reserve(ids[:rows])
            return Plan(ids[:rows])
        if terms.counts_uses and request.order is None:
            return self._pick_within_uses(request, reserve)
        plan = self.picker.pick(request)
        if terms.counts_uses:
            plan = Plan(plan.ids[self.keeper.book.of(OPEN, plan.ids) > 0])
            reserve(plan.ids)
        return _some(plan, slice(self._within_budget(plan.ids))) if terms.groups else plan

    def has_batch(self, rows: int) -> bool:
        """Whether a queue can give a batch without another write."""
        book = self.keeper.book
        if book.whole_rows >= rows or self._budget is None:
            return book.whole_rows >= rows
        is_planned = book.open_rows < book.whole_rows
        return is_planned or self._within_budget(book.in_line(rows)) < book.open_rows

    def _within_budget(self, ids: np.ndarray) -> int:
        if self._budget is None:
            return len(ids)
        return budget.rows_within(self.table, ids, self._budget, self._terms.size)

    def _pick_within_uses(self, request: Request, reserve: Callable[[np.ndarray], None]) -> Plan:
        """Rows that are drawn more often than they have uses left are drawn again."""
        book, wanted = self.keeper.book, request.anchors
        if book.open_rows < wanted and book.open_uses() < wanted:
            raise self.lack(wanted)
        ids, weights, key = NO_ROWS, list[np.ndarray](), request.key
        for draws in range(1, wanted + _MOST_FRUITLESS_DRAWS):
            self.check_open_rows(wanted)
            drawn = self.picker.pick(request._replace(key=key, anchors=wanted - len(ids)))
            drawn, before = _some(drawn, self._have_uses(drawn.ids)), len(ids)
            ids, key = np.append(ids, drawn.ids), derive(request.key, -draws)
            weights += [] if drawn.weights is None else [drawn.weights]
            rows = self._within_budget(ids)
            reserve(ids[before:rows])
            if rows < len(ids) or rows == wanted:
                return _some(
                    Plan(ids, None, np.concatenate(weights) if weights else None), slice(rows)
                )
        raise self.lack(wanted)

    def _have_uses(self, ids: np.ndarray) -> np.ndarray:
        groups, book = ids.reshape(-1, self._terms.size), self.keeper.book
        left = (book.of(USES, groups) - book.of(RESERVED, groups)).min(axis=1)
        order = np.argsort(groups[:, 0], kind="stable")
        ranked, repeats = groups[order, 0], np.empty_like(order)
        repeats[order] = np.arange(len(order)) - np.searchsorted(ranked, ranked)
        return (repeats < left).repeat(self._terms.size)


def _some(plan: Plan, rows: Any) -> Plan:
    return Plan(plan.ids[rows], None, None if plan.weights is None else plan.weights[rows])
