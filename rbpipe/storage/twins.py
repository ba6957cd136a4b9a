"""``share_next``: a row's ``next`` values are read from the following row when they are equal.

When they are not (an episode's last step, a stream's newest row, or simply other values), they are
*spilled* to a pool of entries. ``links[cell]`` is the entry's number plus one, or 0 for none.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.episodes import END_FLAGS
from rbpipe.native import address_of, inlined, kernel, long_kernel, memcmp, memcpy
from rbpipe.schema import Columns, Schema
from rbpipe.storage.arena import Directory
from rbpipe.storage.columns import Column
from rbpipe.timeline import FLOOR, HEAD, Timeline, evict
from rbpipe.values import addresses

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
        keys = list(dict.fromkeys(schema.field(key, "share_next").key for key in share_next))
        lacking = [spell(key) for key in keys if key not in twinned(schema)]
    if lacking:
        raise ValueError(
            f"share_next finds no twin for {', '.join(lacking)}. It pairs a numeric field such as "
            "'observation' with ('next', 'observation') of the same type and shape; rewards and "
            "end flags are always stored."
        )
    return keys


@long_kernel
def _find_spills(
    sizes: np.ndarray,
    current: np.ndarray,
    following: np.ndarray,
    sources: np.ndarray,
    counts: np.ndarray,
    spills: np.ndarray,
) -> int:
    """Mark which of the columns' rows must spill, and count them."""
    total = 0
    for k, source in enumerate(sources):
        last = source + counts[k] - 1
        for row in range(source, last + 1):
            spilled = row == last
            for f in range(0 if spilled else len(sizes)):
                at = row * sizes[f]
                spilled |= memcmp(following[f] + at, current[f] + at + sizes[f], sizes[f]) != 0
            spills[row] = spilled
            total += spilled
    return total


@inlined
def _free(links: np.ndarray, free: np.ndarray, cell: int) -> None:
    entry, links[cell] = links[cell] - 1, 0
    free[0] += 1
    free[free[0]] = entry


@long_kernel
def _spill(
    pool: np.ndarray,
    links: np.ndarray,
    free: np.ndarray,
    sizes: np.ndarray,
    clock: np.ndarray,
    edges: np.ndarray,
    length: int,
    following: np.ndarray,
    streams: np.ndarray,
    sources: np.ndarray,
    counts: np.ndarray,
    spills: np.ndarray,
) -> None:
    """Link the cells that the rows are about to fill."""
    cells = len(links) // len(clock)
    for k, stream in enumerate(streams):
        evict(clock, edges, stream, counts[k], length)
        offset = clock[stream, HEAD] % cells
        for row in range(sources[k], sources[k] + counts[k]):
            cell = stream * cells + offset
            if links[cell]:
                _free(links, free, cell)
            if spills[row]:
                entry = free[free[0]]
                free[0] -= 1
                target = address_of(pool) + entry * pool.shape[1]
                for f in range(len(sizes)):
                    memcpy(target, following[f] + row * sizes[f], sizes[f])
                    target += sizes[f]
                links[cell] = entry + 1
            offset = offset + 1 if offset + 1 < cells else 0


@long_kernel
def _join(
    pool: np.ndarray,
    links: np.ndarray,
    free: np.ndarray,
    sizes: np.ndarray,
    clock: np.ndarray,
    edges: np.ndarray,
    current: np.ndarray,
    streams: np.ndarray,
    sources: np.ndarray,
    counts: np.ndarray,
    jumped: np.ndarray,
) -> None:
    """Let the row before each stream's new ones read from the first of them, if it is equal."""
    cells = len(links) // len(clock)
    for k, stream in enumerate(streams):
        start, head = clock[stream, HEAD] - counts[k], clock[stream, HEAD]
        first = max(start - 1, clock[stream, FLOOR])
        offset = first % cells
        cell = stream * cells + offset
        if first < start and links[cell]:
            held, equal = address_of(pool) + (links[cell] - 1) * pool.shape[1], True
            for f in range(len(sizes)):
                equal &= memcmp(held, current[f] + sources[k] * sizes[f], sizes[f]) == 0
                held += sizes[f]
            if equal:
                _free(links, free, cell)
        for _ in range(first + 1, head):
            spilled = links[stream * cells + offset] != 0
            offset = offset + 1 if offset + 1 < cells else 0
            if spilled and not edges[stream * cells + offset]:
                jumped[0] = True


@kernel
def _successors(links: np.ndarray, cells: np.ndarray, per_stream: int, found: np.ndarray) -> None:
    for i, cell in enumerate(cells):
        after = cell + 1 if (cell + 1) % per_stream else cell + 1 - per_stream
        found[i] = -links[cell] if links[cell] else after


@long_kernel
def _compare(left: int, right: int, size: int, equal: np.ndarray) -> None:
    for row in range(len(equal)):
        equal[row] = memcmp(left + row * size, right + row * size, size) == 0


def _equal(left: torch.Tensor, right: torch.Tensor) -> np.ndarray:
    """For each row of two contiguous columns, whether it has the same bytes in both."""
    equal = np.empty(len(left), bool)
    _compare(left.data_ptr(), right.data_ptr(), left.nbytes // max(len(left), 1), equal)
    return equal


class Twins:
    """The pool of spilled ``next`` values. ``free`` is a stack of entries, its height first."""

    def __init__(self, directory: Directory, timeline: Timeline, schema: Schema, keys: list[Key]):
        self._directory, self._timeline, self.keys = directory, timeline, keys
        self._sizes = np.array([schema.fields[key].nbytes for key in keys], np.int64)
        self.offsets = dict(zip(keys, (np.cumsum(self._sizes) - self._sizes).tolist(), strict=True))
        directory.array("spill", (0, int(self._sizes.sum())), np.uint8)
        directory.array("spill_free", (1,), np.int64)
        self.links = directory.array("spill_links", timeline.edges.shape, np.int64)
        self._jumped = np.zeros(1, bool)
        self.warned = False

    @property
    def pool(self) -> np.ndarray:
        return self._directory.arrays["spill"]

    @property
    def _free(self) -> np.ndarray:
        return self._directory.arrays["spill_free"]

    def _state(self) -> tuple[np.ndarray, ...]:
        timeline = self._timeline
        return self.pool, self.links, self._free, self._sizes, timeline.clock, timeline.edges

    def _pointers(self, columns: Columns, *prefix: str) -> np.ndarray:
        return addresses([columns[(*prefix, *key)] for key in self.keys])

    def encode(self, column: Column, columns: Columns, *going_on: np.ndarray) -> Columns:
        """A field and its twin as handles. Equal values must get the same, to be seen as shared."""
        key, twin = column.keys
        current, following = (columns[each].cpu() for each in column.keys)
        later = column.encode(following).numpy()
        handles = np.zeros_like(later)
        handles[1:] = later[:-1] * _equal(current[1:], following[:-1])
        if going_on:
            streams, sources = going_on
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

    def reserve(self, columns: Columns, sources: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Make the pool large enough for these rows, and return which of them spill."""
        pointers = self._pointers(columns), self._pointers(columns, "next")
        spills = np.empty(len(columns[self.keys[0]]), bool)
        short = _find_spills(self._sizes, *pointers, sources, counts, spills) - self._free[0]
        if short > 0:
            self._grow(len(self.pool) + max(int(short), len(self.pool) // 4, 4))
        return spills

    def spill(self, columns: Columns, spills: np.ndarray, *placed: np.ndarray) -> None:
        """Before the rows are appended. ``placed`` is their streams, sources and counts."""
        following = self._pointers(columns, "next")
        _spill(*self._state(), self._timeline.length, following, *placed, spills)

    def _grow(self, size: int) -> None:
        directory, old = self._directory, len(self.pool)
        pool = directory.allocate((size, self.pool.shape[1]), np.uint8, bulk=True)
        pool[:old] = self.pool
        free = directory.allocate((size + 1,), np.int64)
        unused = np.concatenate([np.arange(size - 1, old - 1, -1), self._free[1:][: self._free[0]]])
        free[0], free[1 : 1 + len(unused)] = len(unused), unused
        directory.replace(spill=pool, spill_free=free)

    def join(self, columns: Columns, *placed: np.ndarray) -> None:
        """After the rows are appended."""
        _join(*self._state(), self._pointers(columns), *placed, self._jumped)

    def warn_of_jumps(self) -> None:
        if self._jumped[0] and not self.warned:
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
        found = np.empty_like(cells)
        _successors(self.links, cells, self._timeline.cells, found)
        return found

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
