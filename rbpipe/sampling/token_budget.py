"""``token_budget=``: batches that close before their rows have too many tokens."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from rbpipe.arguments import Key, spell
from rbpipe.kernels.orders import mark_batches
from rbpipe.kernels.random import permute
from rbpipe.rows.ragged import Ragged
from rbpipe.sampling.plans import Order, Plan, Request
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


def order(ids: np.ndarray, tokens: np.ndarray, size: int, budget: int, key: int | None) -> Order:
    """An epoch of these rows, cut into batches. It is shuffled if there is a ``key``."""
    if key is None:
        return Order.of(ids)._replace(cuts=_cuts(tokens, size, budget))
    return _shuffled(ids, tokens, size, budget, key)


def for_ranks(cuts: np.ndarray, world: int) -> np.ndarray:
    """The largest batches are halved until every rank has as many, if there are rows enough."""
    while (len(cuts) - 1) % world and (sizes := np.diff(cuts)).max() > 1:
        largest = int(sizes.argmax())
        cuts = np.insert(cuts, largest + 1, cuts[largest] + sizes[largest] // 2)
    return cuts
