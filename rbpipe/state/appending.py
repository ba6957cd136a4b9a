"""Putting a checked write into a table and its tree."""

import numpy as np

from rbpipe.sampling.tree import Tree
from rbpipe.schema import Columns
from rbpipe.state.writes import Write, some_rows
from rbpipe.storage.table import Table
from rbpipe.timeline import Runs


def append_encoded(
    table: Table, tree: Tree | None, write: Write, columns: Columns, may_be_a_ring: bool
) -> np.ndarray:
    """Returns the slots, by stream."""
    timeline, streams, sources, steps = table.timeline, write.streams, write.sources, write.steps
    priorities, cuts = write.priorities, write.cuts
    placement = table.placement(columns, streams, sources, steps, cuts)
    turns = None
    fills_it = steps == timeline.length and len(streams) == timeline.streams and not len(timeline)
    if may_be_a_ring and fills_it:
        turns = table.rule.wrap_points(columns, timeline.streams, steps)
        turns = turns if turns.any() else None
    if turns is not None:  # the image of a wrapped ring: each row keeps its slot
        order = (sources[:, None] + (np.arange(steps) + turns[:, None]) % steps).ravel()
        columns = some_rows(columns, order)
        priorities, cuts = (None if each is None else each[order] for each in (priorities, cuts))
        placement = placement._replace(
            positions=placement.positions + turns, cuts=cuts, origins=None, restarts=slice(None)
        )
    table.append(columns, placement)
    ends = placement.positions + placement.counts
    if tree is not None:
        tree.admit(streams)
        if priorities is not None:
            firsts = (ends - steps) * timeline.streams + streams
            tree.update(timeline.ids_of(Runs(firsts, np.full(len(ends), steps))), priorities)
    slots = timeline.slots_before(streams, ends, steps)
    return slots if turns is None else np.sort(slots)
