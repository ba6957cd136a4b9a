"""Making writers and samplers wait for each other."""

from collections.abc import Callable
from typing import Any, ClassVar

from rbpipe.arguments import count, optional_amount
from rbpipe.kernels.counters import COUNTERS, LARGEST_BATCH, LARGEST_WRITE, SAMPLED, WRITTEN
from rbpipe.sampling.plans import NothingToSample
from rbpipe.settings import Settable, Setting
from rbpipe.threads import Patience

LONGEST_POLL = 5e-3
AWAITED_BY_BATCHES = "the rate limiter to allow a batch"


class BufferFinished(RuntimeError):
    """``finish()`` was called: a write is refused, or ``sample()`` would wait for ever.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100))
        >>> buffer.finish()
        >>> buffer.add({"x": 0})
        Traceback (most recent call last):
        rbpipe.store.limiter.BufferFinished: finish() was called, ...
    """


def _ratio(name: str, value: Any) -> float | None:
    if (ratio := optional_amount(name, value)) == 0:
        raise ValueError(f"{name} must be above 0. For no ratio, pass None.")
    return ratio


class RateLimiter(Settable):
    """Holds sampling back until there are enough rows, and keeps both sides near a ratio.

    With ``surplus = samples_per_insert * (rows written - min_size) - rows sampled``, a write waits
    if it would take the surplus above ``tolerance``, and a batch if it would take it below
    ``-tolerance``. A batch counts when it is handed out, so prefetch uses none of the tolerance.

    Example:
        >>> from rbpipe import LazyTensorStorage, RateLimiter, ReplayBuffer
        >>> limiter = RateLimiter(samples_per_insert=2, min_size=10, tolerance=8, timeout=0.01)
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), limiter=limiter, batch_size=4)
        >>> slots = buffer.extend({"x": list(range(10))})
        >>> batches = buffer.sample(), buffer.sample()
        >>> try:
        ...     buffer.sample()  # must wait for a writer
        ... except TimeoutError as error:
        ...     print(error)
        Timed out waiting for the rate limiter to allow a batch.

    Args:
        samples_per_insert: Rows sampled for each row written, or None for no ratio.
        min_size: Rows to hold before any is sampled.
        tolerance: How many sampled rows either side may be ahead. Needed with a ratio.
        timeout: Seconds after which a wait raises ``TimeoutError``. By default there is no limit.
    """

    _SETTINGS: ClassVar = {
        "samples_per_insert": Setting(_ratio),
        "min_size": Setting(count),
        "tolerance": Setting(optional_amount),
        "timeout": Setting(optional_amount),
    }

    def __init__(
        self,
        samples_per_insert: float | None = None,
        min_size: int = 1,
        tolerance: float | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        self.samples_per_insert, self.min_size = samples_per_insert, min_size
        self.tolerance, self.timeout = tolerance, timeout
        if (samples_per_insert is None) != (tolerance is None):
            raise ValueError("Give samples_per_insert and tolerance together, or neither.")


def too_few_rows() -> NothingToSample:
    lack = NothingToSample("The buffer holds fewer rows than its limiter's min_size.")
    lack.awaited = AWAITED_BY_BATCHES
    return lack


def check_capacity(limiter: RateLimiter | None, capacity: int) -> None:
    if limiter is not None and limiter.min_size > capacity:
        raise ValueError(
            f"min_size={limiter.min_size} can never be reached, since the storage holds "
            f"{capacity} rows. Lower it, or raise max_size."
        )


class Ledger:
    """A limiter's verdicts on some counters."""

    def __init__(self, limiter: RateLimiter, counters: Any = None) -> None:
        self.limiter, self._counters = limiter, [0] * COUNTERS if counters is None else counters

    def totals(self) -> dict[str, int]:
        return {"written": self._counters[WRITTEN], "sampled": self._counters[SAMPLED]}

    def count(self, written: int, sampled: int) -> None:
        """For a ledger with counters of its own."""
        self._counters[WRITTEN] += written
        self._counters[SAMPLED] += sampled

    def check_sizes(self, write: int = 1, batch: int = 1) -> None:
        """Both sides can be stuck at once only if one step of each spans the whole band."""
        ratio, tolerance = self.limiter.samples_per_insert, self.limiter.tolerance
        if ratio is None:
            return
        if tolerance is None:
            raise ValueError("The limiter has a samples_per_insert, so set its tolerance too.")
        counters = self._counters
        write, batch = max(write, counters[LARGEST_WRITE]), max(batch, counters[LARGEST_BATCH])
        if (needed := (write * ratio + batch) / 2) > tolerance:
            raise ValueError(
                f"With tolerance={tolerance:g}, a write of {write} rows and a batch of {batch} "
                f"could wait for each other for ever. Raise it to {needed:g}, or make them smaller."
            )
        counters[LARGEST_WRITE], counters[LARGEST_BATCH] = write, batch

    def _surplus(self, writing: int = 0, sampling: int = 0) -> float:
        limiter, counters = self.limiter, self._counters
        if limiter.samples_per_insert is None:
            return 0
        owed = limiter.samples_per_insert * (counters[WRITTEN] + writing - limiter.min_size)
        return float(owed - counters[SAMPLED] - sampling)

    def may_write(self, held: int, rows: int) -> bool:
        if held < self.limiter.min_size:
            return True
        self.check_sizes(write=rows)
        return self._surplus(writing=rows) <= (self.limiter.tolerance or 0)

    def holds_back_writers(self, held: int) -> bool:
        return not self.may_write(held, max(self._counters[LARGEST_WRITE], 1))

    def may_sample(self, held: int, rows: int) -> bool:
        if held < self.limiter.min_size or not rows:
            return held >= self.limiter.min_size
        self.check_sizes(batch=rows)
        return self._surplus(sampling=rows) >= -(self.limiter.tolerance or 0)


class Waiters:
    """The calls that wait for a buffer to change.

    A change in another process is found by polling: no condition variable between processes
    survives the death of one that uses it.
    """

    def __init__(self, polls: bool) -> None:
        self.polls = polls
        self.calls: set[Patience] = set()

    def wait(
        self, attempt: Callable[[], Any], patience: Patience, timeout: float | None, what: Any
    ) -> Any:
        """Call ``attempt`` after each change, until it returns something other than None."""
        if (result := attempt()) is not None:
            return result
        try:
            self.calls.add(patience)
            return patience.wait(attempt, timeout, what, LONGEST_POLL if self.polls else None)
        finally:
            self.calls.discard(patience)

    def wake(self) -> None:
        for patience in self.calls.copy():
            patience.wake()


def timeout_of(own: float | None, limiter: RateLimiter | None) -> float | None:
    """A call's own, or else the limiter's."""
    return limiter.timeout if limiter and own is None else own
