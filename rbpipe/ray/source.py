"""The shards as one source of batches. The first keeps the limiter's count, and clients poll."""

import contextlib
import functools
import json
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import ray

from rbpipe import CheckpointError, NothingToSample
from rbpipe.internals import (
    Config,
    Cursor,
    Cursors,
    Later,
    Ledger,
    Lock,
    Order,
    Patience,
    Request,
    Restored,
    SavedRows,
    Schema,
    Source,
    Unsaved,
    derive,
    pack,
    permute,
    rank_and_world,
    timeout_of,
    too_few_rows,
)
from rbpipe.ray.batches import Bundle, ShardsBatch
from rbpipe.ray.layout import Layout
from rbpipe.ray.link import Link
from rbpipe.settings import Settable, Use, own

_LONGEST_POLL = 0.05


def _stored_part(stored: Any) -> bytes:
    part: Any = ray.get(stored)
    return part


class ShardsSource(Cursors, Source):
    """Its lock stops only this client, so each shard is saved and loaded at its own moment."""

    shared = is_remote = True

    def __init__(self, config: Config, layout: Layout, link: Link) -> None:
        super().__init__(config)
        self.layout, self.link, self.waits = layout, link, config.limiter is not None
        self.schema_text, self.is_bare = "", False
        self._schema: Schema | None = None
        self._start()

    def _start(self) -> None:
        self.identity = (1 << 128) + uuid.uuid4().int  # after the locks of a mixture's stores
        self._lock, self._batches = Lock(), weakref.WeakSet[ShardsBatch]()
        self._bundle: Bundle | None = None
        self._assigned: dict[tuple[int, str], Any] = {}  # which a restarted shard is told again
        self._restarts_told = self._written_when_lacking = 0
        self.turn, self.last_shard = 0, -1  # of the rows that this client deals out
        own(self, *self.config.settables)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bundle": None, "_batches": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def lock(self) -> Lock:
        return self._lock

    def __len__(self) -> int:
        self.link.survey()
        return self.held()

    def schema(self, proposal: Schema | None = None) -> Schema | None:
        """That of all shards. If there is none, the first proposal to reach shard 0 wins."""
        if self._schema is None:
            text = next(filter(None, self.link.ask_all("schema")), None)
            if text is None and proposal is not None:
                text = self.link.ask_one(0, "schema", json.dumps(proposal.to_json()))
                self.link.ask_all("schema", text)
            if text is not None:
                schema = Schema.from_json(json.loads(text))
                self.schema_text, self.is_bare, self._schema = text, schema.bare, schema
        return self._schema

    # Settings, of which the shards have copies

    @property
    def use(self) -> Use:
        return Use.NONE if self.link.closed else Use.ROWS

    @contextlib.contextmanager
    def changing(self, target: Settable, name: str) -> Iterator[None]:
        yield
        if name not in ("beta", "timeout") and not self.link.closed:  # each client has its own
            owner = -1 if target is self.config.limiter else self.config.settables.index(target)
            self._assigned[owner, name] = value = getattr(target, name)
            self.link.ask_all("tune", None, [((owner, name), value)])

    def _tell_restarted_shards(self) -> None:
        told, self._restarts_told = self._restarts_told, self.link.restarts
        if told < self._restarts_told:
            self.link.ask_all("tune", None, list(self._assigned.items()))

    def note_changed_views(self) -> None:
        """The shards have loaded the same settings."""

    # Epochs and batches

    def check_batch_size(self, batch_size: int) -> None:
        self.window(batch_size)
        if self.config.limiter is not None:
            Ledger(self.config.limiter).check_sizes(batch=batch_size)

    def order(self, window: int, batch_size: int, key: int) -> Order:
        """The shards' epochs, end to end."""
        answers = self.link.ask_all("order", window, batch_size, key)
        if not (found := {n: own for n, own in enumerate(answers) if isinstance(own, Order)}):
            raise answers[self._fullest()]
        firsts = [order.firsts for order in found.values()]
        ends = np.concatenate([np.diff(own.ends, prepend=0) for own in found.values()]).cumsum()
        shards = np.repeat(list(found), list(map(len, firsts)))
        return found.popitem()[1]._replace(firsts=np.concatenate(firsts), ends=ends, shards=shards)

    def start(self, seed: int, epoch: int, batch_size: int) -> Cursor:
        self._check_min_size()
        return super().start(seed, epoch, batch_size)

    def _check_min_size(self) -> None:
        self._written_when_lacking = self.totals()[0]
        if self.waits and not self.permits(0, 0):
            raise too_few_rows()

    def era(self) -> tuple[int, int]:
        return self.link.era

    def _fullest(self) -> int:
        return int(np.argmax([status.rows for status in self.link.known()]))

    def _masses(self, window: int) -> np.ndarray:
        """Of each shard, once they all weigh rows by this window and by the same settings."""
        link, statuses = self.link, self.link.recent()
        self._tell_restarted_shards()
        if any(status.window != window for status in statuses):
            link.ask_all("tune", window)
        while not any(masses := [status.mass for status in link.known()]):
            if not any(status.mass for status in link.survey()):
                link.ask_one(self._fullest(), "explain", window)
        if self.config.prioritized and len(alphas := {each.alpha for each in link.known()}) == 1:
            self.config.prioritized.exponents[0] = alphas.pop()  # another client may have set it
        return np.array(masses, np.float64)

    def _split(self, request: Request) -> tuple[np.ndarray, list[Request]]:
        """The shard of each anchor, and each shard's request. They sample as one buffer would."""
        key, window, shards = (
            derive(request.key, request.position),
            request.window,
            self.link.shards,
        )
        if request.order is None:
            masses, rng = self._masses(window), np.random.default_rng(derive(key, -1))
            owners = rng.choice(shards, request.anchors, p=masses / masses.sum()).astype(np.int16)
            counts = np.bincount(owners, minlength=shards).tolist()
            return owners, [Request(key, n, count, window) for n, count in enumerate(counts)]
        firsts, ends, shuffle, overlap, of_runs, _ = request.order
        assert of_runs is not None
        self._tell_restarted_shards()
        picks = (request.start + np.arange(request.anchors) * request.stride) % ends[-1]
        if shuffle:
            permute(request.key, ends[-1], picks)
        runs, key = np.searchsorted(ends, picks, side="right"), derive(key, request.start)
        owners = of_runs[runs]
        within = (picks - np.where(runs > 0, ends[runs - 1], 0)) * (1 if overlap else window)
        ids = (
            (firsts[runs] + within * self.layout.streams_on(n))[owners == n] for n in range(shards)
        )
        return owners, [
            Request(key, n, len(own), window, Order.of(own)) for n, own in enumerate(ids)
        ]

    def plan(self, request: Request, is_next: bool = True) -> ShardsBatch:
        """It joins a bundle, which leaves once as many wait in it as are on their way.

        Any other call sends the bundle first, so it still sees the rows as this client left them.
        """
        link, sampler = self.link, self.config.prioritized
        link.check_usable()
        self._check_min_size()
        owners, requests = self._split(request)
        self.schema()
        batch = ShardsBatch(self, request.anchors * request.window)
        with link.lock:
            if (bundle := self._bundle) is not None and bundle.window != request.window:
                bundle.send()
            if bundle is None or bundle.calls is not None:
                bundle = self._bundle = Bundle(link, request.window)
            bundle.requests.append(requests)
            bundle.betas.append(sampler and sampler.beta)
            batch.await_answer(bundle, owners, must_be_whole=request.order is None)
            link.held_back = bundle.send
            if 2 * len(bundle.requests) > sum(not each.is_fetched for each in self._batches):
                bundle.send()
            self._batches.add(batch)
        return batch

    def revive(self, state: dict[str, Any]) -> ShardsBatch:
        batch, self.is_bare = ShardsBatch(self, state["rows"]), state["bare"]
        batch.revive(state)
        return batch

    # Waiting

    def held(self) -> int:
        return sum(status.rows for status in self.link.known())

    def poll(self, attempt: Callable[[], bool | None], patience: Patience, what: str) -> bool:
        def fresh() -> bool | None:
            if (result := attempt()) is None:
                self.link.recent()
            return result

        return patience.wait(
            fresh, timeout_of(patience.timeout, self.config.limiter), what, _LONGEST_POLL
        )

    def permits(self, writing: int, sampling: int) -> bool:
        """If the limiter allows these rows, it counts them."""
        limiter = self.config.limiter
        if limiter is None or (writing and not limiter.samples_per_insert):
            return True
        if self.held() < limiter.min_size:
            self.link.survey()
        if limiter.samples_per_insert and (writing or sampling):
            return bool(self.link.ask_one(0, "permit", *self._permit(writing, sampling)))
        return bool(self.held() >= limiter.min_size)

    def give_back(self, writing: int, sampling: int) -> None:
        if self.waits and self.config.limiter.samples_per_insert:
            self.link.send("permit", {0: self._permit(-writing, -sampling, "/back")})

    def _permit(self, writing: int, sampling: int, kind: str = "") -> tuple[Any, ...]:
        """A thread has one request at a time under way, so only its last can be sent again."""
        caller = f"{self.link.identity}/{threading.get_ident()}{kind}"
        return caller, uuid.uuid4().hex, self.held(), writing, sampling

    def watch(self, lack: NothingToSample) -> Callable[[Patience], bool]:
        written = self._written_when_lacking

        def attempt() -> bool | None:
            is_finished = self.is_finished
            if sum(status.written for status in self.link.survey()) != written:
                return True
            return False if is_finished or self.link.ask_one(0, "is_stuck", self.held()) else None

        return lambda patience: (
            (self.waits or patience.timeout is not None)
            and self.poll(attempt, patience, lack.awaited)
        )

    @property
    def is_finished(self) -> bool:
        return any(status.finished for status in self.link.known())

    @property
    def has_ended(self) -> bool:
        return self.is_finished and not (self.waits and self.config.limiter.samples_per_insert)

    def totals(self) -> tuple[int, int]:
        known = self.link.known()
        return sum(status.written for status in known), sum(status.sampled for status in known)

    def stats(self) -> dict[str, float]:
        each = self.link.ask_all("stats")
        totals = ("rows", "written", "sampled", "bytes")
        stats = {name: sum(shard[name] for shard in each) for name in totals}
        stats |= {"capacity": self.layout.capacity, "rows_lost": self.link.rows_lost}
        stats["restarts"] = sum(status.life for status in self.link.known())
        if highest := [shard["priority_max"] for shard in each if "priority_max" in shard]:
            stats["priority_max"] = max(highest)
        return stats | {f"shard_rows/{number}": shard["rows"] for number, shard in enumerate(each)}

    # Checkpoints

    def signature(self) -> dict[str, Any]:
        return {**self.config.signature(), "shards": self.link.shards}

    def fingerprint(self) -> str:
        return " ".join(self.link.ask_all("fingerprint"))

    @property
    def is_live(self) -> bool:
        return any(status.live for status in self.link.survey())

    def expect_writes(self, expected: bool) -> None:
        self.link.ask_all("set_live", expected or self.waits or not len(self))

    def end_episodes(self) -> None:
        self.link.ask_all("end_episodes")

    def save(
        self, prefix: str, rows: SavedRows, priorities: bool, unsaved: Unsaved | None = None
    ) -> Iterator[tuple[str, Any]]:
        with_rows, sampler = (
            rows == "all" or (rows == "live" and self.is_live),
            self.config.prioritized,
        )
        for shard, parts in enumerate(self.link.ask_all("save", with_rows, priorities)):
            for name, stored in parts.items():
                yield f"{prefix}{shard}/{name}", Later(functools.partial(_stored_part, stored))
        exponents = sampler and [self.link.known()[0].alpha, sampler.beta]
        header = {"count": self.link.shards, "rows": with_rows, "exponents": exponents}
        yield f"{prefix}shards", header | {"rank": rank_and_world().rank, "lane": self.link.lane}

    def load(self, drafts: contextlib.ExitStack, saved: Mapping[str, Any], prefix: str) -> Restored:
        link, header = self.link, saved[f"{prefix}shards"]
        if header["count"] != link.shards:
            raise CheckpointError(
                f"The checkpoint has {header['count']} shards, and this buffer {link.shards}. "
                f"Create it with num_shards={header['count']}."
            )
        settings = saved[f"{prefix}0/buffer"] | {"exponents": header["exponents"]}
        restore_settings = self.config.restore_settings(settings)

        def load(shard: int, era: tuple[int, int] | None) -> bool:
            own = f"{prefix}{shard}/"
            packed = {n.removeprefix(own): pack(saved[n]) for n in saved if n.startswith(own)}
            return bool(link.ask_one(shard, "load", packed, era))

        def commit() -> None:
            # Ranks that share the shards each load them, which must not end each other's passes.
            is_loaded = any(is_loaded for *_, is_loaded in link.ask_all("ping"))
            is_new = not (is_loaded and rank_and_world().world_size > 1)
            era = link.era[0] + is_new, link.era[1] + is_new
            for shard in range(link.shards):
                load(shard, era)
            restore_settings()
            self._assigned.clear()
            self.turn, self.last_shard = self.totals()[0], -1
            # Which rank creates the shards differs between runs, and must not change its batches.
            if header["rank"] == rank_and_world().rank and not link.is_copy:
                link.lane = header["lane"]

        return Restored(all([load(shard, None) for shard in range(link.shards)]), commit)  # noqa: C419

    # Other processes

    def lane(self) -> int:
        return self.link.lane

    def check_worker(self, split: bool, new_pass: bool = False) -> None:
        self.link.check_usable()
        if split and self.exhausts:
            raise RuntimeError(
                "A stock DataLoader's workers cannot agree on an epoch of a RayReplayBuffer. Use "
                "ReplayLoader, which plans in one place."
            )

    def refresh(self) -> None:
        self.link.survey()
