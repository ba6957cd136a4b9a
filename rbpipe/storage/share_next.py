"""``share_next``: a row's ``next`` values are read from the following row when they are equal.

When they are not (an episode's last step, a stream's newest row, or simply other values), they are
*spilled* to a pool of entries.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.kernels import share_next as kernels
from rbpipe.kernels.ring import FLOOR, HEAD, Ring
from rbpipe.rows.convert import addresses
from rbpipe.rows.episodes import END_FLAGS
from rbpipe.rows.schema import Columns, Schema
from rbpipe.storage.arena import Directory
from rbpipe.storage.columns.column import Column
from rbpipe.storage.timeline import Timeline

_NEVER_SHARED = (*END_FLAGS, "reward")


def twinned(schema: Schema) -> list[Key]:
    """The fields that are observed twice, the second time under ``"next"``."""

    def has_twin(key: Key) -> bool:
        field, twin = schema.fields[key], schema.fields.get(("next", *key))
        alike = twin is not None and twin.describe() == field.describe()
        return (
            alike
            and not (field.text or field.ragged)
            and key[0] != "next"
            and key[-1] not in _NEVER_SHARED
        )

    return list(filter(has_twin, schema.fields))


def twin_keys(schema: Schema, share_next: bool | Sequence[Key]) -> list[Key]:
    """The fields whose twin under ``"next"`` is not stored."""
    if isinstance(share_next, bool):
        keys = twinned(schema) if share_next else []
        lacking = ["any field"] if share_next and not keys else []
    else:
        keys = schema.fields_under(list(share_next), "share_next")
        lacking = [spell(key) for key in keys if key not in twinned(schema)]
    if lacking:
        raise ValueError(
            f"share_next finds no twin for {', '.join(lacking)}. It pairs a numeric field such as "
            "'observation' with ('next', 'observation') of the same type and shape; rewards and "
            "end flags are always stored."
        )
    return keys


def _equal(left: torch.Tensor, right: torch.Tensor) -> np.ndarray:
    """For each row of two contiguous columns, whether it has the same bytes in both."""
    rows, size = left.shape[0], left.shape[1:].numel() * left.itemsize
    is_equal = np.empty(rows, bool)
    kernels.mark_equal(addresses([left, right]), size, is_equal)
    return is_equal


class Twins:
    """The pool of spilled ``next`` values."""

    def __init__(self, directory: Directory, timeline: Timeline, schema: Schema, keys: list[Key]):
        self._directory, self._timeline, self.keys = directory, timeline, keys
        self._sizes = np.array([schema.fields[key].nbytes for key in keys], np.int64)
        self.offsets = dict(zip(keys, (np.cumsum(self._sizes) - self._sizes).tolist(), strict=True))
        directory.array("spill", (0, int(self._sizes.sum())), np.uint8)
        directory.array("spill_free", (1,), np.int64)
        self.links = directory.array("spill_links", timeline.edges.shape, np.int64)
        self._has_jumped = self.warned = False

    @property
    def pool(self) -> np.ndarray:
        return self._directory.arrays["spill"]

    @property
    def _free(self) -> np.ndarray:
        return self._directory.arrays["spill_free"]

    def _state(self) -> tuple[kernels.Pool, Ring]:
        return kernels.Pool(self.pool, self.links, self._free, self._sizes), self._timeline.ring

    def _pointers(self, columns: Columns, *prefix: str) -> np.ndarray:
        return addresses([columns[(*prefix, *key)] for key in self.keys])

    def encode(self, column: Column, columns: Columns, streams: np.ndarray | None) -> Columns:
        """A field and its twin as handles. Equal values must get the same, to be seen as shared."""
        key, twin = column.keys
        current, following = (columns[each].cpu().contiguous() for each in column.keys)
        later = column.encode(following).numpy()
        handles = np.zeros_like(later)
        handles[1:] = later[:-1] * _equal(current[1:], following[:-1])
        if streams is not None:
            sources = np.arange(0, len(later), len(later) // len(streams))
            newest = self._newest_handles(key, streams)
            handles[sources] = newest * _equal(current[sources], column.values(newest))
        if len(new := np.flatnonzero(handles == 0)):
            handles[new] = column.encode(current[new]).numpy()
        return {key: torch.from_numpy(handles), twin: torch.from_numpy(later)}

    def _newest_handles(self, key: Key, streams: np.ndarray) -> np.ndarray:
        """Of each stream's last ``next`` value, which is always spilled; 0 if it has none."""
        timeline, at, handles = self._timeline, self.offsets[key], np.zeros_like(streams)
        heads = timeline.clock[streams, HEAD]
        links = self.links[streams * timeline.cells + (heads - 1) % timeline.cells]
        has_one = (heads > timeline.clock[streams, FLOOR]) & (links > 0)
        handles[has_one] = self.pool[links[has_one] - 1, at : at + 8].view(np.int64)[:, 0]
        return handles

    def spill(self, columns: Columns, streams: np.ndarray, steps: int) -> None:
        """Before the rows are appended. If there is no memory for the pool, nothing changes."""
        following, spills = self._pointers(columns, "next"), np.zeros(len(streams) * steps, bool)
        spills[steps - 1 :: steps] = True
        kernels.mark_spills(self._sizes, self._pointers(columns), following, spills)
        size = len(self.pool)
        needed = min(size + np.count_nonzero(spills) - self._free.item(0), len(self.links))
        if needed > size:
            self._grow(max(needed, size + size // 4, size + 4))
        kernels.spill(*self._state(), following, streams, spills)

    def _grow(self, size: int) -> None:
        directory, old = self._directory, len(self.pool)
        pool = directory.allocate((size, self.pool.shape[1]), np.uint8, bulk=True)
        pool[:old] = self.pool
        free = directory.allocate((size + 1,), np.int64)
        unused = np.concatenate([np.arange(size - 1, old - 1, -1), self._free[1:][: self._free[0]]])
        free[0], free[1 : 1 + len(unused)] = len(unused), unused
        directory.replace(spill=pool, spill_free=free)

    def join(self, columns: Columns, streams: np.ndarray, steps: int) -> None:
        """After the rows are appended."""
        self._has_jumped |= kernels.join(*self._state(), self._pointers(columns), streams, steps)

    def warn_of_jumps(self) -> None:
        if self._has_jumped and not self.warned:
            self.warned = True
            warnings.warn(
                "share_next: a row's next values differ from the following row, though no episode "
                "ended. They are kept as written, which takes extra memory. If the environment "
                "was reset, set its end flags or call end_episodes(); if several environments "
                "write here, use ndim=2.",
                stacklevel=2,
            )

    def successors(self, cells: np.ndarray) -> np.ndarray:
        """Where each row's ``next`` values are: a cell, or ``~entry`` in the pool."""
        links, size = self.links[cells], self._timeline.cells
        return np.where(links, -links, cells + 1 - size * ((cells + 1) % size == 0))

    def clear(self) -> None:
        self.links[np.flatnonzero(self.links)] = 0
        self._free[:] = np.append(len(self.pool), np.arange(len(self.pool)))

    def repair(self) -> None:
        """Rebuild the free stack, reclaiming the entries of rows that are gone."""
        timeline, kept = self._timeline, np.zeros(len(self.links), bool)
        ids = timeline.ids_between(timeline.clock[:, FLOOR], timeline.clock[:, HEAD])
        kept[timeline.cells_of(ids)] = True
        self.links[~kept] = 0
        unused = np.setdiff1d(np.arange(len(self.pool)), self.links[self.links > 0] - 1)
        self._free[0], self._free[1 : 1 + len(unused)] = len(unused), unused
