"""Drawing, waiting and saving for several buffers at once."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase

from rbpipe.atomic import Change, Result
from rbpipe.batch import BOOKKEEPING, BUFFER_ID, ROW_ID
from rbpipe.checkpoint import CheckpointError
from rbpipe.checkpoint.snapshot import Restored, SavedRows
from rbpipe.iteration.feed import Feed, Overwritten, Patience, Ticket
from rbpipe.iteration.local import StoreFeed
from rbpipe.iteration.runner import Runner
from rbpipe.mixing.joining import concatenated, join, join_alike
from rbpipe.mixing.schedule import MixedRequest, MixedSchedule
from rbpipe.native import derive
from rbpipe.pipeline.engine import Pipeline
from rbpipe.sampling.plans import NothingToSample


def _hold_all(feeds: list[StoreFeed], action: Callable[..., Result], *args: Any) -> Result:
    for feed in sorted(feeds, key=lambda feed: -feed.store.identity):
        action = functools.partial(feed.store.hold, action)
    return action(*args)


class MixedTicket(Ticket):
    def __init__(self, runners: list[Runner], key: int, pieces: list[tuple[int, Any]]) -> None:
        self._runners, self._key, self._pieces = runners, key, pieces
        self.shares = [0] * len(runners)
        for member, ticket in pieces:
            self.shares[member] += ticket.rows
        self.rows = sum(self.shares)
        self._staged_info: dict[str, Any] | None = None  # stages may have moved or dropped rows

    @property
    def copies(self) -> int:
        return sum(ticket.copies for _, ticket in self._pieces)

    def fetch(self, pinned: bool = False) -> Any:
        batch = None if any(runner.stages for runner in self._runners) else self._directly()
        return self._through_stages() if batch is None or self.copies else batch

    def _directly(self) -> Any:
        """None unless the pieces are all there, and alike."""
        members, now = [], []
        for member, ticket in self._pieces:
            try:
                now.append(ticket.now())
            except Overwritten:
                return None
            if now[-1] is None or not now[-1].draw.is_like(now[0].draw):
                return None
            members.append(member)
        return join_alike(members, now)

    def _through_stages(self) -> Any:
        batches = []
        for piece, (member, ticket) in enumerate(self._pieces):
            stages = Pipeline(self._runners[member].stages, defaultdict(float))
            with contextlib.suppress(Overwritten):
                batch = stages.run(ticket.fetch, derive(self._key, piece))
                if isinstance(batch, TensorDictBase):
                    batch[BUFFER_ID] = torch.full_like(batch[ROW_ID], member)
                batches.append(batch)
        if not batches:
            raise Overwritten
        batch = join(batches)
        self._staged_info = batch.select(*BOOKKEEPING, strict=False).clone().to_dict()
        return batch

    def info(self) -> dict[str, Any]:
        if self._staged_info is not None:
            return self._staged_info
        each = [(member, ticket.info()) for member, ticket in self._pieces]
        for member, info in each:
            info[BUFFER_ID] = torch.full_like(info[ROW_ID], member)
        return concatenated([info for _, info in each])

    def save(self) -> dict[str, Any]:
        pieces = [{"buffer": member, "ticket": ticket.save()} for member, ticket in self._pieces]
        return {"key": self._key, "pieces": pieces}


class MixedGate:
    """The last buffer's ``finish()`` counts for all."""

    def __init__(self, feeds: list[StoreFeed], schedule: MixedSchedule) -> None:
        self._feeds, self._gates, self._schedule = feeds, [feed.gate for feed in feeds], schedule
        self.limits = any(gate.limits for gate in self._gates)

    @property
    def finished(self) -> bool:
        return self._gates[-1].finished

    @property
    def ended(self) -> bool:
        return self._gates[-1].ended

    def check_batch_size(self, batch_size: int) -> None:
        for gate, share in zip(self._gates, self._schedule.shares(batch_size), strict=True):
            gate.check_batch_size(share or 1)

    def totals(self) -> tuple[int, int]:
        written, sampled = zip(*(gate.totals() for gate in self._gates), strict=True)
        return sum(written), sum(sampled)

    def await_turn(self, ticket: MixedTicket | None, patience: Patience) -> bool:
        shares = ticket.shares if ticket else [0] * len(self._gates)
        return all(g.await_allowance(n, patience) for g, n in zip(self._gates, shares, strict=True))

    def hand_over(self, ticket: MixedTicket, change: Change) -> bool:
        return _hold_all(self._feeds, self._count, ticket.shares, change)

    def _count(self, shares: list[int], change: Change) -> bool:
        for feed, share in zip(self._feeds, shares, strict=True):
            if share and self.limits and not feed.gate.may_sample(share):
                return False
            feed.store.count(change, share)
        change.commit()
        return True

    def await_rows(self, patience: Patience, written: int, error: NothingToSample) -> bool:
        lacking = self._gates[error.member]
        own = lacking.totals()[0]
        return self.totals()[0] != written or lacking.await_rows(patience, own, error)

    def wake(self) -> None:
        for gate in self._gates:
            gate.wake()


class MixedSaver:
    def __init__(self, feeds: list[StoreFeed], schedule: MixedSchedule) -> None:
        self._feeds, self._savers, self._schedule = feeds, [feed.saver for feed in feeds], schedule

    def hold(self, action: Callable[..., Result], *args: Any) -> Result:
        return _hold_all(self._feeds, action, *args)

    def check_not_interrupting(self) -> None:
        for saver in self._savers:
            saver.check_not_interrupting()

    def signature(self) -> dict[str, Any]:
        buffers = [saver.signature() for saver in self._savers]
        return {"weights": list(self._schedule.first_weights), "buffers": buffers}

    def fingerprint(self) -> str:
        return " ".join(saver.fingerprint() for saver in self._savers)

    @property
    def live(self) -> bool:
        return any(saver.live for saver in self._savers)

    def expect_writes(self, expected: bool) -> None:
        for saver in self._savers:
            saver.expect_writes(expected and saver is self._savers[-1])

    def end_episodes(self) -> None:
        for saver in self._savers:
            saver.end_episodes()

    def parts(self, prefix: str, rows: SavedRows, priorities: bool) -> Iterator[tuple[str, Any]]:
        for member, saver in enumerate(self._savers):
            yield from saver.parts(f"{prefix}{member}/", rows, priorities)
        weights = {"first_weights": self._schedule.first_weights, "weights": self._schedule.weights}
        yield f"{prefix}mixture", {"buffers": len(self._savers), **weights}

    def restore(self, change: Change, saved: Mapping[str, Any], prefix: str) -> Restored:
        header = saved[f"{prefix}mixture"]
        if header["buffers"] != len(self._savers):
            raise CheckpointError(
                f"The checkpoint is of {header['buffers']} buffers, not {len(self._savers)}."
            )
        if header.get("first_weights") == self._schedule.first_weights:
            change.assign(self._schedule, weights=header["weights"])
        each = [s.restore(change, saved, f"{prefix}{i}/") for i, s in enumerate(self._savers)]
        return Restored(
            all(member.same_places for member in each),
            (sum(member.era[0] for member in each), sum(member.era[1] for member in each)),
            sum(member.written for member in each),
            sum(member.sampled for member in each),
        )


class MixedFeed(Feed):
    schedule: MixedSchedule

    def __init__(self, runners: list[Runner], weights: tuple[float, ...]) -> None:
        self._runners = runners
        self.feeds: list[StoreFeed] = [r.feed for r in runners if isinstance(r.feed, StoreFeed)]
        self.schedule = MixedSchedule(self.feeds, weights)
        self.gate = MixedGate(self.feeds, self.schedule)
        self.saver = MixedSaver(self.feeds, self.schedule)
        self.on_device = next((feed.on_device for feed in self.feeds if feed.on_device), None)
        self.slow = any(feed.slow for feed in self.feeds)
        self.shared = any(feed.shared for feed in self.feeds)

    def __len__(self) -> int:
        return sum(map(len, self.feeds))

    def draw(self, request: MixedRequest, ahead: bool) -> Ticket:
        pieces = []
        for member, part in request[1]:
            try:
                pieces.append((member, self.feeds[member].draw(part, ahead)))
            except Overwritten:
                continue
            except NothingToSample as error:
                error.member = member
                raise
        if not pieces:
            raise Overwritten
        return MixedTicket(self._runners, request[0], pieces)

    def revive(self, saved: dict[str, Any]) -> Ticket:
        pieces = [
            (p["buffer"], self.feeds[p["buffer"]].revive(p["ticket"])) for p in saved["pieces"]
        ]
        return MixedTicket(self._runners, saved["key"], pieces)

    def era(self) -> tuple[int, int]:
        dropped = replaced = 0
        for feed in self.feeds:
            own = feed.store.era()
            dropped, replaced = dropped + own[0], replaced + own[1]
        return dropped, replaced

    def copy_version(self) -> int:
        return sum(feed.copy_version() for feed in self.feeds)

    def check_copy(self, split: bool, new_pass: bool = False) -> None:
        for feed in self.feeds:
            feed.check_copy(False)

    def lane(self) -> int:
        return max(feed.lane() for feed in self.feeds)

    def stats(self) -> dict[str, float]:
        each = [feed.stats() for feed in self.feeds]
        totals = ("rows", "capacity", "written", "sampled", "bytes")
        stats = {name: sum(member[name] for member in each) for name in totals}
        return stats | {f"{i}/{k}": v for i, member in enumerate(each) for k, v in member.items()}
