"""A buffer's state, and the one way in which it changes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rbpipe.arguments import Key
from rbpipe.atomic import Change, Result, atomically
from rbpipe.episodes import EpisodeRule
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.reader import ObjectReader, Reader
from rbpipe.sampling.samplers import PrioritizedSampler, Sampler
from rbpipe.sampling.views import FrameStack, NStep, View
from rbpipe.schema import Schema
from rbpipe.settings import Use, own
from rbpipe.state import forks
from rbpipe.state.limiter import RateLimiter, Waiters
from rbpipe.storage.arena import Arena, Directory
from rbpipe.storage.counters import DRAWN, FINISHED, LIVE, WRITTEN
from rbpipe.storage.kinds import Storage
from rbpipe.storage.shared import SharedArena
from rbpipe.storage.table import Table, describe
from rbpipe.storage.twins import twin_keys
from rbpipe.timeline import Geometry


class Parts(NamedTuple):
    """What works on one directory's arrays. It exists from the first write on."""

    table: Table
    planner: Planner
    reader: Reader  # for batches, with the views
    plain_reader: Reader  # for rows as they were written


class Contents:
    """The arena and its parts. Read them inside ``hold``, and alter them through ``change``."""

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
        self.nstep = next((view for view in views if isinstance(view, NStep)), None)
        self.view_names = list(map(repr, views))  # as first set, since n and gamma may be annealed
        self.is_blueprint = False  # whether the rows are in Ray's shards instead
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
        self.hold: Callable[..., Any] = self.lock.hold
        own(self, self.storage, self.sampler, self.limiter, *self.views)
        self.waiters: Waiters = Waiters(polls=self.arena.shared)
        # Batches that are planned but not yet handed out. Each must show the rows as they were.
        self.tickets: weakref.WeakSet[Any] = weakref.WeakSet()
        if isinstance(self.arena, SharedArena):
            self.arena.watch(self._reopen, self.repair)
        forks.watch(self)

    def _adopt(self, directory: Directory) -> None:
        rule = self.rule_for(Schema.from_json(directory.meta["schema"])).to_json()
        stored_rule, directory.meta["rule"] = directory.meta["rule"], rule
        parts = self.open(directory)
        if rule != stored_rule:
            parts.table.mark_all_edges()
        self.counters[WRITTEN] = len(parts.table.timeline)
        atomically(parts.planner.tune, self.window)
        atomically(self.publish, parts)

    @property
    def use(self) -> Use:
        if self.closed:
            return Use.NONE
        return Use.SHARDS if self.is_blueprint else Use.ROWS if self.current() else Use.BUFFER

    def setting_changed(self) -> None:
        def prepare(change: Change) -> None:
            if self.parts is None:
                self.view_names = list(map(repr, self.views))
            if not self.arena.is_copy:
                self.arena.announce(change)

        self.change(prepare)

    def current(self) -> Parts | None:
        return self.hold(getattr, self, "parts")

    @property
    def needs_episodes(self) -> bool:
        return self.sampler._slices is not None or bool(self.views)

    def rule_for(self, schema: Schema) -> EpisodeRule:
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

    def draft(self, change: Change, schema: Schema, streams: int) -> Parts:
        """New, empty parts, which nobody sees unless the change publishes them."""
        _check_combination(self.storage, self.sampler, self.views, in_use=True)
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
            Geometry(streams, length, length + history), schema, twins, self.rule_for(schema)
        )
        directory = Directory(self.arena, meta)
        change.afterwards(lambda: self.arena.discard(directory))
        parts = self.open(directory)
        atomically(parts.planner.tune, self.window)
        return parts

    def open(self, directory: Directory) -> Parts:
        table, slices = self.storage._table(directory), self.sampler._slices
        kind = ObjectReader if self.storage.holds_objects else Reader
        reader = kind(table, slices, self.views, self.decode)
        plain = kind(table, decode=self.decode) if self.needs_episodes else reader
        return Parts(table, Planner(table, self.sampler, self.nstep), reader, plain)

    def _reopen(self, directory: Directory) -> None:
        self.parts = self.open(directory)

    def publish(self, change: Change, parts: Parts) -> None:
        self.arena.publish(change, parts.table.directory)
        change.assign(self, parts=parts)

    def retune(self, window: int) -> None:
        """Reweigh the tree for another slice length or alpha. No result changes by it."""

        def prepare(change: Change, planner: Planner) -> None:
            self.arena.guard(change)
            planner.tune(change, window)

        assert self.parts is not None
        atomically(prepare, self.parts.planner)

    def held(self) -> int:
        """How many rows there are. The caller holds the lock."""
        return 0 if self.parts is None else len(self.parts.table.timeline)

    def __len__(self) -> int:
        return self.hold(self.held)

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

    def check_not_interrupting(self) -> None:
        """The interrupted call goes on afterwards, with what it has read of the old rows."""
        if self.lock.is_held_here():
            raise RuntimeError(
                "This signal handler has interrupted a call on the same buffer, so it cannot "
                "change the rows or priorities. It may save, finish or close the buffer. For "
                "anything else, set a flag in the handler and act on that in your loop."
            )

    def change(self, prepare: Callable[..., Result], *args: Any) -> Result:
        """Under the lock, take all the steps that ``prepare(change, *args)`` lists, or none."""
        return self.hold(atomically, self._waking, prepare, args)

    def _waking(self, change: Change, prepare: Callable[..., Result], args: Any) -> Result:
        result = prepare(change, *args)
        self.waiters.wake(change)
        return result

    def before_rows_change(self, change: Change, appending: int | None) -> None:
        """Let planned batches take their rows first: all, or those an append may overwrite."""
        if self.counters[DRAWN] and self.tickets:
            for ticket in list(self.tickets):
                ticket.protect(appending)
        self.announce_rows(change)

    def announce_rows(self, change: Change) -> None:
        self.arena.announce(change, to_rows=True)
        if self.counters[DRAWN]:
            change.put(self.counters, LIVE, 1)

    def repair(self) -> None:
        """Derive everything afresh from the rows, after a process was killed in a change."""
        if self.parts is not None:
            self.parts.table.repair()
            if self.parts.planner.tree is not None:
                atomically(self.parts.planner.tree.rebuild)

    def finish(self, change: Change) -> None:
        self.check_open()
        change.put(self.counters, FINISHED, 1)

    def close(self, change: Change) -> None:
        # Dropping the arena gives back this process's share of its memory and files.
        arena = Arena()
        arena.counters = list(self.counters)
        change.assign(self, closed=True, parts=None, arena=arena, counters=arena.counters)
        change.assign(self, lock=arena.lock, hold=arena.lock.hold)
        change.assign(self.storage, in_use=False)
        if isinstance(self.sampler, PrioritizedSampler):
            change.assign(self.sampler, **self.sampler.__getstate__())

    def after_fork(self) -> None:
        """In the child, which has none of the threads that planned or waited."""
        self.tickets, self.waiters = weakref.WeakSet(), Waiters(polls=self.arena.shared)

    def __getstate__(self) -> dict[str, Any]:
        local = ("parts", "lock", "hold", "counters", "tickets")
        state = {name: value for name, value in self.__dict__.items() if name not in local}
        if self.parts is not None and not self.arena.shared:
            state["directory"] = self.hold(self.parts.table.directory.__getstate__)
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


def _check_combination(
    storage: Storage, sampler: Sampler, views: Sequence[View], in_use: bool = False
) -> None:
    expected = (("storage", storage, Storage), ("sampler", sampler, Sampler))
    for name, value, kind in (*expected, *(("view", view, View) for view in views)):
        if not isinstance(value, kind):
            raise TypeError(f"The {name} must be an instance of one of rbpipe's, not {value!r}.")
    storage._check()
    sampler._check()
    if storage.in_use and not in_use:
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
