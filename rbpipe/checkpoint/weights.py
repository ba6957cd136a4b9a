"""Priorities as checkpoint parts, each for a range of positions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rbpipe.atomic import Change, atomically
from rbpipe.checkpoint.folder import CheckpointError
from rbpipe.loose import LooseTimeline
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.tree import Tree, first_invalid
from rbpipe.timeline import HEAD, TAIL, Timeline

_PER_PART = 1 << 16


def parts(tree: Tree, timeline: Timeline) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(timeline, LooseTimeline):
        clock, values = timeline.saved_clock(), tree.priorities(timeline.by_age())
        yield "priorities-0", {"starts": clock[:, TAIL], "stops": clock[:, HEAD], "values": values}
        return
    for number, starts, stops in timeline.chunks(max(_PER_PART // timeline.streams, 1)):
        starts = np.clip(timeline.clock[:, TAIL], starts, stops)
        if (stops > starts).any():
            values = tree.priorities(timeline.ids_between(starts, stops))
            yield f"priorities-{number}", {"starts": starts, "stops": stops, "values": values}


def restore(
    change: Change | None, planner: Planner, saved: list[Any], header: Any, shift: Any
) -> None:
    """Without a change, the table is a draft, and takes them at once."""
    if any(first_invalid(part["values"]) >= 0 for part in saved):
        raise CheckpointError("The checkpoint holds a priority that is not valid.")
    tree, timeline = planner.tree, planner.table.timeline
    if tree is None:
        return
    if change is None:
        atomically(tree.rebuild)
    by_age = timeline.by_age() if isinstance(timeline, LooseTimeline) else None
    if (
        by_age is not None
        and change is not None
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
        if change is None:
            atomically(tree.update, ids, part["values"])
        else:
            tree.update(change, ids, part["values"])
