"""Several sources as one, each with a set share of a batch."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rbpipe.batch import BOOKKEEPING, BUFFER_ID, ROW_ID
from rbpipe.checkpoint import CheckpointError
from rbpipe.checkpoint.snapshot import Restored, SavedRows
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.kernels.random import derive
from rbpipe.lock import Lock, Locks
from rbpipe.passes.joining import common_fields, gather_as_one, joined_info
from rbpipe.passes.runner import Runner
from rbpipe.passes.source import Planned, Source
from rbpipe.pipeline.executor import Executor
from rbpipe.sampling.plans import MixedCursor, NothingToSample, Overwritten, Request
from rbpipe.threads import Patience
from rbpipe.views.reader import Gathered

# A batch's key for its members' stages, and each piece's member and request.
MixedRequest = tuple[int, list[tuple[int, Request]]]


@functools.lru_cache
def _shares(weights: tuple[float, ...], unit: int, batch_size: int) -> tuple[int, ...]:
    """Rows from each buffer, in whole slices: the largest remainders get what is left over."""
    exact = np.array(weights) / sum(weights) * (batch_size // unit)
    shares = np.floor(exact + 1e-9).astype(int)
    shares[np.argsort(shares - exact, kind="stable")[: batch_size // unit - shares.sum()]] += 1
    if batch_size % unit or ((shares == 0) & (exact > 0)).any() or not shares.any():
        raise ValueError(
            f"A batch of {batch_size} cannot be split in the ratio {list(weights)}, in multiples "
            f"of {unit}, with some for each buffer. Use a larger batch size that {unit} divides."
        )
    return tuple(int(share) * unit for share in shares)


class MixedBatch:
    """Planned batches of the members that have a share, each with its member's number."""

    _gathered: Gathered | None = None
    _stages: Executor | None = None  # the latest member's to run
    _staged_info: dict[str, Any] | None = None  # stages may have moved or dropped rows

    def __init__(self, source: "MixtureSource", key: int, pieces: list[tuple[int, Any]]) -> None:
        self._source, self._key = source, key
        self._members = [member for member, _ in pieces]
        self._pieces: list[Any] = [piece for _, piece in pieces]
        for (earlier, before), (member, piece) in itertools.pairwise(pieces):
            if earlier == member:  # an epoch has ended between them
                piece.rows_before = before.rows_before + before.rows

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self._pieces)

    def gather(self) -> None:
        self._gathered = self._gather_as_one([piece.as_planned() for piece in self._pieces], False)
        for piece in self._pieces if self._gathered is None else ():
            piece.gather()

    def keep(self) -> None:
        for piece in self._pieces:
            piece.keep()

    @property
    def copies(self) -> int:
        return sum(piece.copies for piece in self._pieces)

    def _gather_as_one(self, plans: list[Any], pinned: bool) -> Gathered | None:
        """None unless the pieces are all there, and alike."""
        if all(plans) and all(reader.is_like(plans[0][0]) for reader, _ in plans):
            return gather_as_one(self._members, plans, pinned)
        return None

    def fetch(self, pinned: bool = False) -> Any:
        if self._gathered is not None:
            return self._gathered.fetch()
        source, gathered = self._source, None
        if not (source.is_remote or source.has_stages or self._pieces[0].gathered):
            with source.lock, contextlib.suppress(Overwritten):
                gathered = self._gather_as_one([each.to_gather() for each in self._pieces], pinned)
        batch = gathered and gathered.fetch()
        return self._one_by_one() if batch is None or self.copies else batch

    def _one_by_one(self) -> Any:
        batches = []
        for number, (member, piece) in enumerate(zip(self._members, self._pieces, strict=True)):
            own = self._source.runners[member].settings
            stages = self._stages = Executor(own.stages, own.event_loop, own.seconds)
            with contextlib.suppress(Overwritten):
                batch = stages.run(piece.fetch, derive(self._key, number))
                if isinstance(batch, TensorDictBase):
                    batch[BUFFER_ID] = torch.full_like(batch[ROW_ID], member)
                batches.append(batch)
        if not batches:
            raise Overwritten
        batch = common_fields(batches)
        self._staged_info = batch.select(*BOOKKEEPING, strict=False).clone().to_dict()
        return batch

    def info(self) -> dict[str, Any]:
        return self._staged_info or joined_info(self._members, [p.info() for p in self._pieces])

    def await_turn(self, patience: Patience) -> bool:
        return all(piece.await_turn(patience) for piece in self._pieces)

    def is_allowed(self) -> bool:
        return all(piece.is_allowed() for piece in self._pieces)

    def commit(self) -> None:
        for piece in self._pieces:
            piece.commit()

    def release(self) -> None:
        if self._stages is not None:
            self._stages.close(wait=False)
        for piece in self._pieces:
            piece.release()

    def renew(self) -> bool:
        return all(piece.renew() for piece in self._pieces)

    def state(self) -> dict[str, Any]:
        each = zip(self._members, self._pieces, strict=True)
        return {"key": self._key, "pieces": [{"buffer": n, "ticket": p.state()} for n, p in each]}


class MixtureSource(Source):
    """Members that run out start again. The last one's ``finish()`` counts for all."""

    def __init__(self, runners: list[Runner], weights: tuple[float, ...]) -> None:
        self.runners = runners
        self.members: list[Any] = [runner.source for runner in runners]
        self.weights = self._first_weights = weights  # they may be annealed
        members: list[Source] = self.members
        self._lock, self.stores = Locks(members), [s for each in members for s in each.stores]
        self._sliced = [each for each in self.members if each.config.slices]
        self.waits = any(each.waits for each in members)
        self.shared = any(each.shared for each in members)
        self.is_remote = any(each.is_remote for each in members)
        self.on_device = next((each.on_device for each in members if each.on_device), None)

    @property
    def lock(self) -> Lock:
        return self._lock

    @property
    def has_stages(self) -> bool:
        return any([runner.settings.stages for runner in self.runners])  # noqa: C419

    @property
    def is_inline(self) -> bool:  # type: ignore[override]
        return not (self.waits or self.is_remote or self.has_stages)

    def __len__(self) -> int:
        return sum(map(len, self.members))

    def shares(self, batch_size: int, weights: tuple[float, ...] | None = None) -> tuple[int, ...]:
        if not self._sliced:
            return _shares(weights or self.weights, 1, batch_size)
        slices = [each.config.slices for each in self._sliced]
        unit = math.lcm(*(each.slice_len or each.num_slices or 1 for each in slices))
        shares = _shares(weights or self.weights, unit, batch_size)
        lengths = {each.window(n) for each, n in zip(self._sliced, shares, strict=True) if n}
        if len(lengths) > 1:
            raise ValueError(
                f"The buffers' shares of a batch, {list(shares)}, would have slices of "
                f"{sorted(lengths)} steps. Give every sampler the same slice_len."
            )
        return shares

    def check_batch_size(self, batch_size: int) -> None:
        for member, share in zip(self.members, self.shares(batch_size), strict=True):
            if share:
                member.check_batch_size(share)

    def check_stacking(self) -> bool:
        for member in self.members:
            member.check_stacking()
        return False

    def length(self, batch_size: int, world: int) -> int:
        raise TypeError("A Mixture never runs out.")

    def start(self, seed: int, epoch: int, batch_size: int) -> MixedCursor:
        return MixedCursor(derive(seed, epoch), 0, [None] * len(self.members))

    def advance(
        self, cursor: MixedCursor, batch_size: int, rank: int, world: int, cycle: bool
    ) -> tuple[MixedRequest, MixedCursor]:
        key, batches, cursors, pieces = cursor.key, cursor.batches, list(cursor.cursors), []
        for number, share in enumerate(self.shares(batch_size)):
            member = self.members[number]
            # Each rank walks through every rank's rows, so that all cursors stay the same.
            for turn in range(world if share else 0):
                try:
                    own = cursors[number] or member.start(derive(key, number), 0, share)
                    requests, cursors[number] = member.take_rows(own, share)
                except NothingToSample as lack:
                    lack.member = number
                    raise
                for request in requests if turn == rank else ():
                    pieces.append((number, request))
        stage_key = derive(key, -1 - batches * world - rank)
        return (stage_key, pieces), MixedCursor(key, batches + 1, cursors)

    def reshare(
        self, cursor: MixedCursor, batch_size: int, old_world: int, world: int
    ) -> MixedCursor:
        """The members' own cursors are the same for any number of ranks."""
        return cursor._replace(batches=-(-cursor.batches * old_world // world))

    def era(self) -> tuple[int, int]:
        dropped = replaced = 0
        for member in self.members:
            own = member.era()
            dropped, replaced = dropped + own[0], replaced + own[1]
        return dropped, replaced

    def plan(self, request: MixedRequest, is_next: bool = True) -> Planned:
        pieces = []
        for number, part in request[1]:
            try:
                pieces.append((number, self.members[number].plan(part)))
            except Overwritten:
                continue
            except NothingToSample as lack:
                lack.member = number
                raise
        if not pieces:
            raise Overwritten
        return MixedBatch(self, request[0], pieces)

    def watch(self, lack: NothingToSample) -> Callable[[Patience], bool]:
        return self.members[lack.member].watch(lack)

    def revive(self, state: dict[str, Any]) -> Planned:
        each = ((piece["buffer"], piece["ticket"]) for piece in state["pieces"])
        return MixedBatch(self, state["key"], [(n, self.members[n].revive(own)) for n, own in each])

    @property
    def is_finished(self) -> bool:
        return self.members[-1].is_finished

    @property
    def has_ended(self) -> bool:
        return self.members[-1].has_ended

    def totals(self) -> tuple[int, int]:
        written, sampled = zip(*(member.totals() for member in self.members), strict=True)
        return sum(written), sum(sampled)

    def stats(self) -> dict[str, float]:
        each = [member.stats() for member in self.members]
        totals = ("rows", "capacity", "written", "sampled", "bytes")
        stats = {name: sum(member[name] for member in each) for name in totals}
        return stats | {f"{i}/{k}": v for i, member in enumerate(each) for k, v in member.items()}

    def signature(self) -> dict[str, Any]:
        buffers = [member.signature() for member in self.members]
        return {"weights": list(self._first_weights), "buffers": buffers}

    def fingerprint(self) -> str:
        return " ".join(member.fingerprint() for member in self.members)

    @property
    def is_live(self) -> bool:
        return any(member.is_live for member in self.members)

    def expect_writes(self, expected: bool) -> None:
        for member in self.members:
            member.expect_writes(expected and member is self.members[-1])

    def end_episodes(self) -> None:
        for member in self.members:
            member.end_episodes()

    def save(
        self, prefix: str, rows: SavedRows, priorities: bool, unsaved: Unsaved | None = None
    ) -> Iterator[tuple[str, Any]]:
        for number, member in enumerate(self.members):
            yield from member.save(f"{prefix}{number}/", rows, priorities, unsaved)
        weights = {"first_weights": self._first_weights, "weights": self.weights}
        yield f"{prefix}mixture", {"buffers": len(self.members), **weights}

    def load(self, drafts: ExitStack, saved: Mapping[str, Any], prefix: str) -> Restored:
        header = saved[f"{prefix}mixture"]
        if header["buffers"] != len(self.members):
            raise CheckpointError(
                f"The checkpoint is of {header['buffers']} buffers, not {len(self.members)}."
            )
        each = [own.load(drafts, saved, f"{prefix}{i}/") for i, own in enumerate(self.members)]

        def commit() -> None:
            if header["first_weights"] == self._first_weights:
                self.weights = header["weights"]
            for member in each:
                member.commit()

        return Restored(all(member.same_places for member in each), commit)

    def lane(self) -> int:
        return max(member.lane() for member in self.members)

    def check_worker(self, split: bool, new_pass: bool = False) -> None:
        """An endless pass needs no agreement on an epoch."""
        for member in self.members:
            member.check_worker(False, new_pass)

    def refresh(self) -> None:
        for member in self.members:
            member.refresh()
