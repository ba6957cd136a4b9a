"""A mixture's batch between its planning and its hand-over."""

import contextlib
from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDictBase

from rbpipe.batch import BOOKKEEPING, BUFFER_ID, ROW_ID
from rbpipe.iteration.local import StoreFeed
from rbpipe.iteration.runner import Runner
from rbpipe.kernels.random import derive
from rbpipe.lock import Lock
from rbpipe.mixing.joining import gather_as_one, join, joined_info
from rbpipe.pipeline.engine import Pipeline
from rbpipe.sampling.plans import Overwritten, Plan
from rbpipe.views.reader import Gathered, Reader


def _release(locks: list[Lock]) -> None:
    """Only the last can raise, since handlers run then."""
    for lock in reversed(locks):
        lock.release()


class Members:
    """The buffers of a mixture."""

    def __init__(self, runners: list[Runner]) -> None:
        self.runners, self._locks = runners, list[list[Lock]]()
        self.feeds = [runner.feed for runner in runners if isinstance(runner.feed, StoreFeed)]
        self.stores = sorted((feed.store for feed in self.feeds), key=lambda store: store.identity)

    def __enter__(self) -> None:
        """Take every lock. A store gets another when it is closed."""
        locks: list[Lock] = []
        try:
            for store in self.stores:
                (lock := store.lock).acquire()
                locks.append(lock)
        except BaseException:
            _release(locks)
            raise
        self._locks.append(locks)

    def __exit__(self, *_: object) -> None:
        locks = self._locks.pop()
        _release(locks)
        for lock in locks:
            if lock.check is not None:
                lock.check()

    def can_join(self, pieces: list[Any]) -> bool:
        """Whether these readers' rows can be gathered into one batch."""
        for runner in self.runners:
            if runner.stages:
                return False
        return all(pieces) and all(reader.is_like(pieces[0][0]) for reader, _ in pieces)


class Joined:
    """A batch that was gathered in one piece as it was planned."""

    copies = 0

    def __init__(self, members: Members, numbers: list[int], pieces: list[tuple[Reader, Plan]]):
        self._numbers, self._pieces, self.shares = numbers, pieces, [0] * len(members.feeds)
        for member, (_, plan) in zip(numbers, pieces, strict=True):
            self.shares[member] += len(plan.ids)
        self.rows, self._gathered = sum(self.shares), gather_as_one(numbers, pieces, False)

    def fetch(self, pinned: bool = False) -> Any:
        return self._gathered.fetch()

    def info(self) -> dict[str, Any]:
        each = [reader.info(plan) for reader, plan in self._pieces]
        return joined_info(list(zip(self._numbers, each, strict=True)))


class MixedTicket:
    """A ticket of each buffer that has a share."""

    def __init__(self, members: Members, key: int, pieces: list[tuple[int, Any]]) -> None:
        self._members, self._key, self._pieces = members, key, pieces
        self.shares = [0] * len(members.feeds)
        for member, ticket in pieces:
            self.shares[member] += ticket.rows
        self.rows = sum(self.shares)
        self._staged_info: dict[str, Any] | None = None  # stages may have moved or dropped rows

    @property
    def copies(self) -> int:
        return sum(ticket.copies for _, ticket in self._pieces)

    def fetch(self, pinned: bool = False) -> Any:
        if isinstance(self._pieces[0][1], Gathered):
            return self._one_by_one()
        with self._members:
            gathered = self._gather_as_one(pinned)
        batch = gathered and gathered.fetch()
        return self._one_by_one() if batch is None or self.copies else batch

    def _gather_as_one(self, pinned: bool) -> Gathered | None:
        """None unless the pieces are all there, and alike."""
        try:
            pieces = [ticket.to_gather() for _, ticket in self._pieces]
        except Overwritten:
            return None
        if not self._members.can_join(pieces):
            return None
        return gather_as_one([member for member, _ in self._pieces], pieces, pinned)

    def _one_by_one(self) -> Any:
        batches = []
        for piece, (member, ticket) in enumerate(self._pieces):
            stages = Pipeline(self._members.runners[member].stages, defaultdict(float))
            with contextlib.suppress(Overwritten):
                batch = stages.run(ticket.fetch, derive(self._key, piece))
                if isinstance(batch, TensorDictBase):
                    batch[BUFFER_ID] = torch.full_like(batch[ROW_ID], member)
                batches.append(batch)
        if not batches:
            raise Overwritten
        table = self._members.feeds[self._pieces[0][0]].store.table
        batch = join(batches, table.schema.ragged if table else ())
        self._staged_info = batch.select(*BOOKKEEPING, strict=False).clone().to_dict()
        return batch

    def info(self) -> dict[str, Any]:
        if self._staged_info is not None:
            return self._staged_info
        return joined_info([(member, ticket.info()) for member, ticket in self._pieces])

    def save(self) -> dict[str, Any]:
        pieces = [{"buffer": member, "ticket": ticket.save()} for member, ticket in self._pieces]
        return {"key": self._key, "pieces": pieces}
