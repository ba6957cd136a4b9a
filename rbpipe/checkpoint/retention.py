"""What a checkpoint holds of a queue, of groups and of retention rules, and loading under them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rbpipe.checkpoint.manifest import CheckpointError
from rbpipe.kernels.retention import NAME, TERMS, USES, WORTH, WORTH_REST
from rbpipe.kernels.ring import CLOSED, CUT, HEAD, TAIL
from rbpipe.retention.book import SEED
from rbpipe.retention.keeper import Keeper
from rbpipe.retention.policy import Policy
from rbpipe.retention.rules import NewRows
from rbpipe.rows.schema import Columns, some_rows
from rbpipe.sampling import token_budget
from rbpipe.storage.table import Table
from rbpipe.storage.unordered import UnorderedTimeline
from rbpipe.views import view

_JUDGED_AT_ONCE = 1 << 14


def _saved_lines(policy: Policy) -> dict[int, Any]:
    """Each with its rule. The other terms follow from a row's fields."""
    rules = {WORTH: policy.worth, WORTH_REST: policy.worth, USES: policy.uses}
    return {line: rule for line, rule in rules.items() if rule is not None}


def describe(table: Table, keeper: Keeper, policy: Policy) -> dict[str, Any]:
    ids = table.timeline.held_ids()
    return {
        "terms": policy.signature(),
        "tally": keeper.book.tally[SEED:].copy(),
        "lines": {line: keeper.book.of(line, ids) for line in _saved_lines(policy)},
    }


def fill_unordered(table: Table, header: Any, chunks: Iterable[tuple[Any, Columns]]) -> bool:
    """Store the chunks' encoded rows. Returns whether they keep their ids."""
    timeline, clock, described = table.timeline, header["clock"][0], header["table"]
    assert isinstance(timeline, UnorderedTimeline)
    same_places = described["loose"] and described["geometry"] == [timeline.streams, 1, 1]
    for chunk, columns in chunks:
        history = max(clock[TAIL] - chunk["runs"][0, 1], 0) if "ids" not in chunk else 0
        if not len(rows := np.arange(history, len(chunk["edges"]))):
            continue
        ids = chunk["ids"] if same_places else timeline.next_id + np.arange(len(rows))
        if (
            len(timeline) + len(ids) > timeline.streams
            or (np.diff(ids, prepend=timeline.next_id - 1) <= 0).any()
        ):
            raise CheckpointError("The checkpoint's parts do not add up to the rows it lists.")
        timeline.expect(ids, chunk["edges"][rows] & CUT > 0)
        table.append(some_rows(columns, rows), timeline.slots_of(ids), 1)
    if same_places:
        timeline.go_on_from(int(clock[HEAD]))
    if clock[CLOSED]:
        timeline.end_episodes()
    return bool(same_places)


def take_on(table: Table, keeper: Keeper, policy: Policy, header: Any) -> None:
    """Judge a draft's rows. They keep their worth and their uses, each if its rule is the same."""
    book, saved, ids = keeper.book, header.get("kept"), table.timeline.held_ids()
    if saved is not None and saved["terms"] == policy.signature():
        book.tally[SEED:] = saved["tally"]
    for start, own in _pieces(ids):
        shown = NewRows(table.schema, lambda key, own=own: table.read_values(key, own), len(own))  # type: ignore[misc]
        book.put(slice(TERMS), own, keeper.admission.terms_of(shown, -1 - start))
    for line, rule in _saved_lines(policy).items():
        if saved is not None and view.signature(rule) in saved["terms"]:
            book.put(line, ids, saved["lines"].get(line, 0))
    names = book.of(NAME, ids) if policy.groups else ids
    if (largest := np.unique(names, return_counts=True)[1].max(initial=0)) > policy.size:
        raise CheckpointError(
            f"The checkpoint has a group of {largest} rows, and GroupSampler's size is "
            f"{policy.size}."
        )
    allowed = policy.token_budget  # a queue could never get past a longer row
    if (
        allowed
        and (most := token_budget.most_in_a_group(token_budget.tokens_of(table, ids), names))
        > allowed
    ):
        raise CheckpointError(
            f"The checkpoint has a {'group' if policy.groups else 'row'} of {most} tokens, "
            f"which fits no batch under token_budget={allowed}. Raise the budget."
        )
    book.review(table.timeline.slots_of(ids))
    unfit = np.append(book.expired(header["version"]), ids[book.of(USES, ids) <= 0])
    book.drop(book.with_their_groups(unfit))


def _pieces(ids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(ids), _JUDGED_AT_ONCE):
        yield start, ids[start : start + _JUDGED_AT_ONCE]
