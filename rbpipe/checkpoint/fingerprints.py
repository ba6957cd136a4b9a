"""A hash that stands for a table's rows. Checkpoints hold it, so it is part of the format."""

from typing import Any

import numpy as np
import xxhash

from rbpipe.checkpoint import chunks
from rbpipe.checkpoint.codec import feed_hash
from rbpipe.kernels.ring import FIRST, FLOOR, HEAD, TAIL
from rbpipe.rows.ragged import Ragged
from rbpipe.storage.table import Table
from rbpipe.storage.timeline import multiples, span
from rbpipe.storage.unordered import UnorderedTimeline

_HASHED_AT_ONCE, _LOOSE_ROWS_AT_ONCE = 1 << 22, 256


def of(table: Table, shift: np.ndarray | None = None) -> str:
    """With ``shift``, as if each stream of a ring had its rows so many positions later."""
    timeline, meta = table.timeline, table.directory.meta
    edges, shift = timeline.edges, np.zeros(timeline.streams, np.int64) if shift is None else shift
    clock = timeline.clock + shift[:, None]
    layout = {key: field.describe() for key, field in sorted(table.schema.fields.items())}
    digest = xxhash.xxh3_128()
    feed_hash(digest, [layout, timeline.length, clock[:, [HEAD, TAIL]]])
    if "digest" in meta:
        digest.update(meta["digest"].encode())
        digest.update(edges.data)
        return digest.hexdigest()
    if isinstance(timeline, UnorderedTimeline):
        for ids in timeline.kept_ids(_LOOSE_ROWS_AT_ONCE):
            alone = {"edges": np.full(len(ids), FIRST, np.uint8)}
            rows = _decoded(table, ids) if table.apart else chunks.of_rows(table, ids) | alone
            feed_hash(digest, rows)
        return digest.hexdigest()
    width = table.width + sum(column.field.nbytes for column in table.apart)
    steps = max(_HASHED_AT_ONCE // (timeline.streams * (width + 256)), 1)
    kept = clock[:, FLOOR], clock[:, HEAD], steps
    for multiple in multiples(*kept).tolist():
        starts, stops = span(*kept, multiple) - shift
        ids = timeline.ids_between(starts, stops)
        if table.apart:
            chunk = _decoded(table, ids)
        else:
            chunk = chunks.shifted(chunks.export(table, starts, stops), shift)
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
