"""One buffer as a feed: the arithmetic of its epochs, and waiting for its rows."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rbpipe.atomic import Change, Result, atomically
from rbpipe.checkpoint.snapshot import Restored, Snapshots
from rbpipe.iteration.feed import Feed, Patience, SavedRows, Ticket
from rbpipe.iteration.tickets import Immediate, Planned, parts_of, plan_for
from rbpipe.native import derive
from rbpipe.pipeline.transfer import map_tensors
from rbpipe.sampling.planner import NothingToSample, Plan, Request
from rbpipe.state.contents import Contents
from rbpipe.storage import counters as names
from rbpipe.storage.counters import DRAWN, ERA, FINISHED, LOADS, ROW_VERSION, SAMPLED, WRITTEN
from rbpipe.timeline import HEAD


class BufferFeed(Feed):
    """A cursor is (seed, epoch, key, batches taken, anchors taken, slice length, span, order)."""

    def __init__(self, contents: Contents, snapshots: Snapshots) -> None:
        self.contents, self._snapshots = contents, snapshots
        self._sampler, self._slices = contents.sampler, contents.sampler._slices
        self.exhausts, self.gated = self._sampler.exhausts, contents.limiter is not None
        self.slow = contents.arena.on_disk or contents.read_only
        self.on_device = contents.storage.device
        self.shared = contents.arena.shared
        self._lane = os.getpid(), 0
        self._latest: np.ndarray | None = None
        self._counted: tuple[Any, int] = None, 0
        self._seen_version: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self.contents)

    def check_batch_size(self, batch_size: int) -> None:
        if self._slices is not None:
            self._slices._window(batch_size)
        if (limiter := self.contents.limiter) is not None:
            self.contents.hold(limiter._check_sizes, self.contents.counters, 1, batch_size)

    def _window(self, batch_size: int) -> int:
        return 1 if self._slices is None else self._slices._window(batch_size)

    def _steps(self, anchors: int, per_batch: int, world: int) -> int:
        full, rest = divmod(anchors, per_batch * world)
        if self._sampler.drop_last and not full:
            raise NothingToSample(
                f"drop_last=True leaves no batch: an epoch has {anchors} rows or slices, and a "
                f"step takes {per_batch * world}. Write more, or lower the batch size."
            )
        return full + bool(rest and not self._sampler.drop_last)

    def span(self, window: int) -> np.ndarray:
        self._sampler._check()
        return self.contents.hold(lambda: parts_of(self.contents).planner.span(window))

    def length(self, batch_size: int, world: int) -> int:
        window = self._window(batch_size)
        state = self.contents.counters[ROW_VERSION], window, self._sampler.overlap
        if self._counted[0] != state:
            self._counted = state, self.span(window).item(-1)
        return self._steps(self._counted[1], batch_size // window, world)

    def begin(self, seed: int, epoch: int, batch_size: int) -> Any:
        window, order = self._window(batch_size), (self._sampler.shuffle, self._sampler.overlap)
        span = self.span(window) if self.exhausts else None
        return seed, epoch, derive(seed, epoch), 0, 0, window, span, order

    def advance(
        self, cursor: Any, batch_size: int, rank: int, world: int, cycle: bool
    ) -> tuple[Any, Any] | None:
        seed, epoch, key, position, taken, epoch_window, span, *order = cursor
        window = 1 if self._slices is None else self._slices._window(batch_size)
        size = batch_size // window
        if span is None:
            request = Request(key, position * world + rank, size, window)
            return request, (seed, epoch, key, position + 1, 0, window, None)
        total = span.item(-1)
        if world == 1:
            start, count = taken, min(size, total - taken)
            if count < size and self._sampler.drop_last:
                self._steps(total, size, 1)  # raises if the epoch has no batch at all
                count = 0
        else:
            start, count = self._share(total, size, position, rank, world)
        if count <= 0 or window != epoch_window:
            if not cycle:
                return None
            return self.advance(
                self.begin(seed, epoch + 1, batch_size), batch_size, rank, world, False
            )
        request = Request(key, position, count, window, span, start * world + rank, world, *order)
        return request, (seed, epoch, key, position + 1, taken + size, window, span, *order)

    def take_rows(self, cursor: Any, rows: int) -> tuple[list[Request], Any]:
        """Requests for exactly ``rows`` rows, running on into the next epoch if need be."""
        requests, window = [], self._window(rows)
        left = rows // window
        while left:
            step = self.advance(cursor, rows, 0, 1, True)
            assert step is not None
            request, cursor = step
            if request.anchors > left:
                request = request._replace(anchors=left)
                cursor = (*cursor[:4], request.start + left, *cursor[5:])
            requests.append(request)
            left -= request.anchors
        return requests, cursor

    def _share(self, total: int, size: int, step: int, rank: int, world: int) -> tuple[int, int]:
        """Of a rank's every ``world``-th anchor, where this step's batch starts, and its size.

        The last batches shrink so that none is empty. Only a rank with fewer anchors than steps
        runs past the epoch's end, and so repeats one.
        """
        steps = self._steps(total, size, world)
        if step >= steps:
            return 0, 0
        own = max(len(range(rank, total, world)), steps)
        start, stop = (min(k * size, own - (steps - k)) for k in (step, step + 1))
        return start, stop - start

    def draw(self, request: Any, ahead: bool) -> Ticket:
        ticket = self.contents.hold(self._draw, request, ahead)
        if self.slow and not ahead:
            self.contents.check_disk_copy()
        return ticket

    def _draw(self, request: Request, ahead: bool) -> Ticket:
        contents = self.contents
        plan = plan_for(contents, request)
        contents.counters[DRAWN] = 1
        self._latest = plan.ids
        if ahead:
            return Planned(contents, request, plan)
        reader = parts_of(contents).reader
        return Immediate(reader, reader.gather(plan))

    def revive(self, saved: Any) -> Ticket:
        device, copy = self.on_device, saved[2]
        if device is not None:
            copy = map_tensors(copy, lambda tensor: tensor.to(device), device)
        return self.contents.hold(Planned, self.contents, Request(*saved[0]), Plan(*saved[1]), copy)

    def may_sample(self, rows: int) -> bool:
        """The caller holds the lock."""
        contents, limiter = self.contents, self.contents.limiter
        return limiter is None or limiter._may_sample(contents.counters, contents.held(), rows)

    def await_turn(self, ticket: Ticket | None, patience: Patience) -> bool:
        return self.await_allowance(0 if ticket is None else ticket.rows, patience)

    def await_allowance(self, rows: int, patience: Patience) -> bool:
        contents = self.contents

        def attempt() -> bool | None:
            contents.check_open()
            if self.may_sample(rows):
                return True
            return False if contents.counters[FINISHED] or patience.abandoned() else None

        what = "the rate limiter to allow a batch"
        return not self.gated or bool(self._wait(attempt, patience, what))

    def count(self, change: Change, rows: int) -> None:
        """The caller holds the lock."""
        counters = self.contents.counters
        change.put(counters, SAMPLED, counters[SAMPLED] + rows)
        if self.gated:
            self.contents.waiters.wake(change)

    def hand_over(self, ticket: Ticket, change: Change) -> bool:
        return self.contents.hold(self._hand_over, ticket.rows, change)

    def _hand_over(self, rows: int, change: Change) -> bool:
        if self.gated and not self.may_sample(rows):
            return False
        self.count(change, rows)
        change.commit()
        return True

    def _wait(self, attempt: Any, patience: Patience, what: str) -> Any:
        limiter = self.contents.limiter
        deadline = patience.deadline(limiter.timeout if limiter else None)
        return self.contents.waiters.wait(lambda: self.contents.hold(attempt), deadline, what)

    def totals(self) -> tuple[int, int]:
        return self.contents.counters[WRITTEN], self.contents.counters[SAMPLED]

    @property
    def finished(self) -> bool:
        return bool(self.contents.counters[FINISHED])

    def await_rows(self, patience: Patience, written: int, error: NothingToSample) -> bool:
        contents, limiter = self.contents, self.contents.limiter
        if limiter is None and patience.timeout is None:
            return False

        def attempt() -> bool | None:
            counters = contents.counters
            if counters[WRITTEN] != written:
                return True
            stuck = limiter is not None and limiter._holds_back_writers(counters, contents.held())
            over = counters[FINISHED] or contents.closed or patience.abandoned()
            return False if stuck or over else None

        return bool(self._wait(attempt, patience, "rows to sample"))

    def wake(self) -> None:
        atomically(self.contents.waiters.wake)

    @property
    def ended(self) -> bool:
        limiter = self.contents.limiter
        # With a ratio, `await_turn` ends the pass once the samples that are owed have been taken.
        return self.finished and not (limiter and limiter.samples_per_insert)

    def era(self) -> tuple[int, int]:
        counters = self.contents.counters
        return counters[ERA], counters[LOADS]

    def copy_version(self) -> int:
        return 0 if self.contents.arena.shared else int(self.contents.counters[ROW_VERSION])

    def check_copy(self, split: bool) -> None:
        contents = self.contents
        contents.check_copy()
        if split and self.exhausts and contents.arena.shared:
            now = os.getpid(), contents.counters[ROW_VERSION]
            if self._seen_version not in (None, now):
                raise RuntimeError(
                    "A stock DataLoader's workers cannot agree on an epoch of a buffer that is "
                    "being written. Use ReplayLoader, which plans in one place."
                )
            self._seen_version = now

    def forget_copy_checks(self) -> None:
        self._seen_version = None

    def lane(self) -> int:
        def claim(change: Change) -> None:
            counters = self.contents.counters
            change.put(counters, names.READERS, counters[names.READERS] + 1)
            change.assign(self, _lane=(os.getpid(), counters[names.READERS] + 1))

        if self.contents.arena.shared and self._lane[0] != os.getpid():
            self.contents.change(claim)
        return self._lane[1]

    def signature(self) -> Any:
        return [self._sampler._signature(), self.contents.view_names]

    def fingerprint(self) -> str:
        return self.hold(self._snapshots.fingerprint)

    @property
    def live(self) -> bool:
        return bool(self.contents.counters[names.LIVE])

    def expect_writes(self, expected: bool) -> None:
        contents = self.contents

        def prepare(change: Change) -> None:
            live = (expected or self.gated or not contents.held()) and not contents.read_only
            change.put(contents.counters, DRAWN, 1)
            change.put(contents.counters, names.LIVE, int(live))

        contents.change(prepare)

    def end_episodes(self) -> None:
        def prepare(change: Change) -> None:
            if self.contents.parts is not None:
                self.contents.parts.table.timeline.end_episodes(change)

        self.contents.change(prepare)

    def hold(self, action: Callable[..., Result], *args: Any) -> Result:
        return self.contents.hold(action, *args)

    def check_not_interrupting(self) -> None:
        self.contents.check_not_interrupting()

    def parts(self, prefix: str, rows: SavedRows, priorities: bool) -> Iterator[tuple[str, Any]]:
        return self._snapshots.parts(
            prefix, rows == "all" or (rows == "live" and self.live), priorities
        )

    def restore(self, change: Change, saved: Mapping[str, Any], prefix: str) -> Restored:
        return self._snapshots.restore(change, saved, prefix)

    def stats(self) -> dict[str, float]:
        return self.contents.hold(self._stats)

    def _stats(self) -> dict[str, float]:
        contents, counters = self.contents, self.contents.counters
        stats: dict[str, float] = {
            "rows": contents.held(),
            "capacity": contents.storage.max_size,
            "written": counters[WRITTEN],
            "sampled": counters[SAMPLED],
            "bytes": 0,
        }
        if contents.parts is None:
            return stats
        table, planner, _, _ = contents.parts
        timeline = table.timeline
        stats |= {"capacity": timeline.streams * timeline.length, "bytes": table.nbytes}
        if self._latest is not None:
            positions, streams = np.divmod(self._latest, timeline.streams)
            stats["sample_age"] = float(np.mean(timeline.clock[streams, HEAD] - 1 - positions))
        if planner.prioritized and planner.tree is not None and planner.tree.mass > 0:
            stats["priority_max"] = planner.tree.highest_priority
            stats["priority_spread"] = planner.tree.spread
        return stats
