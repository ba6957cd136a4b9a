"""Priorities as checkpoint parts, each for a range of positions."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rbpipe.checkpoint.codec import Later, pack
from rbpipe.checkpoint.manifest import CheckpointError
from rbpipe.loose import LooseTimeline
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.tree import Tree, first_invalid
from rbpipe.timeline import HEAD, TAIL, Timeline, multiples, span

_PER_PART = 1 << 16


def slots_to_borrow(timeline: Timeline) -> int:
    """Those of rows that leave in any order are copied at once."""
    return 0 if isinstance(timeline, LooseTimeline) else timeline.slot_count()


def parts(
    tree: Tree, timeline: Timeline, borrowed: Callable[[], np.ndarray] | None
) -> Iterator[tuple[str, Any]]:
    """``borrowed`` gives the present priorities by slot, at a later time."""
    clock = timeline.saved_clock()
    tails, heads = clock[:, TAIL], clock[:, HEAD]
    if isinstance(timeline, LooseTimeline):
        values = tree.priorities(timeline.by_age())
        yield "priorities-0", {"starts": tails, "stops": heads, "values": values}
        return
    by_slot = functools.cache(borrowed) if borrowed else lambda: tree.by_slot
    steps = max(_PER_PART // timeline.streams, 1)

    def packed(multiple: int) -> bytes:
        starts, stops = span(tails, heads, steps, multiple)
        values = by_slot()[timeline.slots_of(timeline.ids_between(starts, stops))]
        return pack({"starts": starts, "stops": stops, "values": values})

    for multiple in multiples(tails, heads, steps).tolist():
        yield f"priorities-{multiple}", Later(functools.partial(packed, multiple))


def check(saved: list[Any]) -> None:
    if any(first_invalid(part["values"]) >= 0 for part in saved):
        raise CheckpointError("The checkpoint holds a priority that is not valid.")


def restore(planner: Planner, is_draft: bool, saved: list[Any], header: Any, shift: Any) -> None:
    tree, timeline = planner.tree, planner.table.timeline
    if tree is None:
        return
    if is_draft:
        tree.rebuild()
    by_age = timeline.by_age() if isinstance(timeline, LooseTimeline) else None
    if (
        by_age is not None
        and not is_draft
        and (timeline.saved_clock()[:, :2] != header["clock"][:, :2]).any()
    ):
        return  # rows have come or gone since, so the saved ranks are no longer theirs
    for part in saved if tree.has_priorities else ():
        starts, stops = (part[name] for name in ("starts", "stops"))
        if by_age is not None:
            ids = by_age[starts[0] - header["clock"][0, TAIL] :][: len(part["values"])]
        else:
            ids = timeline.ids_between(
                *(at + (0 if shift is None else shift) for at in (starts, stops))
            )
        tree.update(ids, part["values"])
