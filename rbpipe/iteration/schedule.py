"""One sampler's epochs, and each rank's share of them."""

from collections.abc import Callable

from rbpipe.native import derive
from rbpipe.sampling import samplers
from rbpipe.sampling.plans import Cursor, NothingToSample, Order, Request
from rbpipe.state.setup import Setup


class SamplerSchedule:
    def __init__(self, setup: Setup, order_now: Callable[[int], Order]) -> None:
        """``order_now`` gives the anchors of an epoch that starts now, for a slice length."""
        self._setup, self._sampler, self._order_now = setup, setup.sampler, order_now
        self.exhausts = setup.sampler.exhausts

    @property
    def can_fill_up(self) -> bool:
        return self._setup.slices is None or self._setup.slices.num_slices is None

    def check_batch_size(self, batch_size: int) -> None:
        self._setup.window(batch_size)

    def _steps(self, anchors: int, per_batch: int, world: int) -> int:
        full, rest = divmod(anchors, per_batch * world)
        if self._sampler.drop_last and not full:
            raise NothingToSample(
                f"drop_last=True leaves no batch: an epoch has {anchors} rows or slices, and a "
                f"step takes {per_batch * world}. Write more, or lower the batch size."
            )
        return full + bool(rest and not self._sampler.drop_last)

    def length(self, batch_size: int, world: int) -> int:
        window = self._setup.window(batch_size)
        return self._steps(self._order_now(window).size, batch_size // window, world)

    def begin(self, seed: int, epoch: int, batch_size: int) -> Cursor:
        window, order = self._setup.window(batch_size), None
        if self.exhausts:
            samplers.check(self._sampler)
            order = self._order_now(window)
        return Cursor(seed, epoch, derive(seed, epoch), 0, 0, window, order)

    def advance(
        self, cursor: Cursor, batch_size: int, rank: int, world: int, cycle: bool
    ) -> tuple[Request, Cursor] | None:
        seed, epoch, key, batches, taken, epoch_window, order = cursor
        window = self._setup.window(batch_size) if self._setup.slices else 1
        size = batch_size // window
        if order is None:
            request = Request(key, batches * world + rank, size, window)
            return request, Cursor(seed, epoch, key, batches + 1, 0, window, None)
        total = order.size
        if world == 1:
            start, count = taken, min(size, total - taken)
            if count < size and self._sampler.drop_last:
                self._steps(total, size, 1)  # raises if the epoch has no batch at all
                count = 0
        else:
            start, count = self._share(total, size, batches, rank, world)
        if count <= 0 or window != epoch_window:
            following = self.begin(seed, epoch + 1, batch_size) if cycle else None
            return following and self.advance(following, batch_size, rank, world, False)
        request = Request(key, batches, count, window, order, start * world + rank, world)
        return request, Cursor(seed, epoch, key, batches + 1, taken + size, window, order)

    def take_rows(self, cursor: Cursor, rows: int) -> tuple[list[Request], Cursor]:
        """Requests for exactly ``rows`` rows, running on into the next epoch if need be."""
        requests, left = [], rows // self._setup.window(rows) if self._setup.slices else rows
        while left:
            step = self.advance(cursor, rows, 0, 1, True)
            assert step is not None
            request, cursor = step
            if request.anchors > left:
                request = request._replace(anchors=left)
                cursor = cursor._replace(anchors=request.start + left)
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
