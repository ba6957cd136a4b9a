"""Where a store lives: its arena, its lock and its table, here and in other processes."""

import contextlib
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from rbpipe.sampling.briefing import Briefing
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.plans import empty_error
from rbpipe.schema import Schema
from rbpipe.state import forks
from rbpipe.state.lagging import LateUpdate
from rbpipe.state.limiter import Ledger, Waiters
from rbpipe.state.setup import Setup
from rbpipe.storage import kinds
from rbpipe.storage.arena import Arena, Directory
from rbpipe.storage.counters import DIRTY, SAVER, WRITTEN
from rbpipe.storage.shared import SharedArena
from rbpipe.storage.table import Table
from rbpipe.system import this_process

_OF_ONE_PROCESS = (
    *("table", "planner", "ledger", "tickets", "waiters", "late_updates"),
    *("hold", "is_held_here", "_counters"),
)


class UnsavedRows(Protocol):
    """What a running save has yet to read."""

    def keep(self, planner: Planner, ids: np.ndarray | None) -> None: ...

    def keep_priorities(self, planner: Planner, slots: np.ndarray) -> None: ...


class Mutation:
    """Surrounds changes that belong together, and no user's code.

    If a kill or an exception splits them, all that follows from the rows is derived afresh.
    """

    __slots__ = ("_counters", "_repair")

    def __init__(self, counters: Any, repair: Callable[[], None]) -> None:
        self._counters, self._repair = counters, repair

    def __enter__(self) -> None:
        self._counters[DIRTY] = 1

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is not None:
            self._repair()
        self._counters[DIRTY] = 0


class Housing:
    """Read it inside ``hold``. ``table`` and ``planner`` exist from the first write on."""

    unsaved: UnsavedRows  # given by whoever saves the store

    def __init__(self, setup: Setup, batch_size: int | None) -> None:
        if setup.storage.in_use:
            raise ValueError("This storage serves another buffer. Create one for each.")
        self.setup, self.window, self.closed = setup, setup.window(batch_size), False
        self.identity = uuid.uuid4().int  # locks are taken in this order, in every process
        self.briefing = Briefing(setup.sampler)
        self.views_changed = False
        self.latest_ids: np.ndarray | None = None  # of the batch that was planned last
        self._arena = kinds.new_arena(setup.storage)
        self.shared, self.on_disk = self._arena.shared, self._arena.on_disk
        self._start()
        given = kinds.given_rows(setup.storage, self._arena)
        self.read_only = given is not None
        if given is not None:
            self._adopt(given)
        if setup.prioritized:
            setup.prioritized.exponents.attach(self._arena, fresh=True)
        setup.storage.in_use = True

    def _start(self) -> None:
        self.table: Table | None = None
        self.planner: Planner | None = None
        self.hold: Callable[..., Any] = self._arena.lock.hold
        self.is_held_here, self._counters = self._arena.lock.is_held_here, self._arena.counters
        self.ledger = Ledger(self.setup.limiter, self._counters) if self.setup.limiter else None
        self._forget_threads()
        if isinstance(self._arena, SharedArena):
            self._arena.watch(self._reopen, self._repair)
        forks.watch(self)

    def before_fork(self) -> Callable[[bool], None]:
        """Returns what to call after the fork, with whether that is in the child."""
        arena = self._arena
        arena.before_fork()

        def after_fork(in_child: bool) -> None:
            arena.after_fork(in_child)
            if in_child:
                self._forget_threads()

        return after_fork

    def _forget_threads(self) -> None:
        self.late_updates: tuple[LateUpdate, ...] = ()  # oldest first
        self.waiters = Waiters(polls=self.shared)
        # Batches that are planned but not yet handed out. Each must show the rows as they were.
        self.tickets: weakref.WeakSet[Any] = weakref.WeakSet()

    # Tables

    def _open(self, directory: Directory) -> Planner:
        setup = self.setup
        table = kinds.open_table(setup.storage, directory)
        return Planner(table, setup.sampler, setup.views, setup.decodes, setup.token_budget)

    def _reopen(self, directory: Directory) -> None:
        """This must not fail on a view whose settings are changing one by one."""
        planner = self._open(directory)
        self.planner, self.table = planner, planner.table

    def _adopt(self, directory: Directory) -> None:
        if self.setup.dtypes:
            raise ValueError("A dataset's types are fixed. Convert them in a transform.")
        rule = self.setup.rule_for(Schema.from_json(directory.meta["schema"])).to_json()
        stored_rule, directory.meta["rule"] = directory.meta["rule"], rule
        planner = self._open(directory)
        if rule != stored_rule:
            planner.table.mark_all_edges()
        self._counters[WRITTEN] = len(planner.table.timeline)
        planner.tune(self.window)
        self.publisher(planner)()

    @contextlib.contextmanager
    def draft(self, schema: Schema, streams: int) -> Iterator[Planner]:
        """Over a new, empty table, which is discarded unless the block publishes it."""
        # A load may bring back a view's earlier settings, which read further back than its present.
        history = self.table.timeline.history if self.table else 0
        directory = Directory(self._arena, self.setup.lay_out(schema, streams, history))
        try:
            planner = self._open(directory)
            planner.tune(self.window)
            yield planner
        finally:
            self._arena.discard(directory)

    def publisher(self, planner: Planner) -> Callable[[], None]:
        """A call that cannot fail, and makes this draft the store's table."""
        planner.draw  # noqa: B018  # building it checks the views against the rows
        publish_directory = self._arena.publisher(planner.table.directory)

        def publish() -> None:
            publish_directory()
            self.planner, self.table = planner, planner.table

        return publish

    def lay_out(self, schema: Schema, streams: int) -> None:
        """Fix the schema ahead of the first write."""

        def lay_out() -> None:
            with self.draft(schema, streams) as planner:
                self.publisher(planner)()

        self.hold(lay_out)

    def move_rows(self, device: torch.device) -> None:
        """From one accelerator to another."""

        def move() -> None:
            if (table := self.table) is not None and table.device not in (None, device):
                table.take_turn()
                table.directory.replace(device_records=table.records.to(device))
                self._reopen(table.directory)

        self.hold(move)

    def mutation(self) -> Mutation:
        return Mutation(self._counters, self._repair)

    def _repair(self) -> None:
        """Derive everything afresh from the rows, after a change was cut short."""
        if self.planner is not None:
            self.planner.table.repair()
            if self.planner.tree is not None:
                self.planner.tree.rebuild()

    # Reading

    def held(self) -> int:
        return 0 if self.table is None else len(self.table.timeline)

    def hold_within(self, seconds: float, action: Callable[[], Any]) -> Any:
        """Like ``hold``; or None, if another thread or process has the lock for that long."""
        return self._arena.lock.hold_within(seconds, action)

    def keep_for_save(self, ids: np.ndarray | None) -> None:
        """These rows are about to change or leave; with None, all rows and priorities."""
        if self._counters[SAVER] and self.planner is not None:
            self.unsaved.keep(self.planner, ids)

    def keep_priorities_for_save(self, ids: np.ndarray) -> None:
        """Those in the slots of these rows are about to change."""
        if self._counters[SAVER] and self.planner is not None and self.planner.tree is not None:
            self.unsaved.keep_priorities(self.planner, self.planner.table.timeline.slots_of(ids))

    def current(self) -> Planner | None:
        """For a caller without the lock. Another process may have written first."""
        return self.planner if not self.shared else self.hold(getattr, self, "planner")

    def laid_out(self) -> Planner:
        if self.planner is None:
            self.check_open()
            raise empty_error()
        return self.planner

    # Refusals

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
        if self._arena.stale:
            raise RuntimeError(
                "The buffer has changed since this process got its copy, which is now stale. "
                "Create the storage with shared=True, or use num_workers=0 with prefetch."
            )

    def check_disk_copy(self) -> None:
        """After a read: a copy of a memmap sees the original's new bytes, but not its timeline."""
        if self.on_disk and self._arena.stale_rows:
            self.check_copy()

    def check_not_interrupting(self) -> None:
        """The interrupted call goes on afterwards, with what it has read of the old rows."""
        if self.is_held_here():
            raise RuntimeError(
                "A sampler, a view or a rule is running inside a call on this buffer, so it cannot "
                "change or save it. Set a flag, and act on that in your loop."
            )

    # Ending, and copies in other processes

    def close(self) -> None:
        self.hold(self._close)

    def _close(self) -> None:
        if self._counters[SAVER] == this_process():
            self.keep_for_save(None)
        if self.setup.prioritized:
            self.setup.prioritized.exponents.detach()
        # Dropping the arena gives back this process's share of its memory and files.
        self._arena, limiter = Arena(), self.setup.limiter
        self._arena.counters = self._counters = list(self._counters)
        self.hold, self.is_held_here = self._arena.lock.hold, self._arena.lock.is_held_here
        self.ledger = Ledger(limiter, self._counters) if limiter else None
        self.closed, self.table, self.planner = True, None, None
        self.setup.storage.in_use = False
        self.waiters.wake()

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value for name, value in self.__dict__.items() if name not in _OF_ONE_PROCESS
        }
        if self.table is not None and not self.shared:
            state["late"] = [update.arguments() for update in self.late_updates]
            state["directory"] = self.hold(self.table.directory.__getstate__)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved, late = state.pop("directory", None), state.pop("late", ())
        self.__dict__.update(state)
        if self.setup.prioritized:
            self.setup.prioritized.exponents.attach(self._arena, fresh=False)
        self._start()
        self.late_updates = tuple(LateUpdate.of(*update) for update in late)
        if saved is not None:
            directory = Directory(self._arena, {})
            directory.__dict__.update(saved)
            self._reopen(directory)
