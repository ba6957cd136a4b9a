"""A hash that stands for a table's rows. Checkpoints hold it, so it is part of the format."""

from typing import Any

import numpy as np
import xxhash

from rbpipe.checkpoint import chunks
from rbpipe.checkpoint.codec import feed_hash
from rbpipe.episodes import END_FLAGS
from rbpipe.loose import LooseTimeline
from rbpipe.ragged import Ragged
from rbpipe.storage.table import Table
from rbpipe.timeline import CUT, FIRST, HEAD, TAIL
from rbpipe.values import as_bytes

_HASHED_AT_ONCE, _LOOSE_ROWS_AT_ONCE = 1 << 22, 256


def of(table: Table, edges: np.ndarray | None = None) -> str:
    timeline, meta = table.timeline, table.directory.meta
    edges = timeline.edges if edges is None else edges
    layout = {key: field.describe() for key, field in sorted(table.schema.fields.items())}
    digest = xxhash.xxh3_128()
    feed_hash(digest, [layout, timeline.length, timeline.clock[:, [HEAD, TAIL]]])
    if "digest" in meta:
        digest.update(meta["digest"].encode())
        digest.update(edges.data)
        return digest.hexdigest()
    if isinstance(timeline, LooseTimeline):
        for ids in timeline.kept_ids(_LOOSE_ROWS_AT_ONCE):
            feed_hash(digest, _decoded(table, ids) if table.apart else chunks.of_rows(table, ids))
        return digest.hexdigest()
    width = table.width + sum(column.field.nbytes for column in table.apart)
    steps = max(_HASHED_AT_ONCE // (timeline.streams * (width + 256)), 1)
    for starts, stops in timeline.chunks(steps):
        ids = timeline.ids_between(starts, stops)
        chunk = _decoded(table, ids) if table.apart else chunks.export(table, starts, stops)
        chunk["edges"] = edges[timeline.cells_of(ids)]
        for value in chunk.values():
            feed_hash(digest, value)
    return digest.hexdigest()


def _decoded(table: Table, ids: np.ndarray) -> dict[Any, Any]:
    """Equal values may be encoded in other ways, by what was written before them."""
    columns = {key: table.read_values(key, ids) for key in sorted(table.schema.fields)}
    for key, own in columns.items():
        if isinstance(own, np.ndarray | Ragged):
            columns[key] = [own.items, own.ends] if isinstance(own, Ragged) else own.tolist()
    return columns


def was_once(table: Table, fingerprint: str | None) -> bool:
    """Whether a checkpoint of rbpipe 0.1.0 could have this hash for the same rows."""
    if fingerprint is None or table.apart:
        return False
    with table.as_released() as then:
        with_cuts = (_by_first_rule(then, cuts) for cuts in (True, False))
        return fingerprint == of(then) or fingerprint in with_cuts


def _by_first_rule(table: Table, with_cuts: bool) -> str:
    """There, any one element of a flag ended an episode, and a dotted name as "next.done" none.

    Nor were there cuts where a dataset's observations jump, or where it was joined to another.
    """
    timeline, rule, fields = table.timeline, table.rule, table.schema.fields
    ends = [key for key in rule.ends if not key[0].startswith("next.")]
    if len(ends) < len(rule.ends):
        ends = ends or [(flag,) for flag in END_FLAGS if (flag,) in fields]
    edges = timeline.edges.copy()
    for ids in table.kept_ids():
        ids = ids[timeline.keeps(ids - timeline.streams)]
        if with_cuts:
            ids = ids[edges[timeline.cells_of(ids)] & CUT == 0]
        before, opens = ids - timeline.streams, np.zeros(len(ids), bool)
        for key in ends:
            opens |= as_bytes(table.read_field(key, before)).numpy().any(axis=1)
        if rule.trajectory is not None:
            old, new = (as_bytes(table.read_field(rule.trajectory, at)) for at in (before, ids))
            opens |= (old != new).any(dim=1).numpy()
        edges[timeline.cells_of(ids)] = opens * np.uint8(FIRST)
    return of(table, edges)
