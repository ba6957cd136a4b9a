"""How one buffer's streams, slots and row ids are divided among shards.

    stream = local stream * shards + shard      a flat storage counts as one stream a shard
    slot   = stream * length + offset           as in a single buffer
    row id = life << 48 | local id * shards + shard

A shard's *life* counts its restarts. A restarted shard uses local ids again, and the life keeps
an update that is meant for a lost row away from the new one.
"""

import copy
from typing import NamedTuple, Self

import numpy as np

from rbpipe.internals import PADDING, Storage

_LIFE_SHIFT = 48
_BLOCK = 256


class Layout(NamedTuple):
    shards: int
    streams: int
    length: int

    @classmethod
    def of(cls, storage: Storage, shards: int) -> Self:
        if storage.ndim == 2 and (storage.streams or 0) < shards:
            raise ValueError(
                "With ndim=2, each stream lives on one shard, so the storage must say streams=, "
                f"with at least one for each of the {shards} shards."
            )
        streams = storage.streams or shards
        if storage.max_size < streams:
            raise ValueError(f"max_size={storage.max_size} leaves a shard without a row.")
        return cls(shards, streams, storage.max_size // streams)

    @property
    def capacity(self) -> int:
        return self.streams * self.length

    def streams_on(self, shard: int) -> int:
        return len(range(shard, self.streams, self.shards))

    def storage_of(self, shard: int, whole: Storage) -> Storage:
        part = copy.copy(whole)
        part.max_size, part.in_use = self.streams_on(shard) * self.length, False
        part.streams = whole.streams and self.streams_on(shard)
        return part

    def global_slots(self, shard: int, slots: np.ndarray) -> np.ndarray:
        stream, offset = np.divmod(slots, self.length)
        found = (stream * self.shards + shard) * self.length + offset
        return np.where(slots == PADDING, PADDING, found)

    def local_slots(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's shard, and its number there."""
        stream, offset = np.divmod(slots, self.length)
        return stream % self.shards, stream // self.shards * self.length + offset

    def global_ids(self, shard: int, life: int, ids: np.ndarray) -> np.ndarray:
        return np.where(ids == PADDING, PADDING, (life << _LIFE_SHIFT) + ids * self.shards + shard)

    def shards_of(self, ids: np.ndarray) -> np.ndarray:
        return np.where(ids < 0, PADDING, ids % (1 << _LIFE_SHIFT) % self.shards)

    def local_ids(self, life: int, ids: np.ndarray) -> np.ndarray:
        """Rows of another life come back as padding, which every update skips."""
        lives, rest = np.divmod(ids, 1 << _LIFE_SHIFT)
        return np.where(lives == life, rest // self.shards, PADDING)

    def deal(self, turns: np.ndarray, in_order: bool) -> np.ndarray:
        """The shard for each of a writer's rows in a flat storage, by the count of rows before it.

        Every lap gives each shard ``length`` rows, so one writer's newest rows are those held.
        Rows whose order matters change shard as seldom as that allows.
        """
        block = self.length if in_order else min(_BLOCK, max(self.length // 8, 1))
        turns, rest = turns % self.capacity, self.length % block
        whole = (self.length - rest) * self.shards
        return np.where(turns < whole, turns // block % self.shards, (turns - whole) // (rest or 1))
