"""All that the core knows of earlier formats. It turns their parts into today's as they are read.

Format 1 has tuples where later ones have named fields. Its planned batches are dropped, which
loses no row, since a pass's cursor lies before them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rbpipe.kernels.ring import CUT, FLOOR, HEAD, TAIL
from rbpipe.rows.schema import Schema
from rbpipe.sampling.plans import Cursor, MixedCursor, Order
from rbpipe.storage.table import Table


def record_fields(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Of a named tuple."""
    if name == "plan":
        fields.pop("reach", None)
    return fields


def part(name: str, value: Any, version: int) -> Any:
    """Any but the position, which depends on the other parts."""
    kind = name.rpartition("/")[2]
    if kind == "buffer":
        return _header(value, version)
    if kind.startswith("rows-") and "ids" in value:
        value["edges"] = np.minimum(value["edges"], CUT)  # each loose row was marked as a first
    if kind == "mixture":
        return {"first_weights": None, **value}
    if kind == "shards":
        return {"rank": None, **value}
    if kind == "ledger" and version == 1:
        return {"written": value[0], "sampled": value[1]}
    return value


def _header(old: dict[str, Any], version: int) -> dict[str, Any]:
    header = {"signature": {"sampler": None, "views": None}, "version": 0, **old}
    header["has_first_hash"] = version == 1 or old.get("has_first_hash", False)
    if (table := old["table"]) is not None:
        fields = [{"binary": False, "ragged": "", **own} for own in table["schema"]["fields"]]
        schema = {"names": [], **table["schema"], "fields": fields}
        header["table"] = {"apart": [], "loose": False, **table, "schema": schema}
        # An episode that has lost its first rows is taken to begin at the oldest that is left.
        header.setdefault("origins", old["clock"][:, FLOOR])
    return header


def shift_of_rows(header: Mapping[str, Any], table: Table | None) -> np.ndarray | None:
    """For each stream, how much later a position's rows lay than as many of ours; or None.

    Earlier releases gave no ids to the rows that a write larger than the ring skipped.
    """
    if not (table and header["fingerprint"]) or header["rows"] or header["table"]["loose"]:
        return None
    saved, own = (each[:, [HEAD, TAIL, FLOOR]] for each in (header["clock"], table.timeline.clock))
    if saved.shape != own.shape or np.diff(saved - own).any() or (saved == own).all():
        return None
    return saved[:, 0] - own[:, 0]


def may_stand_for(header: Mapping[str, Any], table: Table | None, shift: Any = 0) -> bool:
    """Whether a fingerprint that is not the table's could be format 1's for the same rows.

    That one covered episode ends by other rules, so only the fields and the counts can be compared.
    """
    if not (header["has_first_hash"] and header["fingerprint"] and table):
        return False
    saved, own = (clock[:, [HEAD, TAIL]] for clock in (header["clock"], table.timeline.clock))
    differences = table.schema.differences(Schema.from_json(header["table"]["schema"]))
    return saved.tolist() == (own.T + shift).T.tolist() and not differences


def position(saved: Mapping[str, Any], version: int, ours: dict[str, Any]) -> dict[str, Any]:
    """``ours`` is the loading buffer's signature."""
    old = saved["position"]
    if version > 1:
        return old
    batch_size, signature = old["signature"]
    reader: Any = _Buffer
    if "0/mixture" in saved or "0/shards" in saved:
        reader = _Mixture if "0/mixture" in saved else _Shards
    source = reader(signature, ours)
    return {
        **{name: old[name] for name in ("seed", "worker_seed", "next_epoch", "loader")},
        "signature": {"batch_size": batch_size, **source.signature},
        **{name: old[name] and _progress(old[name], source) for name in ("pass", "sample")},
    }


def _progress(old: dict[str, Any], source: Any) -> dict[str, Any]:
    old = {"ended": False, "outdated": False, "worker": (0, 1), **old}
    same = ("seed", "epoch", "batch_size", "rank", "world", "cycle", "limit", "ended", "outdated")
    (worker, workers), (handed_out, cursor) = old["worker"], old["done"]
    return {
        **{name: old[name] for name in same},
        "worker": worker,
        "workers": workers,
        "handed_out": handed_out,
        "pending": [],
        "cursor": cursor and source.cursor(cursor),
    }


class _Buffer:
    def __init__(self, signature: Any, ours: dict[str, Any]) -> None:
        exhausts, drop_last, shuffle, overlap, prioritized, sizes, strict = signature[0]
        sampler = {"exhausts": exhausts, "drop_last": drop_last, "prioritized": prioritized}
        sampler |= {"shuffle": shuffle, "overlap": overlap, "draw": None}
        sampler["slices"] = sizes and {"count": sizes[0], "length": sizes[1], "strict": strict}
        # A cursor lists its anchors, so it is good under any views.
        self.signature = {"sampler": sampler, "views": ours.get("views")}
        self._settings = shuffle, overlap

    def order(self, span: Any) -> Order:
        return Order(span[0], span[1], *self._settings)

    def cursor(self, old: Any) -> Cursor:
        seed, epoch, key, batches, anchors, window, span = old
        order = None if span is None else self.order(span)
        return Cursor(seed, epoch, key, batches, anchors, window, order)


class _Mixture:
    def __init__(self, signature: Any, ours: dict[str, Any]) -> None:
        weights, members = signature
        own = dict(enumerate(ours.get("buffers", ())))
        self._members = [_Buffer(each, own.get(n, {})) for n, each in enumerate(members)]
        self.signature = {"weights": weights, "buffers": [each.signature for each in self._members]}

    def cursor(self, old: Any) -> MixedCursor:
        key, batches, cursors = old
        own = zip(self._members, cursors, strict=True)
        return MixedCursor(key, batches, [each and member.cursor(each) for member, each in own])


class _Shards(_Buffer):
    def __init__(self, signature: Any, ours: dict[str, Any]) -> None:
        super().__init__(signature[0], ours)
        self.signature["shards"] = signature[1]

    def order(self, span: Any) -> Order:
        return Order(span[1], span[2], *self._settings, shards=span[0])
