"""A buffer's state under its one lock, and every change to it."""

import contextlib
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from multiprocessing import context
from operator import call
from typing import Any, TypeVar

import numpy as np
import torch

from rbpipe.kernels.compiling import bound
from rbpipe.kernels.counters import (
    ALPHA,
    BETA,
    DRAWN,
    ERA,
    FINISHED,
    LIVE,
    LOADS,
    POLICY_VERSION,
    ROW_VERSION,
    SAMPLED,
    SAVER,
    WRITTEN,
)
from rbpipe.kernels.retention import UPDATED
from rbpipe.kernels.ring import HEAD
from rbpipe.kernels.writing import count_write
from rbpipe.lock import Locks
from rbpipe.retention.book import BATCH_SIZE, SEED
from rbpipe.retention.leases import EVERY_LEASE, Claim
from rbpipe.rows.schema import Columns, Schema, some_rows
from rbpipe.sampling.hooks import Hooks
from rbpipe.sampling.plans import Lapsed, empty_error
from rbpipe.settings import Settable, Use, can_anneal, own
from rbpipe.storage import storages
from rbpipe.storage.arena import Arena, Directory, Mutation
from rbpipe.storage.table import Table, Values
from rbpipe.store import forks
from rbpipe.store.config import Config
from rbpipe.store.indexing import check_occupied
from rbpipe.store.limiter import BufferFinished, Ledger, Waiters, timeout_of
from rbpipe.store.planner import Planner
from rbpipe.store.priority_lag import LateUpdate
from rbpipe.store.watchers import Watchers
from rbpipe.store.writes import Write, choose_streams, in_order_of_time
from rbpipe.system import check_interpreter, this_process
from rbpipe.threads import Patience
from rbpipe.views.view import View

Result = TypeVar("Result")
_PICKLED = (
    *("config", "window", "closed", "identity", "hooks", "views_changed", "latest_ids", "lags"),
    *("arena", "shared", "read_only", "_seed", "_batch_size"),
)


class LaidOutMeanwhile(Exception):
    """Another writer or a load has replaced the table that a write was checked against."""


class Store:
    """Read it under ``lock``. It has a ``planner``, with a table, from the first write on.

    Each change waits, then does what can fail, then tells the ``watchers``, and then
    mutates. So it is made whole or not at all.
    """

    def __init__(self, config: Config, batch_size: int | None, seed: int) -> None:
        storage, sampler = config.storage, config.prioritized
        check_interpreter()
        if storage.in_use:
            raise ValueError("This storage serves another buffer. Create one for each.")
        if sampler and not isinstance(sampler.exponents, list):
            raise ValueError("This sampler serves another buffer. Create one for each.")
        self.config, self.window, self.closed = config, config.window(batch_size), False
        self._seed, self._batch_size = seed, batch_size or config.policy.size
        self.identity = uuid.uuid4().int  # locks are taken in this order, in every process
        self.hooks, self.views_changed = Hooks(config.sampler), False
        self.latest_ids: np.ndarray | None = None  # of the batch that was planned last
        self.lags: dict[str, float] = {}  # of the one that was handed out last
        given = storages.given_rows(storage, arena := storages.new_arena(storage))
        self.shared, self.read_only = arena.shared, given is not None
        self._start(arena)
        if given is not None:
            self._adopt(given)
        self._share_exponents(fresh=True)
        storage.in_use = True

    def _start(self, arena: Arena) -> None:
        self.waiters = Waiters(polls=self.shared or arena.copies.is_copy)
        self.late_updates: tuple[LateUpdate, ...] = ()  # oldest first
        self._move_into(arena)
        self._switch_to(None)
        forks.watch(self)
        own(self, *self.config.settables)

    def _move_into(self, arena: Arena) -> None:
        self.arena, self.lock, self.counters = arena, arena.lock, arena.counters
        self.mutation, self.watchers = Mutation(arena), Watchers(arena, self.waiters)
        self.ledger = Ledger(self.config.limiter, self.counters) if self.config.limiter else None
        arena.watch(self._reopen, self._repair)

    def _share_exponents(self, fresh: bool) -> None:
        if sampler := self.config.prioritized:
            shared = memoryview(self.counters).cast("B").cast("d")[ALPHA : BETA + 1]
            if fresh:
                shared[0], shared[1] = sampler.exponents
            sampler.exponents = shared

    # Tables

    def _open(self, directory: Directory) -> Planner:
        return Planner(
            storages.open_table(self.config.storage, directory), self.config, self.waiters.wake
        )

    def _reopen(self, directory: Directory) -> None:
        self._switch_to(self._open(directory))

    def _switch_to(self, planner: Planner | None) -> None:
        self.watchers.new_table()
        self._unwatched: tuple[Table, Any, Any] | None = None
        self.table = planner.table if planner else None
        self.keeper = planner.keeper if planner else None
        self.planner = planner

    def _adopt(self, directory: Directory) -> None:
        if self.config.dtypes:
            raise ValueError("A dataset's types are fixed. Convert them in a transform.")
        if self.config.policy.applies:
            raise ValueError(
                "A dataset's rows never leave, so it takes no queue, groups or retention. Copy "
                "them into a buffer that does, with buffer.extend(dataset[:])."
            )
        rule = self.config.rule_for(Schema.from_json(directory.meta["schema"])).to_json()
        stored_rule, directory.meta["rule"] = directory.meta["rule"], rule
        planner = self._open(directory)
        if rule != stored_rule:
            planner.table.mark_all_edges()
        self.counters[WRITTEN] = len(planner.table.timeline)
        planner.tune(self.window)
        self.publisher(planner)()

    @contextlib.contextmanager
    def draft(self, schema: Schema, streams: int) -> Iterator[Planner]:
        """Over a new, empty table, which is discarded unless the block publishes it."""
        # A load may bring back a view's earlier settings, which read further back than its present.
        history = self.table.timeline.history if self.table else 0
        directory = Directory(self.arena, self.config.lay_out(schema, streams, history))
        try:
            planner = self._open(directory)
            planner.tune(self.window)
            if planner.keeper is not None:
                planner.keeper.book.tally[[SEED, BATCH_SIZE]] = self._seed, self._batch_size
            yield planner
        finally:
            self.arena.discard(directory)

    def publisher(self, planner: Planner) -> Callable[[], None]:
        """A call that cannot fail, and makes this draft the store's table."""
        planner.reader  # noqa: B018  # building it checks the views against the rows
        publish_directory = self.arena.publisher(planner.table.directory)

        def publish() -> None:
            publish_directory()
            self._switch_to(planner)

        return publish

    def move_rows(self, device: torch.device) -> None:
        """From one accelerator to another."""
        with self.lock:
            if (table := self.table) is not None and table.device not in (None, device):
                table.take_turn()
                table.directory.replace(device_records=table.records.to(device))
                self._reopen(table.directory)

    def _repair(self) -> None:
        if self.planner is not None:
            self.planner.repair()

    # Reading

    def current(self) -> Planner | None:
        """For a caller without the lock. Another process may have written first."""
        with self.lock if self.shared else contextlib.nullcontext():
            return self.planner

    def laid_out(self) -> Planner:
        if self.planner is None:
            self.check_open()
            raise empty_error()
        return self.planner

    def held(self) -> int:
        return 0 if self.table is None else len(self.table.timeline)

    def totals(self) -> tuple[int, int]:
        """Rows written, and rows handed out."""
        return self.counters[WRITTEN], self.counters[SAMPLED]

    # Refusals and waits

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

    def check_not_interrupting(self) -> None:
        """The interrupted call goes on afterwards, with what it has read of the old rows."""
        if self.lock.is_held_here():
            raise RuntimeError(
                "A sampler, a view or a rule is running inside a call on this buffer, so it cannot "
                "change or save it. Set a flag, and act on that in your loop."
            )

    def check_owner(self) -> None:
        if self.arena.copies.is_copy:
            self.arena.copies.take_over(self.arena.on_disk)

    def wait(
        self, attempt: Callable[[], Result | None], patience: Patience | None = None, what: Any = ""
    ) -> Result:
        """Call ``attempt`` under the lock, and again after each change while it returns None."""

        def locked() -> Result | None:
            with self.lock:
                if (result := attempt()) is None:
                    self.watchers.watch_appends()
                return result

        timeout = timeout_of(patience.timeout, self.config.limiter) if patience else None
        return self.waiters.wait(locked, patience or Patience(), timeout, what)

    def _awaited_by_writers(self) -> str:
        causes = {
            f"room in the queue, which holds {self.held()} rows": self.config.policy.is_queue,
            "the rate limiter to allow a write": self.ledger,
            "a save to read the rows that it replaces": self.counters[SAVER],
        }
        awaited = " or for ".join(cause for cause, applies in causes.items() if applies)
        return f"{awaited or 'the lock of the buffer'}; nothing was written"

    # Writing

    def append_unwatched(
        self, table: Table, values: Values, streams: np.ndarray, steps: int, waits: bool = True
    ) -> np.ndarray | None:
        """``append`` for packed rows; or None, unless they come before the watchers' horizon.

        Without ``waits``, also None if the lock is not free.
        """
        if (kernels := self._unwatched) is None or self.lock.is_held_here():
            return None
        own_table, count, admit = kernels
        slots = np.empty(rows := len(streams) * steps, np.int64)
        calls: Any = (count, rows), table.appending(values, streams, steps, slots)
        if admit is not None:
            calls += ((admit, streams),)
        if table is not own_table:
            return None
        if waits:
            return slots if self.lock.call_all(calls) else None
        return slots if self.lock.attempt(lambda: all(starmap(call, calls))) else None

    def append(self, write: Write, patience: Patience) -> np.ndarray:
        """Store all of the rows or none, and return their slots."""
        self.check_not_interrupting()
        return self.wait(
            lambda: self._try_append(write, patience), patience, self._awaited_by_writers
        )

    def _try_append(self, write: Write, patience: Patience) -> np.ndarray | None:
        """None if it must wait."""
        if self.closed or self.read_only or self.counters[FINISHED]:
            self.check_writable()
            raise BufferFinished(
                "finish() was called, so the buffer takes no more rows. A checkpoint keeps that: "
                "to go on writing after a load, save before finish()."
            )
        self.check_owner()
        rows = len(write.streams) * write.steps
        if self.ledger is not None and not self.ledger.may_write(self.held(), rows):
            return None
        if self.planner is None:
            with self.draft(write.schema, write.total_streams) as planner:
                if (slots := self._append_to(planner, write, patience)) is not None:
                    self.publisher(planner)()
        else:
            self._check_layout(write, self.planner.table)
            slots = self._append_to(self.planner, write, patience)
        if slots is None:
            return None
        self.counters[WRITTEN] += rows
        self._tidy_up()
        is_quick = write.packed is not None and not self.ledger
        if is_quick and self.watchers.stop_watching_appends() and self._unwatched is None:
            self._bind_kernels(self.laid_out())
        return slots.reshape(write.shape)

    def _check_layout(self, write: Write, table: Table) -> None:
        has_streams = self.config.storage.ndim == 2
        if write.schema is not table.schema and (
            write.schema.differences(table.schema)
            or (has_streams and write.total_streams != table.timeline.streams)
        ):
            raise LaidOutMeanwhile

    def _append_to(self, planner: Planner, write: Write, patience: Patience) -> np.ndarray | None:
        table, tree, keeper, rows = (
            planner.table,
            planner.tree,
            planner.keeper,
            len(write.streams) * write.steps,
        )
        timeline, turns, verdict = table.timeline, None, None
        if self.config.needs_episodes:
            write, turns = in_order_of_time(write, table)
        if keeper is not None and (verdict := keeper.admission.judge(write.columns, rows)) is None:
            return None
        if verdict is not None and self.config.policy.is_unordered:
            write = write if len(verdict.staying) == rows else write.of_rows(verdict.staying)
            write = write._replace(streams=timeline.slots_of(verdict.ids), steps=1)
        streams, steps = write.streams, write.steps
        if self.counters[SAVER] and self.watchers.must_wait_for_save(
            table, timeline.next_cells(streams, steps)
        ):
            return None
        columns = table.encode(write.columns, streams) if write.columns and len(streams) else {}
        patience.take_effect()

        if verdict is not None:
            self.watchers.copy_out(verdict.leaving)
        self.watchers.before_append(table, rows)

        with self.mutation:
            if keeper is not None and verdict is not None:
                keeper.admission.make_room(verdict, write.cuts)
            if turns is not None:
                timeline.restart(streams, timeline.clock[streams, HEAD] + turns)
            slots = np.empty(len(streams) * steps, np.int64)
            if write.packed is not None:
                call(*table.appending(write.packed, streams, steps, slots))
            elif len(streams):
                slots = table.append(columns, streams, steps, write.cuts)
            if tree is not None:
                tree.admit(streams)
                if write.priorities is not None:
                    tree.update(timeline.ids_in(slots), write.priorities)
            if keeper is not None and verdict is not None:
                slots = keeper.admission.note(verdict, slots)
        return slots if turns is None else np.sort(slots.reshape(-1, steps))

    def _bind_kernels(self, planner: Planner) -> None:
        counts = np.frombuffer(self.counters, np.int64), self.watchers.horizon
        table, admit = planner.table, planner.tree and planner.tree.admit
        self._unwatched = table, bound(count_write, counts, 0), admit

    def _tidy_up(self, sweep_all: bool = False) -> None:
        if (table := self.table) is None:
            return
        if self.keeper is not None and not self.config.policy.is_unordered:
            self.drop_expired()  # a ring stores a stale row first
        # A save may need the values of rows that have left.
        if table.columns and not self.watchers.is_saving():
            # The write is stored, so it must not seem to fail. A later one sweeps again.
            with contextlib.suppress(OSError, MemoryError):
                table.sweep(sweep_all)
        if table.twins is not None:
            table.twins.warn_of_jumps()

    def update_rows(self, ids: np.ndarray, columns: Columns) -> int:
        """Overwrite fields of those rows that are still held. For a repeat, the last wins."""
        self.check_not_interrupting()
        last = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]
        return self.wait(lambda: self._try_update(ids[last], columns, last))

    def _try_update(self, ids: np.ndarray, columns: Columns, rows: np.ndarray) -> int | None:
        planner = self.laid_out()
        table, timeline, keeper = planner.table, planner.table.timeline, planner.keeper
        self.check_owner()
        planner.check_updatable(list(columns))
        is_held, moves_ends = timeline.holds(ids), not columns.keys().isdisjoint(table.rule.keys)
        if not is_held.any():
            return 0
        ids, columns = ids[is_held], some_rows(columns, rows[is_held])
        # A new end flag also changes the edge of the row after.
        changing = np.append(ids, ids + timeline.streams) if moves_ends else ids
        if self.counters[SAVER] and self.watchers.must_wait_for_save(
            table, timeline.cells_of(changing)
        ):
            return None
        if keeper is not None:
            keeper.admission.check_update(ids, columns)
        encoded = table.encode(columns)

        if not self.config.policy.counts_uses:  # such batches are planned again
            self.watchers.copy_out(ids, timeline.cells_of(ids))
        self.watchers.announce()

        with self.mutation:
            if keeper is not None:
                keeper.book.put(UPDATED, ids, self.counters[ROW_VERSION])
            table.update(ids, encoded)
            if planner.tree is not None and moves_ends:
                planner.tree.weigh_around(ids)
        self._tidy_up()
        return len(ids)

    def set_priorities(self, rows: np.ndarray, by_id: bool, priorities: np.ndarray) -> None:
        """The caller holds the lock."""
        planner = self.planner or self.laid_out()
        ids = rows if by_id else planner.table.timeline.ids_in(rows)
        if not by_id:
            check_occupied(rows, ids)
        assert planner.tree is not None
        self.check_owner()
        self.arena.copies.announce(to_rows=False)
        with self.mutation:
            planner.tree.update(ids, priorities)

    def end_episodes(self, stream: Any = None) -> None:
        with self.lock:
            if self.table is not None:
                timeline = self.table.timeline
                streams = (
                    slice(None) if stream is None else choose_streams(timeline.streams, stream)[1]
                )
                timeline.end_episodes(streams)

    def set_version(self, version: int) -> None:
        self.check_open()
        self.check_not_interrupting()
        with self.lock:
            if version < (now := self.counters[POLICY_VERSION]):
                raise ValueError(
                    f"buffer.version cannot go back from {now} to {version}, since stale rows are "
                    "gone for good. After a resume, go on from the buffer's own version."
                )
            self.check_owner()
            self.counters[POLICY_VERSION] = version
            self.drop_expired()

    def set_live(self, is_live: bool) -> None:
        """Training begins. Unless it is live, it counts as a fixed dataset until it is written."""
        with self.lock:
            self.counters[DRAWN], self.counters[LIVE] = 1, is_live and not self.read_only

    def drop_expired(self) -> None:
        if self.keeper and len(ids := self.keeper.book.expired(self.counters[POLICY_VERSION])):
            if not self.config.policy.is_unordered:  # fresh rows go too, if they lie before those
                self.watchers.copy_out(self.keeper.book.with_rows_before(ids))
            self.watchers.announce()
            with self.mutation:
                self.keeper.book.drop(ids, self.config.policy.last_version)

    def empty(self) -> None:
        self.check_writable()
        with between_saves([self]):
            self.check_owner()
            if self.planner is not None:
                self.watchers.announce()
                with self.mutation:
                    self.counters[ERA] += 1  # planned batches are dropped too
                    self.planner.clear()
                self._tidy_up(sweep_all=True)

    def finish(self) -> None:
        with self.lock:
            self.check_open()
            self.check_owner()
            self.watchers.watch_appends()
            self.counters[FINISHED] = 1
            self.waiters.wake()

    # Sampling

    def tune(self, window: int) -> None:
        """Reweigh the tree, if need be, for this slice length and alpha. It changes no result."""
        if self.planner is not None and not self.planner.is_tuned(window):
            with self.mutation:
                self.planner.tune(window)

    def brief_sampler(self) -> None:
        if self.planner is not None:
            self.hooks.catch_up(self.planner.table, self.planner.rows, self.counters[LOADS])

    def may_sample(self, rows: int) -> bool:
        """A finished queue gives all that it has."""
        if self.ledger is None or (self.config.policy.is_queue and self.counters[FINISHED]):
            return True
        return self.ledger.may_sample(self.held(), rows)

    def hand_out(self, claim: Claim) -> None:
        """Use up a batch's rows, and drop those that a rule dismisses. Call it under the lock."""
        planner, keeper, policy = self.planner, self.keeper, self.config.policy
        if planner is None or keeper is None or not keeper.can_hand_out(claim):
            raise Lapsed
        holds = planner.table.timeline.holds
        held = claim.ids[holds(claim.ids)]
        self.lags = keeper.lags(held) or self.lags
        if not (policy.counts_uses or policy.listeners):
            return
        self.check_owner()
        dismissed = [keeper.dismissed_by(rule, planner.rows, held) for rule in policy.listeners]

        for ids in dismissed:
            self.watchers.copy_out(ids)
        self.watchers.announce()

        with self.mutation:
            if policy.counts_uses:
                keeper.use(claim, held)
            for rule, ids in zip(policy.listeners, dismissed, strict=True):
                keeper.book.drop(ids[holds(ids)], rule)

    # Settings

    @property
    def use(self) -> Use:
        return Use.NONE if self.closed else Use.ROWS if self.current() else Use.BUFFER

    @contextlib.contextmanager
    def changing(self, target: Settable, name: str) -> Iterator[None]:
        if isinstance(target, View) and self.lock.is_held_here():
            raise RuntimeError(
                f"{type(target).__name__}'s settings cannot change in the middle of a call on its "
                "buffer. Set them in your loop, and begin the names of a view's own notes with _."
            )
        with self.lock.unchecked():  # a stale copy may share the target with another buffer
            self.arena.copies.announce(to_rows=False)
            if isinstance(target, View) and self.planner is not None:
                self.watchers.copy_out(None)
                self.note_changed_views()
            yield
            self.waiters.wake()
            if isinstance(target, View) and not can_anneal(target, name):
                self.config.note_setting(target, name)

    def note_changed_views(self) -> None:
        self.views_changed = True
        if self.planner is not None:
            self.planner.forget_readers()

    # Ending, and copies in other processes

    def close(self) -> None:
        self.lock.check = None  # a stale copy can be closed
        self.wait(lambda: None if self.counters[SAVER] == this_process() else self._close())

    def _close(self) -> bool:
        if self.closed:  # its sampler and storage may serve another buffer by now
            return True
        if sampler := self.config.prioritized:
            sampler.exponents = list(sampler.exponents)
        self.closed, self.config.storage.in_use = True, False
        self._switch_to(None)
        self.waiters.wake()
        # Dropping the arena gives back this process's share of its memory and files.
        arena = Arena()
        memoryview(arena.counters)[:] = memoryview(self.counters)
        self._move_into(arena)
        return True

    def before_fork(self) -> Callable[[bool], None]:
        """Returns what to call after the fork, with whether that is in the child."""
        arena = self.arena
        arena.before_fork()
        self.watchers.watch_appends()

        def after_fork(in_child: bool) -> None:
            arena.after_fork(in_child)
            if in_child:
                self.waiters.calls, self.waiters.polls = set(), True
                self.late_updates, self.watchers.planned = (), weakref.WeakSet()

        return after_fork

    def __getstate__(self) -> dict[str, Any]:
        state = {name: vars(self)[name] for name in _PICKLED}
        if self.shared:
            return state
        with self.lock if self.arena.on_disk else self.lock.unchecked():  # a copy in RAM is whole
            if context.get_spawning_popen():
                self.arena.copies.expect(by_fork=False)
                self.watchers.watch_appends()
            state["late"] = [update.arguments() for update in self.late_updates]
            return state | {"directory": self.table and self.table.directory.__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved, late = state.pop("directory", None), state.pop("late", ())
        vars(self).update(state)
        self._start(self.arena)
        self._share_exponents(fresh=False)
        self.late_updates = tuple(LateUpdate.of(*update) for update in late)
        if saved is not None:
            vars(directory := Directory(self.arena, {})).update(saved)
            self._reopen(directory)
            if self.keeper is not None:
                self.keeper.release(EVERY_LEASE)


@contextlib.contextmanager
def between_saves(stores: Sequence[Store]) -> Iterator[None]:
    """Hold their locks, once no save has rows of theirs to read."""
    for store in stores:
        store.check_not_interrupting()
    while True:
        with Locks(stores):
            if not (busy := [store for store in stores if store.watchers.is_saving()]):
                yield
                return
        busy[0].wait(lambda store=busy[0]: None if store.watchers.is_saving() else True)  # type: ignore[misc]
