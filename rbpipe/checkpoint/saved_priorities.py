"""Priorities as checkpoint parts, each for a range of positions."""

import functools
from collections.abc import Iterator
from typing import Any

from rbpipe.checkpoint.codec import Later, pack
from rbpipe.checkpoint.manifest import CheckpointError
from rbpipe.kernels.priorities import first_invalid
from rbpipe.kernels.ring import HEAD, TAIL
from rbpipe.sampling.priorities import Tree
from rbpipe.storage.timeline import Timeline, multiples, span
from rbpipe.storage.unordered import UnorderedTimeline
from rbpipe.store.planner import Planner

_PER_PART = 1 << 16


def parts(tree: Tree, timeline: Timeline) -> Iterator[tuple[str, Any]]:
    """They are those of this moment, whenever they are packed."""
    clock = timeline.saved_clock()
    tails, heads = clock[:, TAIL], clock[:, HEAD]
    if isinstance(timeline, UnorderedTimeline):
        values = tree.priorities(timeline.held_ids())
        yield "priorities-0", {"starts": tails, "stops": heads, "values": values}
        return
    by_slot = tree.by_slot[: timeline.slot_count()].copy()
    steps = max(_PER_PART // timeline.streams, 1)

    def packed(multiple: int) -> bytes:
        starts, stops = span(tails, heads, steps, multiple)
        values = by_slot[timeline.slots_of(timeline.ids_between(starts, stops))]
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
    by_age = timeline.held_ids() if isinstance(timeline, UnorderedTimeline) else None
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
