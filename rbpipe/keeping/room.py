"""Which rows must go, if any may, for a write to fit a table whose rows leave in any order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rbpipe.keeping.book import NAME, WHOLE, WORTH, Book
from rbpipe.sampling.terms import Terms

NO_ROWS = np.zeros(0, np.int64)


class Room(NamedTuple):
    leaving: np.ndarray  # ids
    staying: np.ndarray  # of the new rows, the numbers of those that are stored


def room_for(
    new: np.ndarray,
    book: Book,
    terms: Terms,
    capacity: int,
    held: int,
    batch_size: int,
    has_batch: Callable[[int], bool],
) -> Room | None:
    """``new`` has the new rows' terms. None if they must wait for a queue to be drawn from."""
    count = new.shape[1]
    lacking, every = held + count - capacity, np.arange(count)
    if lacking <= 0:
        return Room(NO_ROWS, every)
    if not (terms.is_queue or terms.groups):
        if not terms.worth:
            oldest = book.first_to_go(lacking)
            return Room(oldest, every[lacking - len(oldest) :])
        # New rows that beat no held one need no rival.
        hopeless = np.count_nonzero(new[WORTH] <= book.least_worth()) if held else 0
        worst = book.first_to_go(max(lacking - hopeless, 0))
        # Of equal worth, the later in this list is the newer, and loses.
        worths = np.append(book.of(WORTH, worst[::-1]), new[WORTH])
        loses = np.zeros(len(worths), bool)
        loses[len(worths) - 1 - np.argsort(worths[::-1], kind="stable")[:lacking]] = True
        return Room(worst[::-1][loses[: len(worst)]], every[~loses[len(worst) :]])
    if count > capacity:
        raise ValueError(
            f"A write of {count} rows can never fit, since max_size={capacity}. Nothing was "
            "written. Write fewer rows at a time, or raise max_size."
        )
    if terms.is_queue and has_batch(batch_size):
        return None
    leaving = _oldest_groups(book, terms, lacking, new[NAME]) if terms.groups else NO_ROWS
    if len(leaving) < lacking:
        raise ValueError(
            f"With max_size={capacity}, a write of {count} rows and a batch of {batch_size} would "
            "wait for each other for ever. Nothing was written. Write fewer rows at a time, or "
            f"raise max_size to {held + count} or more."
        )
    return Room(leaving, every)


def _oldest_groups(book: Book, terms: Terms, rows: int, spared: np.ndarray) -> np.ndarray:
    """Enough to free so many rows, but none that the write adds to. A queue spares whole ones."""
    spared = np.unique(spared)
    passed_over = len(spared) * terms.size + book.whole_rows * terms.is_queue
    oldest = book.first_to_go(rows + passed_over)
    if terms.is_queue:
        oldest = oldest[book.of(WHOLE, oldest) == 0]
    names = book.of(NAME, oldest)
    names = names[~np.isin(names, spared)]
    members = book.members(names[np.sort(np.unique(names, return_index=True)[1])])
    members = members[: np.searchsorted(np.cumsum((members >= 0).sum(axis=1)), rows) + 1]
    return members[members >= 0]
