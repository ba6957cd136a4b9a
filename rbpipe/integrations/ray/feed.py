"""The shards as one feed: dividing each batch among them, and saving them together."""

import functools
import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rbpipe.atomic import Change, Lock, Result
from rbpipe.buffer import ReplayBuffer
from rbpipe.checkpoint import CheckpointError
from rbpipe.checkpoint.codec import pack, unpack
from rbpipe.checkpoint.snapshot import Restored
from rbpipe.integrations.ray.gate import Gate
from rbpipe.integrations.ray.layout import Layout
from rbpipe.integrations.ray.link import Link
from rbpipe.integrations.ray.shard import Status
from rbpipe.integrations.ray.tickets import Bundle, Delivered, Order, Ordered
from rbpipe.iteration.draws import BufferFeed
from rbpipe.iteration.feed import Overwritten, Patience, SavedRows, Ticket
from rbpipe.native import derive, kernel, random_fraction
from rbpipe.sampling.orders import permute
from rbpipe.sampling.planner import NothingToSample, Request
from rbpipe.sampling.samplers import PrioritizedSampler
from rbpipe.schema import Schema


@kernel
def _choose_shards(key: int, masses: np.ndarray, shards: np.ndarray) -> None:
    """Each anchor's shard, in proportion to mass. With a shard's own draw, that is one buffer's."""
    ends, last = np.cumsum(masses), np.flatnonzero(masses)[-1]
    for i in range(len(shards)):
        shards[i] = min(np.searchsorted(ends, random_fraction(key, i) * ends[-1], "right"), last)


class ShardedFeed(BufferFeed):
    """Epochs and ranks work as in the ``blueprint``, a buffer of the same settings and no rows.

    An epoch's span is those of the shards end to end, with each run's shard as a first line.
    """

    def __init__(self, blueprint: ReplayBuffer, layout: Layout, link: Link) -> None:
        super().__init__(blueprint._contents, None)  # type: ignore[arg-type]
        self.layout, self.link, self.gate = layout, link, Gate(link, self.contents.limiter)
        # Not `slow`: calls leave when a batch is drawn, so a fetch mostly finds its answer there.
        self.shared = True
        sampler = self.contents.sampler
        self._prioritized = sampler if isinstance(sampler, PrioritizedSampler) else None
        self._agreed_alpha = (self._prioritized and self._prioritized.alpha, 0)
        self._schema: Schema | None = None
        self.schema_text = ""
        self._start()

    def _start(self) -> None:
        self._lock = Lock()
        self.lock = self._lock.mutex
        self._bundle: Bundle | None = None
        self._tickets: weakref.WeakSet[Ordered] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "lock": None, "_bundle": None, "_tickets": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _agreed_alpha=(state["_agreed_alpha"][0], 0))
        self._start()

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

    def span(self, window: int) -> np.ndarray:
        answers, runs, total = self.link.ask_all("span", window), [], 0
        for shard, span in enumerate(answers):
            if isinstance(span, np.ndarray):
                runs.append(np.stack([np.full_like(span[0], shard), span[0], span[1] + total]))
                total += span[1, -1]
        if not runs:
            raise answers[self._fullest()]
        return np.concatenate(runs, axis=1)

    def _fullest(self) -> int:
        return int(np.argmax([status.rows for status in self.link.known()]))

    def length(self, batch_size: int, world: int) -> int:
        window = self._window(batch_size)
        return self._steps(self.span(window).item(-1), batch_size // window, world)

    def _statuses(self, window: int | None) -> list[Status]:
        """Recent news of the shards, once they all weigh rows by this window and one alpha."""
        link, sampler = self.link, self._prioritized
        statuses, alpha = link.recent(), None
        if sampler is not None:
            alphas = {status.alpha for status in statuses}
            if (sampler.alpha, link.restarts_seen) != self._agreed_alpha:
                alpha = sampler.alpha
            elif len(alphas) == 1 and sampler.alpha not in alphas:  # another client has set it
                sampler.alpha = alphas.pop()  # type: ignore[assignment]
            self._agreed_alpha = sampler.alpha, link.restarts_seen
        if alpha is not None or any(window not in (None, status.window) for status in statuses):
            link.ask_all("tune", window, alpha)
            return link.known()
        return statuses

    def _masses(self, window: int) -> np.ndarray:
        masses = [status.mass for status in self._statuses(window)]
        while not any(masses):
            if not any(masses := [status.mass for status in self.link.survey()]):
                self.link.ask_one(self._fullest(), "explain", window)
        return np.array(masses, np.float64)

    def _order(self, request: Request) -> Order:
        if request.span is not None:
            return self._epoch_order(request)
        key, masses = derive(request.key, request.position), self._masses(request.window)
        shards = np.empty(request.anchors, np.int16)
        _choose_shards(derive(key, -1), masses, shards)
        asks = [(key, count) for count in np.bincount(shards, minlength=len(masses)).tolist()]
        return Order(shards, asks, self._prioritized.beta if self._prioritized else None)

    def _epoch_order(self, request: Request) -> Order:
        assert request.span is not None
        owners, firsts, ends = request.span
        picks = (request.start + np.arange(request.anchors) * request.stride) % ends[-1]
        shuffle, overlap = request.order or (self._sampler.shuffle, self._sampler.overlap)
        if shuffle:
            permute(request.key, ends[-1], picks)
        runs, layout = np.searchsorted(ends, picks, side="right"), self.layout
        shards, within = owners[runs], picks - np.where(runs > 0, ends[runs - 1], 0)
        within *= 1 if overlap else request.window
        asks = [
            (firsts[runs] + within * layout.streams_on(shard))[shards == shard]
            for shard in range(layout.shards)
        ]
        return Order(shards, asks, None)

    def _place(self, request: Request) -> tuple[Bundle, int]:
        """Hold the order back for company, until as many wait here as are on their way.

        Any other call sends it first, so it still sees the rows as this client left them.
        """
        order, link = self._order(request), self.link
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
        again = functools.partial(self._place, request) if request.span is None else None
        ticket = Ordered(spot, again, schema.bare, len(schema.nodes.get((), ())))
        with self.link.lock:
            self._tickets.add(ticket)
        if not ahead and not spot[0].pool().counts[:, spot[1]].any() and again is None:
            raise Overwritten
        return ticket

    def revive(self, saved: Any) -> Ticket:
        return Delivered(*saved)

    def await_turn(self, ticket: Ticket | None, patience: Patience) -> bool:
        """The first shard counts a batch as it allows it."""
        return self.gate.let_sample(ticket.rows if ticket else 0, patience)

    def hand_over(self, ticket: Ticket, change: Change) -> bool:
        change.commit()
        return True

    def await_rows(self, patience: Patience, written: int, error: NothingToSample) -> bool:
        return self.gate.await_rows(patience, written)

    def totals(self) -> tuple[int, int]:
        known = self.link.known()
        return sum(status.written for status in known), sum(status.sampled for status in known)

    @property
    def finished(self) -> bool:
        return self.gate.finished

    def era(self) -> tuple[int, int]:
        return self.link.era

    def copy_version(self) -> int:
        return 0

    def check_copy(self, split: bool) -> None:
        self.link.check_usable()
        if split and self.exhausts:
            raise RuntimeError(
                "A stock DataLoader's workers cannot agree on an epoch of a RayReplayBuffer. Use "
                "ReplayLoader, which plans in one place."
            )

    def lane(self) -> int:
        return 0 if 0 in self.link.created else int(self.link.identity[:15], 16)

    def signature(self) -> Any:
        return [super().signature(), self.layout.shards]

    def fingerprint(self) -> str:
        return " ".join(self.link.ask_all("fingerprint"))

    @property
    def live(self) -> bool:
        return any(status.live for status in self.link.survey())

    def expect_writes(self, expected: bool) -> None:
        self.link.ask_all("expect_writes", expected or self.gated or not len(self))

    def end_episodes(self) -> None:
        self.link.ask_all("end_episodes", None)

    def hold(self, action: Callable[..., Result], *args: Any) -> Result:
        """Only this client's writes stop. Each shard is saved at a moment of its own."""
        return self._lock.hold(action, *args)

    def parts(self, prefix: str, rows: SavedRows, priorities: bool) -> Iterator[tuple[str, Any]]:
        with_rows, sampler = rows == "all" or (rows == "live" and self.live), self._prioritized
        self._statuses(None)
        for shard in range(self.layout.shards):
            for name, blob in self.link.ask_one(shard, "snapshot", with_rows, priorities).items():
                yield f"{prefix}{shard}/{name}", unpack(blob)
        exponents = sampler and [sampler.alpha, sampler.beta]
        header = {"count": self.layout.shards, "rows": with_rows, "exponents": exponents}
        yield f"{prefix}shards", header

    def restore(self, change: Change, saved: Mapping[str, Any], prefix: str) -> Restored:
        """Every shard checks its part, and then each takes it on at a moment of its own."""
        link, header = self.link, saved[f"{prefix}shards"]
        if header["count"] != link.shards:
            raise CheckpointError(
                f"The checkpoint has {header['count']} shards, and this buffer {link.shards}. "
                f"Create it with num_shards={header['count']}."
            )

        def restore(shard: int, era: tuple[int, int] | None) -> bool:
            own = f"{prefix}{shard}/"
            packed = {n.removeprefix(own): pack(saved[n]) for n in saved if n.startswith(own)}
            return bool(link.ask_one(shard, "restore", packed, era))

        same_places = all([restore(shard, None) for shard in range(link.shards)])  # noqa: C419
        era = link.era[0] + 1, link.era[1] + 1
        for shard in range(link.shards):
            restore(shard, era)
        if self._prioritized is not None and header["exponents"]:
            self._prioritized.alpha, self._prioritized.beta = header["exponents"]
        return Restored(same_places, self.era(), *self.totals())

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
