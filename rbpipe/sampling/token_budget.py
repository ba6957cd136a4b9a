"""``token_budget=``: batches that close before their rows have too many tokens."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from rbpipe.arguments import Key, spell
from rbpipe.kernels.orders import mark_batches
from rbpipe.kernels.random import permute
from rbpipe.rows.ragged import Ragged
from rbpipe.sampling.orders import SamplerSchedule
from rbpipe.sampling.plans import Cursor, Order, Plan, Request
from rbpipe.sampling.samplers import Sampler
from rbpipe.storage.columns.ragged import RaggedRows
from rbpipe.storage.table import Table

_CLASSES_PER_DOUBLING = 16


def tokens_of(table: Table, ids: np.ndarray, without: Container[Key] = ()) -> np.ndarray:
    """For each row, the length of its longest ragged field."""
    tokens = np.zeros(len(ids), np.int64)
    for column in table.apart:
        if isinstance(column, RaggedRows) and column.keys[0] not in without:
            lengths = column.lengths(table.read_field(column.keys[0], ids).numpy())
            tokens = np.maximum(tokens, lengths)
    return tokens


def tokens_in(columns: Mapping[Key, Any]) -> np.ndarray:
    return np.max([own.lengths for own in columns.values() if isinstance(own, Ragged)], axis=0)


def most_in_a_group(tokens: np.ndarray, names: np.ndarray) -> int:
    return int(np.bincount(np.unique(names, return_inverse=True)[1], tokens).max(initial=0))


def check_rows(columns: Mapping[Key, Any], budget: int | None) -> None:
    for key, column in columns.items() if budget else ():
        if isinstance(column, Ragged) and (longest := column.lengths.max(initial=0)) > budget:
            raise ValueError(
                f"A row's {spell(key)} has {longest} tokens, so it fits no batch under "
                f"token_budget={budget}. Nothing was written. Shorten it, or raise the budget."
            )


def rows_within(table: Table, ids: np.ndarray, budget: int, group: int = 1) -> int:
    """How many of these rows, in whole groups from the first on, make a batch."""
    totals = np.cumsum(tokens_of(table, ids))[group - 1 :: group]
    if len(totals) and totals[0] > budget:
        raise ValueError(
            f"A {'row' if group == 1 else 'group'} has {totals[0]} tokens, so it fits no batch "
            f"under token_budget={budget}. Raise the budget."
        )
    return group * int(np.searchsorted(totals, budget, side="right"))


def trimmed(table: Table, plan: Plan, request: Request, budget: int) -> Plan:
    rows = rows_within(table, plan.ids, budget)
    if request.order is not None and rows < len(plan.ids):
        raise RuntimeError("update_rows has lengthened rows beyond token_budget in this epoch.")
    return plan.of_anchors(slice(rows))


def _cuts(tokens: np.ndarray, size: int, budget: int) -> np.ndarray:
    opens = np.zeros(len(tokens) + 1, bool)
    opens[-1] = True
    mark_batches(tokens, size, budget, opens)
    return np.flatnonzero(opens)


def _permutation(key: int, size: int) -> np.ndarray:
    order = np.arange(size)
    permute(key, size, order)
    return order


def _shuffled(ids: np.ndarray, tokens: np.ndarray, size: int, budget: int, key: int) -> Order:
    """Every epoch has as many batches, so that a loader can know its length.

    Rows of nearly one length form a class. Places for the classes are packed into batches once,
    and each epoch deals the rows to those places and orders the batches anew.
    """
    classes = np.ceil(_CLASSES_PER_DOUBLING * np.log2(tokens + 1)).astype(np.int64)
    longest = np.zeros(classes.max() + 1, np.int64)
    np.maximum.at(longest, classes, tokens)
    places, dealt = classes[_permutation(0, len(ids))], _permutation(key, len(ids))
    placed = np.empty_like(ids)
    placed[np.argsort(places, kind="stable")] = ids[
        dealt[np.argsort(classes[dealt], kind="stable")]
    ]
    sizes = np.diff(_cuts(longest[places], size, budget))
    turns = _permutation(key + 1, len(sizes))
    anchors = placed[np.argsort(turns.repeat(sizes), kind="stable")]
    return Order.of(anchors)._replace(cuts=np.append(0, np.cumsum(sizes[np.argsort(turns)])))


def _for_ranks(cuts: np.ndarray, world: int) -> np.ndarray:
    """The largest batches are halved until every rank has as many, if there are rows enough."""
    while (len(cuts) - 1) % world and (sizes := np.diff(cuts)).max() > 1:
        largest = int(sizes.argmax())
        cuts = np.insert(cuts, largest + 1, cuts[largest] + sizes[largest] // 2)
    return cuts


class BudgetSchedule(SamplerSchedule):
    """Epochs whose batches are cut when they begin."""

    def __init__(
        self,
        sampler: Sampler,
        order_now: Callable[[int], Order],
        rows_now: Callable[[], tuple[np.ndarray, np.ndarray]],
        budget: int,
    ) -> None:
        """``rows_now`` gives the ids of an epoch that starts now, oldest first, and their sizes."""
        super().__init__(sampler, order_now)
        self._rows_now, self._budget = rows_now, budget
        self._shared_out: tuple[Any, int, np.ndarray] = None, 0, np.zeros(0)

    def _order(self, batch_size: int, key: int) -> Order:
        ids, tokens = self._rows_now()
        if self._sampler.shuffle:
            return _shuffled(ids, tokens, batch_size, self._budget, key)
        return Order.of(ids)._replace(cuts=_cuts(tokens, batch_size, self._budget))

    def length(self, batch_size: int, world: int) -> int:
        cuts: Any = self._order(batch_size, 0).cuts
        return -(-(len(cuts) - 1) // world)

    def begin(self, seed: int, epoch: int, batch_size: int) -> Cursor:
        cursor = super().begin(seed, epoch, batch_size)
        return cursor._replace(order=self._order(batch_size, cursor.key))

    def advance(
        self, cursor: Cursor, batch_size: int, rank: int, world: int, cycle: bool
    ) -> tuple[Request, Cursor] | None:
        order: Any = cursor.order
        if self._shared_out[0] is not order or self._shared_out[1] != world:
            self._shared_out = order, world, _for_ranks(order.cuts, world)
        cuts, taken = self._shared_out[2], cursor.anchors
        if taken >= order.size:
            following = self.begin(cursor.seed, cursor.epoch + 1, batch_size) if cycle else None
            return following and self.advance(following, batch_size, rank, world, False)
        first = int(np.searchsorted(cuts, taken, side="right")) - 1
        own = (first + rank) % (len(cuts) - 1)
        start, stop, after = cuts[[own, own + 1, min(first + world, len(cuts) - 1)]].tolist()
        if world == 1:  # sample() may ask for fewer rows than the epoch was cut for
            start = taken
            stop = after = min(stop, start + batch_size)
        request = Request(cursor.key, cursor.batches, stop - start, 1, order, start)
        return request, cursor._replace(batches=cursor.batches + 1, anchors=after)

    def deal_again(self, cursor: Cursor, batch_size: int, old_world: int, world: int) -> Cursor:
        order: Any = cursor.order
        cuts = _for_ranks(order.cuts, old_world)
        rest = cuts[min(cursor.batches * old_world, len(cuts) - 1) :]
        return cursor._replace(batches=0, anchors=int(rest[0]), order=order._replace(cuts=rest))
