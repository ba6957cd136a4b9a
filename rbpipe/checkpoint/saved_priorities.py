"""Priorities as checkpoint parts, each for a range of positions."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rbpipe.checkpoint.codec import Later, pack
from rbpipe.checkpoint.manifest import CheckpointError
from rbpipe.kernels.priorities import first_invalid
from rbpipe.kernels.ring import HEAD, TAIL
from rbpipe.sampling.priorities import Tree
from rbpipe.storage.timeline import Timeline, multiples, span
from rbpipe.storage.unordered import UnorderedTimeline
from rbpipe.store.planner import Planner

_PER_PART = 1 << 16


def room_for(tree: Tree, timeline: Timeline) -> np.ndarray:
    """For ``parts``, and made before the lock is taken: new pages cost far more than the copy."""
    room = np.empty_like(tree.by_slot)
    if not isinstance(timeline, UnorderedTimeline):
        room[: timeline.slot_count()] = 0
    return room


def parts(tree: Tree, timeline: Timeline, room: np.ndarray | None) -> Iterator[tuple[str, Any]]:
    """They are those of this moment, whenever they are packed."""
    clock = timeline.saved_clock()
    tails, heads = clock[:, TAIL], clock[:, HEAD]
    if isinstance(timeline, UnorderedTimeline):
        values = tree.priorities(timeline.held_ids())
        yield "priorities-0", {"starts": tails, "stops": heads, "values": values}
        return
    used = timeline.slot_count()
    by_slot = np.empty(used) if room is None else room
    by_slot[:used] = tree.by_slot[:used]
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
