"""Drawing, waiting and saving for several buffers at once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from rbpipe.checkpoint import CheckpointError
from rbpipe.checkpoint.snapshot import Restored, SavedRows
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.iteration.feed import Feed, Patience, Ticket
from rbpipe.iteration.runner import Runner
from rbpipe.iteration.tickets import Planned
from rbpipe.mixing.schedule import MixedRequest, MixedSchedule
from rbpipe.mixing.tickets import Joined, Members, MixedTicket
from rbpipe.sampling.plans import NothingToSample, Overwritten
from rbpipe.store.store import between_saves


class MixedGate:
    """The last buffer's ``finish()`` counts for all."""

    def __init__(self, members: Members, schedule: MixedSchedule) -> None:
        self._members, self._schedule = members, schedule
        self._gates = [feed.gate for feed in members.feeds]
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

    def await_turn(self, ticket: MixedTicket | Joined | None, patience: Patience) -> bool:
        shares = ticket.shares if ticket else [0] * len(self._gates)
        return all(g.await_allowance(n, patience) for g, n in zip(self._gates, shares, strict=True))

    def hand_over(self, ticket: MixedTicket | Joined, move_on: Callable[[], None]) -> bool:
        with self._members:
            return self.count(ticket.shares, move_on)

    def count(self, shares: list[int], move_on: Callable[[], None]) -> bool:
        """The caller holds every lock."""
        each = list(zip(self._members.feeds, shares, strict=True))
        if self.limits and not all(feed.gate.may_sample(share) for feed, share in each if share):
            return False
        for feed, share in each:
            feed.store.count(share)
        move_on()
        return True

    def await_rows(self, patience: Patience, written: int, error: NothingToSample) -> bool:
        lacking = self._gates[error.member]
        own = lacking.totals()[0]
        return self.totals()[0] != written or lacking.await_rows(patience, own, error)

    def wake(self) -> None:
        for gate in self._gates:
            gate.wake()


class MixedSaver:
    def __init__(self, members: Members, schedule: MixedSchedule) -> None:
        self.lock, self._schedule = members, schedule
        self._savers = [feed.saver for feed in members.feeds]

    def between_saves(self) -> AbstractContextManager[None]:
        return between_saves(self.lock.stores)

    def unsaved(self) -> Unsaved:
        return Unsaved(self.lock.stores)

    def is_held_here(self) -> bool:
        return any(saver.is_held_here() for saver in self._savers)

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

    def parts(
        self, prefix: str, rows: SavedRows, priorities: bool, unsaved: Unsaved | None = None
    ) -> Iterator[tuple[str, Any]]:
        for member, saver in enumerate(self._savers):
            yield from saver.parts(f"{prefix}{member}/", rows, priorities, unsaved)
        weights = {"first_weights": self._schedule.first_weights, "weights": self._schedule.weights}
        yield f"{prefix}mixture", {"buffers": len(self._savers), **weights}

    def restore(self, drafts: ExitStack, saved: Mapping[str, Any], prefix: str) -> Restored:
        header = saved[f"{prefix}mixture"]
        if header["buffers"] != len(self._savers):
            raise CheckpointError(
                f"The checkpoint is of {header['buffers']} buffers, not {len(self._savers)}."
            )
        each = [s.restore(drafts, saved, f"{prefix}{i}/") for i, s in enumerate(self._savers)]

        def commit() -> None:
            if header["first_weights"] == self._schedule.first_weights:
                self._schedule.weights = header["weights"]
            for member in each:
                member.commit()

        return Restored(
            all(member.same_places for member in each),
            sum(member.written for member in each),
            sum(member.sampled for member in each),
            commit,
        )


class MixedFeed(Feed):
    schedule: MixedSchedule
    gate: MixedGate

    def __init__(self, runners: list[Runner], weights: tuple[float, ...]) -> None:
        self._members = members = Members(runners)
        self.feeds, self.schedule = members.feeds, MixedSchedule(members.feeds, weights)
        self.gate, self.saver = (
            MixedGate(members, self.schedule),
            MixedSaver(members, self.schedule),
        )
        self.on_device = next((feed.on_device for feed in self.feeds if feed.on_device), None)
        self.shared = any(feed.shared for feed in self.feeds)

    def check_stacking(self) -> None:
        for feed in self.feeds:
            feed.check_stacking()

    def __len__(self) -> int:
        return sum(map(len, self.feeds))

    def draw(self, request: MixedRequest, ahead: bool) -> Ticket:
        with self._members:
            return self._draw(request, ahead)

    def take(self, request: MixedRequest, move_on: Callable[[], None]) -> Ticket:
        with self._members:
            ticket = self._draw(request, False)
            self.gate.count(ticket.shares, move_on)
            return ticket

    def _draw(self, request: MixedRequest, ahead: bool) -> MixedTicket | Joined:
        members, pieces, tickets = [], [], list[tuple[int, Any]]()
        for member, part in request[1]:
            store = self.feeds[member].store
            try:
                plan = store.plan(part)
            except Overwritten:
                continue
            except NothingToSample as error:
                error.member = member
                raise
            members.append(member)
            pieces.append((store.laid_out().reader, plan))
            tickets += [(member, Planned(store, part, plan))] if ahead else []
        if not pieces:
            raise Overwritten
        if not ahead:
            if self._members.can_join(pieces):
                return Joined(self._members, members, pieces)
            tickets = [
                (n, reader.gather(plan)) for n, (reader, plan) in zip(members, pieces, strict=True)
            ]
        return MixedTicket(self._members, request[0], tickets)

    def revive(self, saved: dict[str, Any]) -> Ticket:
        pieces = [
            (p["buffer"], self.feeds[p["buffer"]].revive(p["ticket"])) for p in saved["pieces"]
        ]
        return MixedTicket(self._members, saved["key"], pieces)

    def era(self) -> tuple[int, int]:
        dropped = replaced = 0
        for feed in self.feeds:
            own = feed.store.era()
            dropped, replaced = dropped + own[0], replaced + own[1]
        return dropped, replaced

    def follow_gpu(self, gpu: torch.device) -> None:
        for feed in self.feeds:
            feed.follow_gpu(gpu)

    def copy_version(self) -> int:
        return sum(feed.copy_version() for feed in self.feeds)

    def lane(self) -> int:
        return max(feed.lane() for feed in self.feeds)

    def stats(self) -> dict[str, float]:
        each = [feed.stats() for feed in self.feeds]
        totals = ("rows", "capacity", "written", "sampled", "bytes")
        stats = {name: sum(member[name] for member in each) for name in totals}
        return stats | {f"{i}/{k}": v for i, member in enumerate(each) for k, v in member.items()}
