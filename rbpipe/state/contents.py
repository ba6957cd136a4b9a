"""A buffer's state, and the one way in which it changes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from rbpipe.arguments import Key
from rbpipe.episodes import EpisodeRule
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.reader import ObjectReader, Reader
from rbpipe.sampling.samplers import PrioritizedSampler, Sampler
from rbpipe.sampling.views import FrameStack, NStep, View
from rbpipe.schema import Schema
from rbpipe.state import forks
from rbpipe.state.limiter import RateLimiter, Waiters
from rbpipe.storage.arena import Directory
from rbpipe.storage.counters import DIRTY, DRAWN, LIVE, WRITTEN
from rbpipe.storage.kinds import Storage
from rbpipe.storage.shared import SharedArena
from rbpipe.storage.table import Table, describe
from rbpipe.storage.twins import twin_keys
from rbpipe.timeline import Geometry

Result = TypeVar("Result")


class Parts(NamedTuple):
    """What works on one directory's arrays. It exists from the first write on."""

    table: Table
    planner: Planner
    reader: Reader  # for batches, with the views
    plain_reader: Reader  # for rows as they were written


class Contents:
    """The arena and its parts. ``lock`` guards both, in every thread and process."""

    def __init__(
        self,
        storage: Storage,
        sampler: Sampler,
        views: Sequence[View],
        limiter: RateLimiter | None,
        decode: bool,
        batch_size: int | None,
    ) -> None:
        _check_combination(storage, sampler, views)
        self.storage, self.sampler, self.views, self.limiter = storage, sampler, views, limiter
        self.decode = decode
        self.window = sampler._slices._window(batch_size) if sampler._slices and batch_size else 1
        self.arena = storage._arena()
        self.closed = False
        if limiter is not None:
            limiter._check_capacity(storage.max_size)
        self._start()
        given = storage._contents(self.arena)
        self.read_only = given is not None
        if given is not None:
            self._adopt(given)
        if isinstance(sampler, PrioritizedSampler):
            sampler._attach(self.arena, fresh=True)
        storage.in_use = True

    def _start(self) -> None:
        self.parts: Parts | None = None
        self.lock, self.counters = self.arena.lock, self.arena.counters
        self.waiters: Waiters = Waiters(polls=self.arena.shared)
        # Batches that are planned but not yet handed out. Each must show the rows as they were.
        self.tickets: weakref.WeakSet[Any] = weakref.WeakSet()
        if isinstance(self.arena, SharedArena):
            self.arena.watch(self._reopen, self.repair)
        forks.watch(self)

    def _adopt(self, directory: Directory) -> None:
        rule = self._rule(Schema.from_json(directory.meta["schema"])).to_json()
        stored_rule, directory.meta["rule"] = directory.meta["rule"], rule
        parts = self.open(directory)
        if rule != stored_rule:
            for ids in parts.table.kept_ids():
                parts.table.mark_edges(ids)
        self.counters[WRITTEN] = len(parts.table.timeline)
        self.publish(parts)

    @property
    def needs_episodes(self) -> bool:
        return self.sampler._slices is not None or bool(self.views)

    def _rule(self, schema: Schema) -> EpisodeRule:
        if self.storage.device is not None and not self.needs_episodes:
            return EpisodeRule()  # reading the flags back would make every write wait for the GPU
        slices = self.sampler._slices
        keys = (slices.traj_key, slices.end_key) if slices else (None, None)
        rule = EpisodeRule.resolve(schema, *keys)
        if self.needs_episodes and not rule.keys:
            raise ValueError(
                "Slices and views need to know where episodes end, and the rows have no "
                "trajectory key or end flag. Write ('next', 'done') or 'episode' with each row, or "
                "name your own field with the slice sampler's traj_key= or end_key=."
            )
        return rule

    def draft(self, schema: Schema, streams: int) -> Parts:
        """New, empty parts. The buffer is unchanged until they are published."""
        length = self.storage.max_size // streams
        if not length:
            raise ValueError(f"max_size={self.storage.max_size} is less than {streams} streams.")
        if self.limiter is not None:
            self.limiter._check_capacity(length * streams)
        history = max(
            (view.n - 1 for view in self.views if isinstance(view, FrameStack)), default=0
        )
        twins: list[Key] = twin_keys(schema, self.storage.share_next)
        meta = describe(
            Geometry(streams, length, length + history), schema, twins, self._rule(schema)
        )
        directory = Directory(self.arena, meta)
        try:
            parts = self.open(directory)
        except BaseException:
            self.arena.discard(directory)
            raise
        return parts

    def open(self, directory: Directory) -> Parts:
        table, slices = self.storage._table(directory), self.sampler._slices
        lookahead = next((view.n for view in self.views if isinstance(view, NStep)), None)
        kind = ObjectReader if self.storage.holds_objects else Reader
        reader = kind(table, slices, self.views, self.decode)
        plain = kind(table, decode=self.decode) if self.needs_episodes else reader
        return Parts(table, Planner(table, self.sampler, lookahead), reader, plain)

    def _reopen(self, directory: Directory) -> None:
        self.parts = self.open(directory)

    def publish(self, parts: Parts) -> None:
        parts.planner.tune(self.window)
        self.arena.publish(parts.table.directory)
        self.parts = parts

    def retune(self, window: int) -> None:
        """Reweigh the tree for another slice length or alpha. No result changes by it."""
        assert self.parts is not None
        self.change(self.parts.planner.tune, window)

    def __len__(self) -> int:
        with self.lock:
            return 0 if self.parts is None else len(self.parts.table.timeline)

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("The buffer is closed. Use it before close(), or inside its `with`.")

    def check_writable(self) -> None:
        self.check_open()
        if self.read_only:
            raise RuntimeError(
                "This buffer is a read-only dataset. Copy its rows into another with "
                "other.extend(buffer[:]), or combine it with a live buffer in a Mixture."
            )

    def check_copy(self) -> None:
        if self.arena.stale:
            raise RuntimeError(
                "The buffer has changed since this process got its copy, which is now stale. "
                "Create the storage with shared=True, or use num_workers=0 with prefetch."
            )

    def check_disk_copy(self) -> None:
        """After a read: a copy of a memmap sees the original's new bytes, but not its timeline."""
        if self.arena.on_disk and self.arena.stale_rows:
            self.check_copy()

    def change(self, action: Callable[..., Result], *args: Any) -> Result:
        """Run ``action`` so that an interruption leaves a mark. The caller holds the lock."""
        counters = self.counters
        counters[DIRTY] = 1
        try:
            result = action(*args)
        except BaseException:
            self.repair()
            raise
        counters[DIRTY] = 0
        return result

    def before_rows_change(self, appending: int | None) -> None:
        """Let planned batches take their rows first: all, or those an append may overwrite."""
        counters = self.counters
        if counters[DRAWN]:
            counters[LIVE] = 1
            if self.tickets:
                for ticket in list(self.tickets):
                    ticket.protect(appending)
        self.arena.announce_change(to_rows=True)

    def repair(self) -> None:
        """Derive everything afresh from the rows, after a change that stopped part-way."""
        if self.parts is not None:
            self.parts.table.repair()
            if self.parts.planner.tree is not None:
                self.parts.planner.tree.rebuild()
        self.counters[DIRTY] = 0

    def close(self) -> None:
        with self.lock:
            self.closed, self.parts = True, None
            self.storage.in_use = False
            if isinstance(self.sampler, PrioritizedSampler):
                self.sampler.__dict__.update(self.sampler.__getstate__())
            # Dropping the arena gives back this process's share of its memory and files.
            counters = list(self.counters)
            self.arena = Storage._arena(self.storage)
            self.arena.counters = self.counters = counters
            self.lock = self.arena.lock
        self.waiters.wake()

    def after_fork(self) -> None:
        """In the child, which has none of the threads that planned or waited."""
        self.tickets, self.waiters = weakref.WeakSet(), Waiters(polls=self.arena.shared)

    def __getstate__(self) -> dict[str, Any]:
        local = ("parts", "lock", "counters", "tickets")
        state = {name: value for name, value in self.__dict__.items() if name not in local}
        if self.parts is not None and not self.arena.shared:
            with self.lock:
                state["directory"] = self.parts.table.directory.__getstate__()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("directory", None)
        self.__dict__.update(state)
        if isinstance(self.sampler, PrioritizedSampler):
            self.sampler._attach(self.arena, fresh=False)
        self._start()
        if saved is not None:
            directory = Directory(self.arena, {})
            directory.__dict__.update(saved)
            self._reopen(directory)


def _check_combination(storage: Storage, sampler: Sampler, views: Sequence[View]) -> None:
    expected = (("storage", storage, Storage), ("sampler", sampler, Sampler))
    for name, value, kind in (*expected, *(("view", view, View) for view in views)):
        if not isinstance(value, kind):
            raise TypeError(f"The {name} must be an instance of one of rbpipe's, not {value!r}.")
    if storage.in_use:
        raise ValueError("This storage serves another buffer. Create one for each.")
    if storage.holds_objects and (sampler._slices or views):
        raise ValueError(
            "Slices and views read fields of neighbouring rows, and ListStorage knows no fields. "
            "Use LazyTensorStorage, or store each whole episode as one row."
        )
    nsteps = sum(isinstance(view, NStep) for view in views)
    if nsteps > 1:
        raise ValueError("A buffer takes one NStep, since each would replace the reward.")
    if nsteps and sampler._slices:
        raise ValueError(
            "NStep does not go with slices: a slice already holds the following rewards, which "
            "would be counted twice. Drop one of the two."
        )
    capacity = sampler.max_capacity if isinstance(sampler, PrioritizedSampler) else None
    if capacity is not None and capacity < storage.max_size:
        raise ValueError(
            f"max_capacity={capacity} is less than max_size={storage.max_size}. Leave it out: the "
            "sampler takes its size from the storage."
        )
