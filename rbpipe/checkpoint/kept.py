"""What a checkpoint holds of a queue, of groups and of retention rules, and loading under them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rbpipe.checkpoint.manifest import CheckpointError
from rbpipe.keeping.book import NAME, USES, WORTH
from rbpipe.keeping.keeper import SEED
from rbpipe.keeping.planner import KeepingPlanner
from rbpipe.keeping.store import KeepingStore
from rbpipe.loose import LooseTimeline
from rbpipe.sampling import budget, view
from rbpipe.sampling.new_rows import NewRows
from rbpipe.schema import Columns
from rbpipe.state.writes import some_rows
from rbpipe.timeline import TAIL

_SAVED_LINES = [WORTH, USES]  # the other terms follow from a row's fields
_JUDGED_AT_ONCE = 1 << 14


def describe(store: KeepingStore) -> dict[str, Any]:
    timeline, keeper = store.kept.table.timeline, store.keeper
    slots = timeline.slots_of(timeline.ids_of(timeline.held()))
    lines = [n for n in _SAVED_LINES if (store.terms.worth if n == WORTH else store.terms.uses)]
    return {
        "terms": store.terms.signature(),
        "tally": keeper.tally[SEED:].copy(),
        "lines": {line: keeper.book.lines[line, slots] for line in lines},
    }


def fill_loose(planner: KeepingPlanner, header: Any, chunks: Iterable[tuple[Any, Columns]]) -> bool:
    """Store the chunks' encoded rows. Returns whether they keep their ids."""
    timeline, tail = planner.table.timeline, header["clock"][0, TAIL]
    assert isinstance(timeline, LooseTimeline)
    described = header["table"]
    same_places = described["loose"] and described["geometry"] == [timeline.streams, 1, 1]
    for chunk, columns in chunks:
        history = max(tail - chunk["runs"][0, 1], 0) if "ids" not in chunk else 0
        if not len(rows := np.arange(history, len(chunk["edges"]))):
            continue
        ids = chunk["ids"] if same_places else timeline.next_id + np.arange(len(rows))
        if (
            len(timeline) + len(ids) > timeline.streams
            or (np.diff(ids, prepend=timeline.next_id - 1) <= 0).any()
        ):
            raise CheckpointError("The checkpoint's parts do not add up to the rows it lists.")
        planner.keeper.place(some_rows(columns, rows), np.zeros((1, 1), np.int64), ids)
    if same_places:
        timeline.go_on_from(int(header["clock"][0, 0]))
    return bool(same_places)


def take_on(store: KeepingStore, planner: KeepingPlanner, header: Any) -> None:
    """Judge a draft's rows. They keep their worth and their uses, each if its rule is the same."""
    table, keeper, saved = planner.table, planner.keeper, header.get("kept")
    ids = table.timeline.ids_of(table.timeline.held())
    slots, book = table.timeline.slots_of(ids), keeper.book
    if saved is not None and saved["terms"] == store.terms.signature():
        keeper.tally[SEED:] = saved["tally"]
    for start, own in _pieces(ids):
        shown = NewRows(table.schema, lambda key, own=own: table.read_values(key, own), len(own))  # type: ignore[misc]
        keeper.note(slots[start : start + len(own)], store.judged(shown, keeper, -1 - start))
    for line, values in saved["lines"].items() if saved is not None else ():
        rule: Any = store.terms.worth if line == WORTH else store.terms.uses
        if rule is not None and view.signature(rule) in saved["terms"]:
            book.lines[line, slots] = values
    if store.terms.groups:
        largest = np.unique(book.lines[NAME, slots], return_counts=True)[1].max(initial=0)
        if largest > store.terms.size:
            raise CheckpointError(
                f"The checkpoint has a group of {largest} rows, and GroupSampler's size is "
                f"{store.terms.size}."
            )
    if allowed := store.setup.token_budget:  # or a queue could never get past that row
        names = book.lines[NAME, slots] if store.terms.groups else ids
        if (most := budget.most_in_a_group(budget.tokens_of(table, ids), names)) > allowed:
            raise CheckpointError(
                f"The checkpoint has a {'group' if store.terms.groups else 'row'} of {most} "
                f"tokens, which fits no batch under token_budget={allowed}. Raise the budget."
            )
    book.review(slots)
    unfit = np.append(book.expired(header["version"]), ids[book.of(USES, ids) <= 0])
    if len(unfit):
        keeper.drop(book.with_their_groups(unfit))


def _pieces(ids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(ids), _JUDGED_AT_ONCE):
        yield start, ids[start : start + _JUDGED_AT_ONCE]
