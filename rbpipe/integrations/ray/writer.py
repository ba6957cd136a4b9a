"""Changes on their way to the shards. Each is checked in full before any shard sees a part."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rbpipe.arguments import Key, KeyLike
from rbpipe.integrations.ray.feed import ShardedFeed
from rbpipe.integrations.ray.shard import Piece
from rbpipe.integrations.ray.wire import to_array
from rbpipe.internals import (
    PADDING,
    Config,
    Leaves,
    Schema,
    Write,
    addressed_priorities,
    check_occupied,
    checked_write,
    choose_streams,
    row_ids,
)

# For each shard, its pieces, and for each of them which of the write's rows or streams it holds.
_Routes = dict[int, list[tuple[Piece, np.ndarray]]]


class ShardedWriter:
    def __init__(self, config: Config, feed: ShardedFeed) -> None:
        self._config, self._flat = config, config.storage.ndim == 1
        self.in_order = config.needs_episodes or bool(config.storage.share_next)
        self._feed, self._link, self._layout = feed, feed.link, feed.layout
        self._lock = feed.saver.lock
        self._writes, self._turn, self._last_shard = 0, 0, -1

    def take_up_after(self, rows: int) -> None:
        """Deal the next rows as the writer of that many would."""
        self._turn, self._last_shard = rows, -1

    def write(self, data: Any, time_dims: int, stream: Any, mask: Any) -> torch.Tensor:
        feed, total = self._feed, self._layout.streams
        self._link.check_usable()
        known = feed.schema()
        write = checked_write(self._config, known, total, data, time_dims, stream, mask)
        if not isinstance(write, Write):
            return torch.zeros(write, dtype=torch.int64)
        if known is None:
            feed.schema(write.schema)
            return self.write(data, time_dims, stream, mask)  # another writer may have won
        feed.gate.let_write(len(write.streams) * write.steps)
        with self._lock:
            return torch.from_numpy(self._route(write).reshape(write.shape))

    def _route(self, write: Write) -> np.ndarray:
        arrays = {key: to_array(column) for key, column in write.columns.items()}
        if self._flat:
            return self._send(self._deal(arrays, write.steps), (write.steps,))
        routes = self._by_stream(arrays, write.streams, write.steps)
        return self._send(routes, (len(write.streams), write.steps))

    def _deal(self, arrays: dict[Key, np.ndarray], count: int) -> _Routes:
        layout, rows, routes = self._layout, np.arange(count), _Routes()
        first = self._feed.lane() % layout.shards * layout.length  # writers begin apart
        shards = layout.deal(first + self._turn + rows, self.in_order)
        self._turn += count
        if self.in_order:
            runs = np.split(rows, np.flatnonzero(np.diff(shards)) + 1)
        else:
            runs = [rows[shards == shard] for shard in np.unique(shards)]
        for run in runs:
            shard = int(shards[run[0]])
            columns = arrays if len(runs) == 1 else {key: a[run] for key, a in arrays.items()}
            piece = Piece(columns, None, shard == self._last_shard or not self.in_order)
            routes.setdefault(shard, []).append((piece, run))
            self._last_shard = shard
        return routes

    def _by_stream(self, arrays: dict[Key, np.ndarray], streams: np.ndarray, count: int) -> _Routes:
        local, shards = np.divmod(streams, self._layout.shards)
        routes = _Routes()
        for shard in np.unique(shards).tolist():
            own = np.flatnonzero(shards == shard)
            rows = own[:, None] * count + np.arange(count)
            columns = {key: array[rows] for key, array in arrays.items()}
            routes[shard] = [(Piece(columns, local[own].tolist(), True), own)]
        return routes

    def _send(self, routes: _Routes, shape: tuple[int, ...]) -> np.ndarray:
        self._writes += 1
        head = self._link.identity, self._writes, self._feed.schema_text
        calls = {shard: (*head, [piece for piece, _ in own]) for shard, own in routes.items()}
        slots = np.empty(shape, np.int64)
        for shard, answers in self._link.ask("write", calls).items():
            for (_, places), found in zip(routes[shard], answers, strict=True):
                slots[places] = found
        return slots

    def _written(self) -> Schema:
        self._link.check_usable()
        if (schema := self._feed.schema()) is None:
            raise IndexError("The buffer has never held a row, so there is none to update.")
        return schema

    def _split(self, shards: np.ndarray) -> dict[int, np.ndarray]:
        return {s: shards == s for s in np.unique(shards).tolist() if s != PADDING}

    def update_priority(self, target: Any, priority: Any) -> None:
        self._config.check_prioritized()
        sampler = self._config.sampler
        rows, by_id, priorities = addressed_priorities(target, priority, self._written(), sampler)
        ids = rows if by_id else self._ids_in(rows)
        shares = self._split(self._layout.shards_of(ids)).items()
        calls = {s: (ids[own], priorities[own]) for s, own in shares}
        with self._lock:
            self._link.ask("update_priority", calls)

    def _ids_in(self, slots: np.ndarray) -> np.ndarray:
        shards, local = self._layout.local_slots(slots)
        shares = self._split(np.where(slots < 0, PADDING, shards))
        ids = np.full_like(slots, PADDING)
        found = self._link.ask("ids_in", {shard: (local[own],) for shard, own in shares.items()})
        for shard, own in shares.items():
            ids[own] = found[shard]
        check_occupied(slots, ids)
        return ids

    def update_rows(self, batch: Any, keys: KeyLike | Sequence[KeyLike]) -> int:
        schema = self._written()
        ids = row_ids(batch, schema.batch_dims(()))
        fields = schema.fields_under(keys, "update_rows")
        columns = schema.conform(Leaves.pick(batch, fields), ids.shape, fields)
        arrays, ids = {key: to_array(column) for key, column in columns.items()}, ids.ravel()
        calls = {
            shard: (ids[own], {key: array[own] for key, array in arrays.items()})
            for shard, own in self._split(self._layout.shards_of(ids)).items()
        }
        with self._lock:
            return sum(self._link.ask("update_rows", calls).values())

    def end_episodes(self, stream: Any) -> None:
        if stream is None:
            self._feed.saver.end_episodes()
            return
        if self._flat:
            raise ValueError("stream= needs a storage with ndim=2.")
        streams = choose_streams(self._layout.streams, stream)[1]
        local, shards = np.divmod(streams, self._layout.shards)
        calls = {shard: (local[own].tolist(),) for shard, own in self._split(shards).items()}
        self._link.ask("end_episodes", calls)

    def empty(self) -> None:
        with self._lock:
            dropped, replaced = max(status.era for status in self._link.survey())
            self._link.ask_all("empty", (max(dropped, self._link.era[0]) + 1, replaced))
            self.take_up_after(0)
