"""The Ray actor: an ordinary buffer with one part of the rows, which runs one call at a time."""

import contextlib
import json
import logging
import math
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import ray
import torch
from ray._private import state as cluster_state

from rbpipe import CheckpointError, NothingToSample, RateLimiter, ReplayBuffer
from rbpipe.arguments import Key
from rbpipe.integrations.ray import wire
from rbpipe.integrations.ray.layout import Layout
from rbpipe.internals import (
    DRAWN,
    FINISHED,
    INDEX,
    LIVE,
    MANIFEST,
    ROW_ID,
    VERSION,
    Ledger,
    Order,
    Overwritten,
    Plan,
    Planner,
    Request,
    Schema,
    StoreFeed,
    folder,
    new_batch,
    pack,
)

GONE = (
    "The buffer's shards are gone: the process that created it has closed it or ended, or the "
    "cluster is down. Keep the creator open for as long as others use the buffer."
)
_CALLERS_REMEMBERED = 4096
_log = logging.getLogger(__name__)  # Ray shows a worker's log in the driver


class ShardSetup(NamedTuple):
    """What every shard of a buffer is created with."""

    creator: str
    layout: Layout
    buffer: dict[str, Any]  # keywords for ReplayBuffer, with the storage of the whole
    limiter: RateLimiter | None
    recovery_dir: Path | None
    recovery_seconds: float
    description: str  # equal for set-ups that may share shards
    creators_choices: dict[str, Any]  # those given of the arguments that a later client cannot set

    def recovery_folder(self, shard: int) -> Path | None:
        return self.recovery_dir and self.recovery_dir / f"{self.creator}-{shard}"


class Status(NamedTuple):
    """Comes with every answer. Of two, the later has the larger ``(life, version)``."""

    life: int
    version: int
    recovered: int  # rows ever written, as of the checkpoint that this life began with
    rows: int
    written: int
    sampled: int
    finished: bool
    live: bool
    era: tuple[int, int]
    alpha: float | None
    window: int  # the slice length that the next two are for
    mass: float  # the shard's claim on a batch: its rows, legal windows or priority mass
    least_mass: float


class Piece(NamedTuple):
    """Consecutive rows of one writer."""

    columns: dict[Key, np.ndarray]
    streams: list[int] | None  # local; the columns are then [streams, time, ...]
    continues: bool  # whether the writer's previous rows went to this shard too


class Drawn(NamedTuple):
    """A shard's share of several batches, one after the other."""

    anchors: list[int]
    form: wire.Form | None = None
    arrays: list[np.ndarray] | None = None
    masses: np.ndarray | None = None


def _remember(latest: dict[str, Any], caller: str, value: Any) -> None:
    latest.pop(caller, None)
    latest[caller] = value
    if len(latest) > _CALLERS_REMEMBERED:
        del latest[next(iter(latest))]


class Shard:
    def __init__(self, number: int, setup: ShardSetup) -> None:
        self._number, self._setup, self._layout = number, setup, setup.layout
        storage = setup.layout.storage_of(number, setup.buffer["storage"])
        self._buffer = ReplayBuffer(**{**setup.buffer, "storage": storage})
        self._feed = cast(StoreFeed, self._buffer.internals.feed)
        self._store, self._saver = self._feed.store, self._feed.saver
        actor = cluster_state.actors(ray.get_runtime_context().get_actor_id())
        self._life, self._version, self._era = int(actor["NumRestarts"]), 0, (0, 0)
        self._window = self._store.window
        self._receipts: dict[str, tuple[int, list[np.ndarray]]] = {}  # each writer's last write
        self._last_writers: dict[int, str] = {}  # by stream
        self._permits: dict[str, str] = {}  # each caller's last request that was allowed
        self._just_loaded = False  # and neither sampled nor emptied since
        self._ledger = Ledger(setup.limiter or RateLimiter())  # for all, if this is the first
        self._folder = setup.recovery_folder(number)
        self._saved_at = time.monotonic()
        if self._life:
            self._recover()
        self._recovered = self._store.totals()[0]

    def call(self, method: str, *args: Any) -> tuple[Any, tuple[Any, ...]]:
        """The one remote method. A plain tuple is quicker to send than a ``Status``."""
        if self._store.closed:  # Ray stops an actor a moment after it is told to
            raise RuntimeError(GONE)
        result = getattr(self, method)(*args)
        self._version += 1
        store = self._store
        store.tune(self._window)
        rows, counters, tree = store.held(), store.counters, store.planner and store.planner.tree
        return result, (
            *(self._life, self._version, self._recovered, rows, *store.totals()),
            *(bool(counters[FINISHED]), bool(counters[LIVE]), self._era),
            *(getattr(self._buffer.sampler, "alpha", None), self._window),
            *((tree.mass, tree.least_mass) if tree and rows else (rows, math.inf)),
        )

    def introduce(self) -> tuple[str, str, dict[str, Any]]:
        return self._setup.creator, self._setup.description, self._setup.creators_choices

    def tune(self, window: int | None = None, alpha: float | None = None) -> None:
        self._window = window or self._window
        if alpha is not None:
            self._buffer.sampler.alpha = alpha

    def schema(self, proposal: str | None = None) -> str | None:
        """The schema as JSON. A shard that has none takes the proposal."""
        if self._store.table is None and proposal is not None:
            schema = Schema.from_json(json.loads(proposal))
            with self._store.draft(schema, self._layout.streams_on(self._number)) as planner:
                self._store.publisher(planner)()
        return json.dumps(self._store.table.schema.to_json()) if self._store.table else None

    def write(self, writer: str, number: int, schema: str, pieces: list[Piece]) -> list[np.ndarray]:
        """Ray sends a call again if the answer is lost, so each writer numbers its writes."""
        last, slots = self._receipts.get(writer, (-1, []))
        if number <= last:
            return slots
        if self._store.table is None:
            self.schema(schema)
        slots = [self._append(writer, piece) for piece in pieces]
        _remember(self._receipts, writer, (number, slots))
        if time.monotonic() - self._saved_at >= self._setup.recovery_seconds:
            self.save_for_recovery()
        return slots

    def _append(self, writer: str, piece: Piece) -> np.ndarray:
        for stream in piece.streams or [0]:
            if not piece.continues or self._last_writers.get(stream) != writer:
                self._buffer.end_episodes(stream=piece.streams and stream)
                self._last_writers[stream] = writer
        rows = wire.to_rows(self._store.laid_out().table.schema, piece.columns)
        slots = self._buffer.extend(rows, stream=piece.streams)
        return self._layout.global_slots(self._number, slots.numpy())

    def ids_in(self, slots: np.ndarray) -> np.ndarray:
        table = self._store.table
        ids = table.timeline.ids_in(slots.copy()) if table else np.full_like(slots, -1)
        return self._layout.global_ids(self._number, self._life, ids)

    def update_priority(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        if self._store.table is not None:
            self._store.set_priorities(self._layout.local_ids(self._life, ids), True, priorities)

    def update_rows(self, ids: np.ndarray, columns: dict[Key, np.ndarray]) -> int:
        if self._store.table is None:
            return 0
        schema, local = self._store.laid_out().table.schema, self._layout.local_ids(self._life, ids)
        row_dims = schema.batch_dims(())
        spread = np.broadcast_to(local.reshape(-1, *[1] * len(row_dims)), (len(ids), *row_dims))
        rows = {**wire.to_rows(schema, columns), ROW_ID: spread.copy()}
        return self._buffer.update_rows(rows, list(columns))

    def end_episodes(self, streams: list[int] | None) -> None:
        self._buffer.end_episodes(stream=streams)

    def empty(self, era: tuple[int, int]) -> None:
        self._buffer.empty()
        self._era, self._just_loaded = era, False
        self.save_for_recovery()

    def finish(self) -> None:
        self._buffer.finish()

    def expect_writes(self, live: bool) -> None:
        self._store.counters[DRAWN], self._store.counters[LIVE] = 1, live

    def order(self, window: int) -> Order | NothingToSample:
        self._just_loaded = False
        try:
            return self._feed.order_now(window)
        except NothingToSample as error:
            return error

    def explain(self, window: int) -> None:
        """Raise the reason for having nothing to sample, if there is one."""
        self._window = window
        self._feed.draw(Request(0, 0, 1, window), False)

    def draw(self, window: int, asks: list[Any]) -> Drawn:
        """Each ask is a key and a count of anchors to draw, or an epoch's anchors by local id."""
        self._window, planner, self._just_loaded = window, self._store.planner, False
        plans = [planner and self._plan(planner, window, ask) for ask in asks]
        anchors = [len(plan.ids) // window if plan else 0 for plan in plans]
        found = [plan for plan in plans if plan]
        if planner is None or not found:
            return Drawn(anchors)
        steps = [plan.steps for plan in found if plan.steps is not None]
        ids = np.concatenate([plan.ids for plan in found])
        self._store.count(len(ids))
        form, arrays = self._gather(planner, Plan(ids, np.concatenate(steps) if steps else None))
        if (sampler := self._store.config.prioritized) is None:
            return Drawn(anchors, form, arrays)
        masses = (planner.rows.priorities(ids[::window]) + sampler.eps) ** sampler.alpha
        return Drawn(anchors, form, arrays, masses)

    def _plan(self, planner: Planner, window: int, ask: Any) -> Plan | None:
        if isinstance(ask, np.ndarray):
            ids = ask[planner.rows.holds(ask.copy())]
            request = Request(0, 0, len(ids), window, Order.of(ids))
        else:
            request = Request(ask[0], self._number, ask[1], window)
        # The shard may have been emptied since the client last heard from it.
        with contextlib.suppress(NothingToSample, Overwritten):
            return self._store.plan(request) if request.anchors else None
        return None

    def _gather(self, planner: Planner, plan: Plan) -> tuple[wire.Form, list[np.ndarray]]:
        plan = planner.follow(plan, Request(0, 0, 0, self._window))  # no view here is random
        gathered = planner.reader.gather(plan, reuse=False)
        batch = gathered.fetch()
        if planner.table.schema.bare:
            batch = new_batch(
                {wire.BARE: batch, **gathered.info()}, torch.Size(gathered.layout.lead)
            )
        form, arrays = wire.take_apart(batch)
        for place, (parent, name, _) in enumerate(form.leaves):
            if (parent, name) == (0, INDEX):
                arrays[place] = self._layout.global_slots(self._number, arrays[place])
            elif (parent, name) == (0, ROW_ID):
                arrays[place] = self._layout.global_ids(self._number, self._life, arrays[place])
        return form, arrays

    def permit(self, caller: str, request: str, held: int, writing: int, sampling: int) -> bool:
        """Count a write or a batch against the limiter's ratio, if that allows it now."""
        if self._permits.get(caller) == request:  # Ray has sent it again
            return True
        may = self._ledger.may_write if writing else self._ledger.may_sample
        if allowed := may(held, writing or sampling):
            self._ledger.count(writing, sampling)
            _remember(self._permits, caller, request)
        return allowed

    def is_stuck(self, held: int) -> bool:
        """Whether the limiter holds every writer back."""
        return self._ledger.holds_back_writers(held)

    def decode(self, ids: list[int]) -> dict[int, str]:
        """The strings behind those of the ids that this shard knows."""
        known = {}
        for text_id in ids:
            with contextlib.suppress(ValueError):
                (known[text_id],) = self._buffer.decode([text_id])
        return known

    def stats(self) -> dict[str, float]:
        return self._feed.stats()

    def fingerprint(self) -> str:
        return self._saver.fingerprint()

    def snapshot(self, rows: bool, priorities: bool) -> dict[str, bytes]:
        parts = self._saver.parts("", "all" if rows else "none", priorities)
        packed = {name: pack(value, name) for name, value in parts}
        if rows:
            self.save_for_recovery()
        return packed | {"ledger": pack(self._ledger.totals())}

    def restore(self, packed: Mapping[str, bytes], era: tuple[int, int] | None) -> bool:
        """Without an era, only check. Returns whether the rows keep their ids and slots."""
        saved = folder.SavedParts(packed, bytes, VERSION)
        with contextlib.ExitStack() as drafts:
            restored = self._saver.restore(drafts, saved, "")
            if era is not None:
                restored.commit()
        if era is not None and saved["buffer"]["rows"] is not None:
            self._era, self._last_writers, self._just_loaded = era, {}, True
            self._ledger = Ledger(self._ledger.limiter)
            self._ledger.count(**saved["ledger"])
            self.save_for_recovery()
        return restored.same_places

    def era_if_just_loaded(self) -> tuple[int, int] | None:
        return self._era if self._just_loaded else None

    def save_for_recovery(self) -> None:
        if self._folder is not None:
            parts = (self._saver.parts("", "all", True), [("receipts", self._receipts)])
            try:
                folder.save(self._folder, (part for some in parts for part in some), 0)
            except OSError as error:  # the caller's change is made, and must not seem to fail
                _log.warning("Shard %d has no new checkpoint. %s", self._number, error)
        self._saved_at = time.monotonic()

    def _recover(self) -> None:
        def take_on(saved: Mapping[str, Any]) -> None:
            with contextlib.ExitStack() as drafts:
                restored = self._saver.restore(drafts, saved, "")
                self._receipts = saved["receipts"]
                restored.commit()

        if self._folder is not None and (self._folder / MANIFEST).exists():
            try:
                folder.read(self._folder, take_on)
            except CheckpointError as error:
                _log.warning("Shard %d restarts empty. %s", self._number, error)
        if self._setup.limiter is not None:  # what was owed is lost, so both sides begin level
            self._ledger.count(self._setup.limiter.min_size, 0)

    def close(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._buffer.close()
