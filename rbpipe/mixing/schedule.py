"""Each buffer's share of a batch."""

import functools
import math

import numpy as np

from rbpipe.iteration.local import StoreFeed
from rbpipe.kernels.random import derive
from rbpipe.sampling.plans import MixedCursor, NothingToSample, Request

# A batch's key for its buffers' stages, and each piece's buffer and request.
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


class MixedSchedule:
    """Buffers that run out start again."""

    exhausts = can_fill_up = False

    def __init__(self, feeds: list[StoreFeed], weights: tuple[float, ...]) -> None:
        self._feeds = feeds
        self._sliced = [feed.store.config for feed in feeds if feed.store.config.slices]
        self.weights = self.first_weights = weights  # they may be annealed

    def shares(self, batch_size: int, weights: tuple[float, ...] | None = None) -> tuple[int, ...]:
        if not self._sliced:
            return _shares(weights or self.weights, 1, batch_size)
        slices = [config.slices for config in self._sliced if config.slices]
        unit = math.lcm(*(each.slice_len or each.num_slices or 1 for each in slices))
        shares = _shares(weights or self.weights, unit, batch_size)
        lengths = {config.window(n) for config, n in zip(self._sliced, shares, strict=True) if n}
        if len(lengths) > 1:
            raise ValueError(
                f"The buffers' shares of a batch, {list(shares)}, would have slices of "
                f"{sorted(lengths)} steps. Give every sampler the same slice_len."
            )
        return shares

    def check_batch_size(self, batch_size: int) -> None:
        self.shares(batch_size)

    def length(self, batch_size: int, world: int) -> int:
        raise TypeError("A Mixture never runs out.")

    def begin(self, seed: int, epoch: int, batch_size: int) -> MixedCursor:
        return MixedCursor(derive(seed, epoch), 0, [None] * len(self._feeds))

    def advance(
        self, cursor: MixedCursor, batch_size: int, rank: int, world: int, cycle: bool
    ) -> tuple[MixedRequest, MixedCursor]:
        key, batches, cursors, pieces = cursor.key, cursor.batches, list(cursor.cursors), []
        for member, share in enumerate(self.shares(batch_size)):
            schedule = self._feeds[member].schedule
            # Each rank walks through every rank's rows, so that all cursors stay the same.
            for turn in range(world if share else 0):
                try:
                    own = cursors[member] or schedule.begin(derive(key, member), 0, share)
                    requests, cursors[member] = schedule.take_rows(own, share)
                except NothingToSample as error:
                    error.member = member
                    raise
                for request in requests if turn == rank else ():
                    pieces.append((member, request))
        stage_key = derive(key, -1 - batches * world - rank)
        return (stage_key, pieces), MixedCursor(key, batches + 1, cursors)

    def deal_again(
        self, cursor: MixedCursor, batch_size: int, old_world: int, world: int
    ) -> MixedCursor:
        """The buffers' own cursors are the same for any number of ranks."""
        return cursor._replace(batches=-(-cursor.batches * old_world // world))
