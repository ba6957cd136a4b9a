"""The position in a checkpoint of format 1, which has tuples where later ones have named fields.

Each function spells out one of those tuples. Nothing here may follow a change elsewhere.
"""

import ast
from collections.abc import Mapping
from typing import Any

from rbpipe.sampling.plans import Cursor, MixedCursor, Order, Plan, Request

_VIEW_SETTINGS = {int: ("n", "gamma", "discount_key"), tuple: ("key", "n")}


def position(saved: Mapping[str, Any]) -> dict[str, Any]:
    old = saved["position"]
    batch_size, signature = old["signature"]
    reader: Any = _Buffer
    if "0/mixture" in saved or "0/shards" in saved:
        reader = _Mixture if "0/mixture" in saved else _Shards
    feed = reader(signature)
    return {
        **{name: old[name] for name in ("seed", "worker_seed", "next_epoch", "loader")},
        "signature": {"batch_size": batch_size, **feed.signature},
        **{name: old[name] and _progress(old[name], feed) for name in ("pass", "sample")},
    }


def ledger(old: list[int]) -> dict[str, int]:
    """The limiter's count, on the first of Ray's shards."""
    return {"written": old[0], "sampled": old[1]}


def _progress(old: dict[str, Any], feed: Any) -> dict[str, Any]:
    old = {"ended": False, "outdated": False, "worker": (0, 1), **old}  # not in the earliest
    same = ("seed", "epoch", "batch_size", "rank", "world", "cycle", "limit", "ended", "outdated")
    (worker, workers), (handed_out, cursor) = old["worker"], old["done"]
    pending = [
        {"number": number, "cursor": feed.cursor(after), "ticket": feed.ticket(ticket)}
        for number, after, ticket in old["pending"]
    ]
    return {
        **{name: old[name] for name in same},
        "worker": worker,
        "workers": workers,
        "handed_out": handed_out,
        "pending": pending,
        "cursor": cursor and feed.cursor(cursor),
    }


def _view(text: str) -> dict[str, Any]:
    """From its ``repr``, such as ``NStep(3, 0.99, 'discount')``."""
    kind, _, rest = text.partition("(")
    try:
        values = ast.literal_eval(f"({rest[:-1]},)")
        return {"kind": kind, **dict(zip(_VIEW_SETTINGS[type(values[0])], values, strict=False))}
    except (SyntaxError, ValueError, KeyError):  # a subclass's, with values of its own
        return {"kind": text}


class _Buffer:
    def __init__(self, signature: Any) -> None:
        (exhausts, drop_last, shuffle, overlap, prioritized, sizes, strict), views = signature
        sampler = {"exhausts": exhausts, "drop_last": drop_last, "prioritized": prioritized}
        sampler |= {"shuffle": shuffle, "overlap": overlap, "draw": None}
        sampler["slices"] = sizes and {"count": sizes[0], "length": sizes[1], "strict": strict}
        self.signature = {"sampler": sampler, "views": list(map(_view, views))}
        self._settings, self._sliced = (shuffle, overlap), sizes is not None

    def order(self, span: Any) -> Order | None:
        return None if span is None else Order(span[0], span[1], *self._settings)

    def cursor(self, old: Any) -> Cursor:
        seed, epoch, key, batches, anchors, window, span = old
        return Cursor(seed, epoch, key, batches, anchors, window, self.order(span))

    def ticket(self, old: Any) -> dict[str, Any]:
        (key, number, anchors, window, span, start, stride), (ids, steps, weights), copy = old
        request = Request(key, number, anchors, window, self.order(span), start, stride)
        # Without slices, `steps` were those that an NStep summed.
        plan = Plan(ids, steps, weights) if self._sliced else Plan(ids, None, weights, reach=steps)
        return {"request": request, "plan": plan, "copy": copy}


class _Mixture:
    def __init__(self, signature: Any) -> None:
        weights, members = signature
        self._members = list(map(_Buffer, members))
        self.signature = {"weights": weights, "buffers": [each.signature for each in self._members]}

    def cursor(self, old: Any) -> MixedCursor:
        key, batches, cursors = old
        own = zip(self._members, cursors, strict=True)
        return MixedCursor(
            key, batches, [cursor and member.cursor(cursor) for member, cursor in own]
        )

    def ticket(self, old: Any) -> dict[str, Any]:
        key, pieces = old
        tickets = [{"buffer": n, "ticket": self._members[n].ticket(each)} for n, each in pieces]
        return {"key": key, "pieces": tickets}


class _Shards(_Buffer):
    def __init__(self, signature: Any) -> None:
        super().__init__(signature[0])
        self.signature["shards"] = signature[1]

    def order(self, span: Any) -> Order | None:
        return None if span is None else Order(span[1], span[2], *self._settings, shards=span[0])

    def ticket(self, old: Any) -> dict[str, Any]:
        return dict(zip(("rows", "batch", "bare", "row_dims"), old, strict=True))
