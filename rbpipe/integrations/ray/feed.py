"""The shards as one feed: dividing each batch among them."""

import functools
import json
import weakref
from typing import Any

import numpy as np

from rbpipe.integrations.ray.gate import ShardedGate
from rbpipe.integrations.ray.layout import Layout
from rbpipe.integrations.ray.link import Link
from rbpipe.integrations.ray.saver import ShardedSaver
from rbpipe.integrations.ray.tickets import Ask, Bundle, Delivered, Ordered
from rbpipe.integrations.ray.tuning import Tuning
from rbpipe.internals import (
    Config,
    Feed,
    Order,
    Overwritten,
    Request,
    SamplerSchedule,
    Schema,
    Ticket,
    derive,
    permute,
)


def _choose_shards(key: int, masses: np.ndarray, count: int) -> np.ndarray:
    """Each anchor's shard, in proportion to mass, so that all shards sample as one buffer."""
    return np.random.default_rng(key).choice(len(masses), count, p=masses / masses.sum())


def _fullest(link: Link) -> int:
    return int(np.argmax([status.rows for status in link.known()]))


def _order_now(link: Link, config: Config, window: int) -> Order:
    """The shards' epochs, end to end."""
    answers = link.ask_all("order", window)
    found = {shard: order for shard, order in enumerate(answers) if isinstance(order, Order)}
    if not found:
        raise answers[_fullest(link)]
    firsts = [order.firsts for order in found.values()]
    counts = np.concatenate([np.diff(order.ends, prepend=0) for order in found.values()])
    shards, sampler = np.repeat(list(found), list(map(len, firsts))), config.sampler
    return Order(np.concatenate(firsts), counts.cumsum(), sampler.shuffle, sampler.overlap, shards)


class ShardedFeed(Feed):
    gate: ShardedGate
    saver: ShardedSaver
    # Not `slow`: calls leave when a batch is drawn, so a fetch mostly finds its answer there.
    shared = True

    def __init__(self, config: Config, layout: Layout, link: Link) -> None:
        self.layout, self.link, self._prioritized = layout, link, config.prioritized
        self._tuning = Tuning(link, config.prioritized)
        self.schedule = SamplerSchedule(config.sampler, functools.partial(_order_now, link, config))
        self.gate = ShardedGate(link, config.limiter)
        self.saver = ShardedSaver(config, link, self.gate, self._tuning)
        self._schema: Schema | None = None
        self.schema_text = ""
        self._bundle: Bundle | None = None
        self._tickets: weakref.WeakSet[Ordered] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_bundle": None, "_tickets": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _tickets=weakref.WeakSet())

    def schema(self, proposal: Schema | None = None) -> Schema | None:
        """The schema of all shards. If there is none, the first proposal to reach shard 0 wins."""
        if self._schema is None:
            text = next(filter(None, self.link.ask_all("schema")), None)
            if text is None and proposal is not None:
                text = self.link.ask_one(0, "schema", json.dumps(proposal.to_json()))
                self.link.ask_all("schema", text)
            if text is not None:
                self.schema_text, self._schema = text, Schema.from_json(json.loads(text))
        return self._schema

    def __len__(self) -> int:
        return sum(status.rows for status in self.link.survey())

    def _masses(self, window: int) -> np.ndarray:
        masses = [status.mass for status in self._tuning.statuses(window)]
        while not any(masses):
            if not any(masses := [status.mass for status in self.link.survey()]):
                self.link.ask_one(_fullest(self.link), "explain", window)
        return np.array(masses, np.float64)

    def _ask(self, request: Request) -> Ask:
        if request.order is not None:
            return self._epoch_ask(request)
        key, masses = derive(request.key, request.position), self._masses(request.window)
        shards = _choose_shards(derive(key, -1), masses, request.anchors).astype(np.int16)
        asks = [(key, count) for count in np.bincount(shards, minlength=len(masses)).tolist()]
        return Ask(shards, asks, self._prioritized.beta if self._prioritized else None)

    def _epoch_ask(self, request: Request) -> Ask:
        assert request.order is not None
        firsts, ends, shuffle, overlap, owners, _ = request.order
        assert owners is not None
        picks = (request.start + np.arange(request.anchors) * request.stride) % ends[-1]
        if shuffle:
            permute(request.key, ends[-1], picks)
        runs, layout = np.searchsorted(ends, picks, side="right"), self.layout
        shards, within = owners[runs], picks - np.where(runs > 0, ends[runs - 1], 0)
        within *= 1 if overlap else request.window
        asks = [
            (firsts[runs] + within * layout.streams_on(shard))[shards == shard]
            for shard in range(layout.shards)
        ]
        return Ask(shards, asks, None)

    def _place(self, request: Request) -> tuple[Bundle, int]:
        """Add the order to a bundle, which leaves once as many wait in it as are on their way.

        Any other call sends the bundle first, so it still sees the rows as this client left them.
        """
        order, link = self._ask(request), self.link
        with link.lock:
            bundle = self._bundle
            if bundle is not None and bundle.window != request.window:
                bundle.send()
            if bundle is None or bundle.calls is not None:
                bundle = self._bundle = Bundle(link, request.window)
            bundle.orders.append(order)
            link.held_back = bundle.send
            if 2 * len(bundle.orders) > sum(not ticket.fetched for ticket in self._tickets):
                bundle.send()
            return bundle, len(bundle.orders) - 1

    def draw(self, request: Any, ahead: bool) -> Ticket:
        self.link.check_usable()
        spot, schema = self._place(request), self.schema()
        if schema is None:  # every shard has died since the epoch began
            raise Overwritten
        again = functools.partial(self._place, request) if request.order is None else None
        ticket = Ordered(spot, again, schema.bare, len(schema.batch_dims(())))
        with self.link.lock:
            self._tickets.add(ticket)
        if not ahead and not spot[0].pool().counts[:, spot[1]].any() and again is None:
            raise Overwritten
        return ticket

    def revive(self, saved: dict[str, Any]) -> Ticket:
        return Delivered(**saved)

    def era(self) -> tuple[int, int]:
        return self.link.era

    def before_pass(self) -> None:
        self.link.survey()  # what other clients emptied or loaded so far is before this pass

    def check_worker(self, split: bool, new_pass: bool = False) -> None:
        self.link.check_usable()
        if split and self.schedule.exhausts:
            raise RuntimeError(
                "A stock DataLoader's workers cannot agree on an epoch of a RayReplayBuffer. Use "
                "ReplayLoader, which plans in one place."
            )

    def lane(self) -> int:
        return self.link.lane

    def stats(self) -> dict[str, float]:
        each = self.link.ask_all("stats")
        totals = ("rows", "written", "sampled", "bytes")
        stats = {name: sum(shard[name] for shard in each) for name in totals}
        restarts = sum(status.life for status in self.link.known())
        stats |= {"capacity": self.layout.capacity, "restarts": restarts}
        stats["rows_lost"] = self.link.rows_lost
        if highest := [shard["priority_max"] for shard in each if "priority_max" in shard]:
            stats["priority_max"] = max(highest)
        return stats | {f"shard_rows/{number}": shard["rows"] for number, shard in enumerate(each)}
