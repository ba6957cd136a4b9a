"""The Ray actor: an ordinary buffer with one part of the rows, which runs one call at a time."""

import contextlib
import json
import logging
import math
import pickle
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from ray._private import state as cluster_state
from tensordict import TensorDictBase

from rbpipe import CheckpointError, NothingToSample, RateLimiter, ReplayBuffer
from rbpipe.internals import (
    INDEX,
    MANIFEST,
    PADDING,
    ROW_ID,
    VERSION,
    Ledger,
    Order,
    Overwritten,
    Patience,
    Request,
    RowList,
    Schema,
    folder,
    new_batch,
    pack,
    store_of,
    wire,
)
from rbpipe.ray.layout import Layout

GONE = (
    "The buffer's shards are gone: the process that created it has closed it or ended, or the "
    "cluster is down. Keep the creator open for as long as others use the buffer."
)
BARE = "row"  # where a row that is a bare tensor travels, beside its bookkeeping
_NEED_NO_ROWS = ("ping", "empty", "load", "close")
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
    choices: dict[str, str]  # which a later client must share, if it makes them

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


def _remember(latest: dict[str, Any], caller: str, value: Any) -> None:
    latest.pop(caller, None)
    latest[caller] = value
    if len(latest) > _CALLERS_REMEMBERED:
        del latest[next(iter(latest))]


class Shard:
    """Slots and row ids are those of the whole buffer, both ways."""

    def __init__(self, number: int, setup: ShardSetup) -> None:
        self._number, self._setup, self._layout = number, setup, setup.layout
        storage = setup.layout.storage_of(number, setup.buffer["storage"])
        self._buffer = ReplayBuffer(**{**setup.buffer, "storage": storage})
        self._source: Any = self._buffer.internals.source
        self._store: Any = store_of(self._buffer)
        self._folder = setup.recovery_folder(number)
        actor = cluster_state.actors(ray.get_runtime_context().get_actor_id())
        self._life, self._version, self._era = int(actor["NumRestarts"]), 0, (0, 0)
        self._window, self._saved_at = self._store.window, time.monotonic()
        self._receipts: dict[str, tuple[int, list[np.ndarray]]] = {}  # each writer's last write
        self._last_writers: dict[int, str] = {}  # by stream
        self._permits: dict[str, str] = {}  # each caller's last request that was allowed
        self._just_loaded = False  # and neither sampled nor emptied since
        self._ledger = Ledger(setup.limiter or RateLimiter())  # for all, if this is the first
        self._has_lost_rows = bool(self._life) and self._folder is None
        if self._life:
            self._recover()
        self._recovered = self._store.totals()[0]

    def call(self, method: str, *args: Any) -> tuple[Any, tuple[Any, ...]]:
        """The one remote method. One that it lacks is its source's."""
        store, source = self._store, self._source
        if store.closed:  # Ray stops an actor a moment after it is told to
            raise RuntimeError(GONE)
        if self._has_lost_rows and method not in _NEED_NO_ROWS:
            raise RuntimeError(
                f"Shard {self._number} died, and its rows are lost. Load a checkpoint, or call "
                "empty() to begin again. With recovery_dir=, shards restart from checkpoints."
            )
        result = getattr(self if hasattr(self, method) else source, method)(*args)
        self._version += 1
        store.tune(self._window)
        rows, tree = store.held(), store.planner and store.planner.tree
        return result, (  # a plain tuple is quicker to send than a `Status`
            *(self._life, self._version, self._recovered, rows, *store.totals()),
            *(source.is_finished, source.is_live, self._era),
            *(getattr(self._buffer.sampler, "alpha", None), self._window),
            *((tree.mass, tree.least_mass) if tree and rows else (rows, math.inf)),
        )

    def ping(self) -> tuple[str, dict[str, str], bool]:
        return self._setup.creator, self._setup.choices, self._just_loaded

    def tune(self, window: int | None = None, settings: Any = ()) -> None:
        """Each setting comes with its owner's place among the config's, or -1 for the limiter."""
        self._window = window or self._window
        for (owner, name), value in settings:
            setattr([*self._store.config.settables, self._ledger.limiter][owner], name, value)

    def schema(self, proposal: str | None = None) -> str | None:
        """The schema as JSON. A shard that has none takes the proposal."""
        if self._store.table is None and proposal is not None:
            schema = Schema.from_json(json.loads(proposal))
            with self._store.draft(schema, self._layout.streams_on(self._number)) as planner:
                self._store.publisher(planner)()
        return json.dumps(self._store.table.schema.to_json()) if self._store.table else None

    def write(self, writer: str, number: int, schema: str, pieces: bytes) -> list[np.ndarray]:
        """Ray sends a call again if the answer is lost, so each writer numbers its writes."""
        last, slots = self._receipts.get(writer, (-1, []))
        if number <= last:
            return slots
        if self._store.table is None:
            self.schema(schema)
        slots = [self._append(writer, *piece) for piece in pickle.loads(pieces)]
        _remember(self._receipts, writer, (number, slots))
        if time.monotonic() - self._saved_at >= self._setup.recovery_seconds:
            self._save_for_recovery()
        return slots

    def _append(self, writer: str, write: Any, continues: bool) -> np.ndarray:
        """``continues`` says that the writer's previous rows came to this shard too."""
        for stream in write.streams.tolist():
            if not continues or self._last_writers.get(stream) != writer:
                self._store.end_episodes(stream)
                self._last_writers[stream] = writer
        table, total = self._store.table, self._layout.streams_on(self._number)
        slots = self._store.append(
            write._replace(schema=table.schema, total_streams=total), Patience()
        )
        return self._layout.global_slots(self._number, slots)

    def ids_in(self, slots: np.ndarray) -> np.ndarray:
        table, local = self._store.table, self._layout.local_slots(slots)[1]
        ids = table.timeline.ids_in(local) if table else np.full_like(slots, PADDING)
        return self._layout.global_ids(self._number, self._life, ids)

    def update_priority(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        if self._store.table is not None:
            self._store.set_priorities(self._layout.local_ids(self._life, ids), True, priorities)

    def update_rows(self, ids: np.ndarray, columns: bytes, is_as_stored: bool) -> int:
        if self._store.table is None:
            return 0
        fields = pickle.loads(columns)
        if not is_as_stored:
            self._store.planner.reader.check_not_marks(list(fields))
        return int(self._store.update_rows(self._layout.local_ids(self._life, ids), fields))

    def end_streams(self, streams: list[int]) -> None:
        self._store.end_episodes(streams)

    def empty(self, era: tuple[int, int]) -> None:
        self._buffer.empty()
        self._era, self._just_loaded, self._has_lost_rows = era, False, False
        self._save_for_recovery()

    def set_live(self, is_live: bool) -> None:
        self._store.set_live(is_live)

    def finish(self) -> None:
        self._buffer.finish()

    def order(self, *args: Any) -> Order | NothingToSample:
        self._just_loaded = False
        try:
            return self._source.order(*args)
        except NothingToSample as error:
            return error

    def explain(self, window: int) -> None:
        """Raise the reason for having nothing to sample, if there is one."""
        self._window = window
        self._source.plan(Request(0, 0, 1, window))

    def draw(self, requests: list[Request], betas: list[float | None]) -> list[tuple[int, bytes]]:
        """Its share of several batches: for each, the number of anchors, and their rows."""
        self._window, self._just_loaded = requests[0].window, False
        with self._store.lock:
            return list(map(self._piece, requests, betas))

    def _piece(self, request: Request, beta: float | None) -> tuple[int, bytes]:
        if beta is not None:
            self._store.config.sampler.exponents[1] = beta
        if request.order is not None and self._store.table is not None:
            ids = request.order.firsts.copy()  # an earlier life may have had more rows
            ids = ids[self._store.table.timeline.holds(ids)]
            request = request._replace(anchors=len(ids), order=Order.of(ids))
        # The shard may have been emptied since the client last heard from it.
        with contextlib.suppress(NothingToSample, Overwritten):
            if request.anchors:
                planned = self._source.plan(request)
                planned.gather()
                planned.commit()
                batch = planned.fetch()
                if not isinstance(batch, TensorDictBase | RowList):
                    info = planned.info()
                    batch = new_batch({BARE: batch, **info}, info[ROW_ID].shape)
                return planned.rows // request.window, self._sent(batch)
        return 0, b""

    def _sent(self, batch: Any) -> bytes:
        if not isinstance(batch, torch.Tensor):
            slots, ids = batch[INDEX].numpy(), batch[ROW_ID].numpy()
            slots[...] = self._layout.global_slots(self._number, slots)
            ids[...] = self._layout.global_ids(self._number, self._life, ids)
        return wire.dumps(batch)

    def read(self, wanted: np.ndarray, by_id: bool) -> bytes:
        """By id through the views, or by slot as stored."""
        ids = self._layout.local_ids(self._life, wanted if by_id else self.ids_in(wanted))
        is_held = (ids != PADDING) & bool(table := self._store.table)
        if len(lacking := wanted[~(is_held & table.timeline.holds(ids) if table else is_held)]):
            raise IndexError(f"No row is held with the {'id' if by_id else 'slot'} {lacking[0]}.")
        slots = self._layout.local_slots(wanted)[1]
        return self._sent(self._buffer.read(ids) if by_id else self._buffer[slots])

    def episodes(self) -> tuple[np.ndarray, list[int]]:
        """The slots held, and the lengths of the episodes that they make."""
        each = [torch.zeros(0, dtype=torch.int64), *self._buffer.episodes()]
        slots = self._layout.global_slots(self._number, torch.cat(each).numpy())
        return slots, list(map(len, each[1:]))

    def permit(self, caller: str, request: str, held: int, writing: int, sampling: int) -> bool:
        """Count a write or a batch against the limiter's ratio, if that allows it now.

        One that came to nothing is given back, as fewer than no rows.
        """
        if self._permits.get(caller) == request:  # Ray has sent it again
            return True
        may = self._ledger.may_write if writing else self._ledger.may_sample
        if allowed := writing + sampling < 0 or may(held, writing or sampling):
            self._ledger.count(writing, sampling)
            _remember(self._permits, caller, request)
        return allowed

    def is_stuck(self, held: int) -> bool:
        return self._ledger.holds_back_writers(held)

    def decode(self, ids: list[int]) -> dict[int, str]:
        """The strings behind those of the ids that this shard knows."""
        known = {}
        for text_id in ids:
            with contextlib.suppress(ValueError):
                (known[text_id],) = self._buffer.decode([text_id])
        return known

    def save(self, rows: bool, priorities: bool) -> dict[str, Any]:
        """The parts wait in Ray's object store until the caller has written them."""
        parts = self._source.save("", "all" if rows else "none", priorities)
        stored = {name: ray.put(pack(value, name)) for name, value in parts}
        if rows:
            self._save_for_recovery()
        return stored | {"ledger": ray.put(pack(self._ledger.totals()))}

    def load(self, packed: Mapping[str, bytes], era: tuple[int, int] | None) -> bool:
        """Without an era, only check. Returns whether the rows keep their ids and slots."""
        saved = folder.SavedParts(packed, bytes, VERSION)
        with contextlib.ExitStack() as drafts:
            restored = self._source.load(drafts, saved, "")
            if era is not None:
                restored.commit()
        if era is not None and saved["buffer"]["rows"] is not None:
            self._era, self._last_writers = era, {}
            self._just_loaded, self._has_lost_rows = True, False
            self._ledger = Ledger(self._ledger.limiter)
            self._ledger.count(**saved["ledger"])
            self._save_for_recovery()
        return bool(restored.same_places)

    def _save_for_recovery(self) -> None:
        if self._folder is not None:
            parts = (self._source.save("", "all", True), [("receipts", self._receipts)])
            try:
                folder.save(self._folder, (part for some in parts for part in some), 0)
            except OSError as error:  # the caller's change is made, and must not seem to fail
                _log.warning("Shard %d has no new checkpoint. %s", self._number, error)
        self._saved_at = time.monotonic()

    def _recover(self) -> None:
        def take_on(saved: Mapping[str, Any]) -> None:
            with contextlib.ExitStack() as drafts:
                restored = self._source.load(drafts, saved, "")
                self._receipts = saved["receipts"]
                restored.commit()

        if self._folder is not None and (self._folder / MANIFEST).exists():
            try:
                folder.read(self._folder, take_on)
            except CheckpointError as error:
                _log.warning("Shard %d cannot read its checkpoint. %s", self._number, error)
                self._has_lost_rows = True
        if self._setup.limiter is not None:  # what was owed is lost, so both sides begin level
            self._ledger.count(self._setup.limiter.min_size, 0)

    def close(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._buffer.close()
