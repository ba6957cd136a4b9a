"""``share_next``: a row's ``next`` values are read from the following row when they are equal.

When they are not (an episode's last step, a stream's newest row, or simply other values), they are
*spilled* to a pool of entries. ``links[cell]`` is the entry's number plus one, or 0 for none.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from rbpipe.arguments import Key, spell
from rbpipe.episodes import END_FLAGS
from rbpipe.native import address_of, kernel, long_kernel, memcmp, memcpy
from rbpipe.schema import Columns, Schema
from rbpipe.storage.arena import Directory
from rbpipe.timeline import FLOOR, HEAD, Timeline

_NEVER_SHARED = (*END_FLAGS, "reward")


def twin_keys(schema: Schema, share_next: bool | Sequence[Key]) -> list[Key]:
    """The fields whose twin under ``"next"`` is not stored."""

    def has_twin(key: Key) -> bool:
        field, twin = schema.fields[key], schema.fields.get(("next", *key))
        alike = twin is not None and twin.describe() == field.describe()
        return alike and not field.text and key[0] != "next" and key[-1] not in _NEVER_SHARED

    if isinstance(share_next, bool):
        keys = [key for key in schema.fields if has_twin(key)] if share_next else []
        lacking = ["any field"] if share_next and not keys else []
    else:
        keys = list(dict.fromkeys(schema.field(key, "share_next").key for key in share_next))
        lacking = [spell(key) for key in keys if not has_twin(key)]
    if lacking:
        raise ValueError(
            f"share_next finds no twin for {', '.join(lacking)}. It pairs a numeric field such as "
            "'observation' with ('next', 'observation') of the same type and shape; rewards and "
            "end flags are always stored."
        )
    return keys


@long_kernel
def _find_spills(
    sizes: np.ndarray, current: np.ndarray, following: np.ndarray, sources: np.ndarray, count: int
) -> np.ndarray:
    spills = np.zeros((len(sources), count), np.bool_)
    spills[:, -1] = True
    for k, source in enumerate(sources):
        for i in range(count - 1):
            for f, size in enumerate(sizes):
                at = (source + i) * size
                if memcmp(following[f] + at, current[f] + at + size, size):
                    spills[k, i] = True
    return spills


@kernel
def _free(links: np.ndarray, free: np.ndarray, cell: int) -> None:
    if links[cell]:
        entry, links[cell] = links[cell] - 1, 0
        free[0] += 1
        free[free[0]] = entry


@long_kernel
def _spill(
    pool: np.ndarray,
    links: np.ndarray,
    free: np.ndarray,
    sizes: np.ndarray,
    following: np.ndarray,
    source: int,
    cells: np.ndarray,
    spills: np.ndarray,
) -> None:
    for i, cell in enumerate(cells):
        _free(links, free, cell)
        if spills[i]:
            entry = free[free[0]]
            free[0] -= 1
            target = address_of(pool) + entry * pool.shape[1]
            for f, size in enumerate(sizes):
                memcpy(target, following[f] + (source + i) * size, size)
                target += size
            links[cell] = entry + 1


@kernel
def _unspill_if_equal(
    pool: np.ndarray,
    links: np.ndarray,
    free: np.ndarray,
    sizes: np.ndarray,
    current: np.ndarray,
    source: int,
    cell: int,
) -> bool:
    if not links[cell]:
        return True
    held = address_of(pool) + (links[cell] - 1) * pool.shape[1]
    for f, size in enumerate(sizes):
        if memcmp(held, current[f] + source * size, size):
            return False
        held += size
    _free(links, free, cell)
    return True


@kernel
def _successors(links: np.ndarray, cells: np.ndarray, per_stream: int) -> np.ndarray:
    found = np.empty_like(cells)
    for i, cell in enumerate(cells):
        after = cell + 1 if (cell + 1) % per_stream else cell + 1 - per_stream
        found[i] = -links[cell] if links[cell] else after
    return found


class Twins:
    """The pool of spilled ``next`` values. ``free`` is a stack of entries, its height first."""

    def __init__(self, directory: Directory, timeline: Timeline, schema: Schema, keys: list[Key]):
        self._directory, self._timeline, self.keys = directory, timeline, keys
        self._sizes = np.array([schema.fields[key].nbytes for key in keys], np.int64)
        self.offsets = dict(zip(keys, (np.cumsum(self._sizes) - self._sizes).tolist(), strict=True))
        self.pool = directory.array("spill", (0, int(self._sizes.sum())), np.uint8)
        self._free = directory.array("spill_free", (1,), np.int64)
        self._links = directory.array("spill_links", timeline.edges.shape, np.int64)
        self.warned = False

    def _pointers(self, columns: Columns, *prefix: str) -> np.ndarray:
        return np.array([columns[(*prefix, *key)].data_ptr() for key in self.keys], np.int64)

    def prepare(self, columns: Columns, sources: np.ndarray, count: int) -> np.ndarray:
        """Which rows will spill, by stream. Makes room for them, the only step that can fail."""
        current, following = self._pointers(columns), self._pointers(columns, "next")
        spills = _find_spills(self._sizes, current, following, sources, count)
        short = int(spills.sum()) - int(self._free[0])
        if short > 0:
            self._grow(len(self.pool) + max(short, len(self.pool) // 4, 4))
        return spills

    def _grow(self, size: int) -> None:
        arena, old = self._directory.arena, len(self.pool)
        pool = arena.allocate((size, self.pool.shape[1]), np.uint8, bulk=True)
        pool[:old] = self.pool
        free = arena.allocate((size + 1,), np.int64)
        unused = np.concatenate([np.arange(size - 1, old - 1, -1), self._free[1:][: self._free[0]]])
        free[0], free[1 : 1 + len(unused)] = len(unused), unused
        self._directory.replace(spill=pool, spill_free=free)
        self.pool, self._free = pool, free

    def spill(self, columns: Columns, source: int, cells: np.ndarray, spills: np.ndarray) -> None:
        following = self._pointers(columns, "next")
        _spill(self.pool, self._links, self._free, self._sizes, following, source, cells, spills)

    def join(self, columns: Columns, source: int, stream: int, spills: np.ndarray) -> None:
        """After a commit: the row before the new ones may now read from the first of them."""
        timeline = self._timeline
        start = timeline.clock[stream, HEAD] - len(spills)
        cells = timeline.cells_of(timeline.ids_between(stream, start - 1, start + len(spills)))
        equal = start <= timeline.clock[stream, FLOOR] or _unspill_if_equal(
            self.pool,
            self._links,
            self._free,
            self._sizes,
            self._pointers(columns),
            source,
            cells[0],
        )
        if self.warned or (equal and len(spills) == 1):
            return
        if (np.append(not equal, spills[:-1]) & (timeline.edges[cells[1:]] == 0)).any():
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
        return _successors(self._links, cells, self._timeline.cells)

    def repair(self) -> None:
        """Rebuild the free stack, reclaiming the entries of rows that are gone."""
        timeline, kept = self._timeline, np.zeros(len(self._links), bool)
        for stream, (floor, head) in enumerate(timeline.clock[:, [FLOOR, HEAD]]):
            kept[timeline.cells_of(timeline.ids_between(stream, floor, head))] = True
        self._links[~kept] = 0
        unused = np.setdiff1d(np.arange(len(self.pool)), self._links[self._links > 0] - 1)
        self._free[0], self._free[1 : 1 + len(unused)] = len(unused), unused
