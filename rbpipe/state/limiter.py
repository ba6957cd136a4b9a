"""Making writers and samplers wait for each other."""

import time
from collections.abc import Callable
from typing import Any, ClassVar

from rbpipe.arguments import count, optional_amount
from rbpipe.atomic import Change
from rbpipe.settings import Settable, Setting, Use
from rbpipe.storage.counters import LARGEST_BATCH, LARGEST_WRITE, SAMPLED, WRITTEN
from rbpipe.threads import Bell

_FIRST_POLL, _LONGEST_POLL = 1e-4, 5e-3


class BufferFinished(RuntimeError):
    """``finish()`` was called: a write is refused, or ``sample()`` would wait for ever."""


class WaitTimeout(TimeoutError):
    """A wait ran out, as opposed to a ``TimeoutError`` that a stage raised."""


def _ratio(name: str, value: Any) -> float | None:
    if (ratio := optional_amount(name, value)) == 0:
        raise ValueError(f"{name} must be above 0. For no ratio, pass None.")
    return ratio


class RateLimiter(Settable):
    """Holds sampling back until there are enough rows, and keeps both sides near a ratio.

    With ``surplus = samples_per_insert * (rows written - min_size) - rows sampled``, a write waits
    if it would take the surplus above ``tolerance``, and a batch if it would take it below
    ``-tolerance``. A batch counts when it is handed out, so prefetch uses none of the tolerance.

    Args:
        samples_per_insert: Rows sampled for each row written, or None for no ratio.
        min_size: Rows to hold before any is sampled.
        tolerance: How many sampled rows either side may be ahead. Needed with a ratio.
        timeout: Seconds after which a wait raises ``TimeoutError``. By default there is no limit.
    """

    _SETTINGS: ClassVar = {
        "samples_per_insert": Setting(_ratio, Use.SHARDS),
        "min_size": Setting(count, Use.SHARDS),
        "tolerance": Setting(optional_amount, Use.SHARDS),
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

    def __repr__(self) -> str:
        settings = (f"{name}={getattr(self, name)}" for name in self._SETTINGS)
        return f"RateLimiter({', '.join(settings)})"

    def _check_capacity(self, capacity: int) -> None:
        if self.min_size > capacity:
            raise ValueError(
                f"min_size={self.min_size} can never be reached, since the storage holds "
                f"{capacity} rows. Lower it, or raise max_size."
            )

    def _check_sizes(self, counters: Any, write: int = 1, batch: int = 1) -> None:
        """Both sides can be stuck at once only if one step of each spans the whole band."""
        if self.samples_per_insert is None:
            return
        if self.tolerance is None:
            raise ValueError("The limiter has a samples_per_insert, so set its tolerance too.")
        write, batch = max(write, counters[LARGEST_WRITE]), max(batch, counters[LARGEST_BATCH])
        needed = (write * self.samples_per_insert + batch) / 2
        if needed > self.tolerance:
            raise ValueError(
                f"With tolerance={self.tolerance:g}, a write of {write} rows and a batch of "
                f"{batch} could wait for each other for ever. Raise it to {needed:g}, or make them "
                "smaller."
            )
        counters[LARGEST_WRITE], counters[LARGEST_BATCH] = write, batch

    def _surplus(self, counters: Any, writing: int = 0, sampling: int = 0) -> float:
        if self.samples_per_insert is None:
            return 0
        owed = self.samples_per_insert * (counters[WRITTEN] + writing - self.min_size)
        return float(owed - counters[SAMPLED] - sampling)

    def _may_write(self, counters: Any, held: int, rows: int) -> bool:
        if held < self.min_size:
            return True
        self._check_sizes(counters, write=rows)
        return self._surplus(counters, writing=rows) <= (self.tolerance or 0)

    def _holds_back_writers(self, counters: Any, held: int) -> bool:
        return not self._may_write(counters, held, max(counters[LARGEST_WRITE], 1))

    def _may_sample(self, counters: Any, held: int, rows: int) -> bool:
        if held < self.min_size or not rows:
            return held >= self.min_size
        self._check_sizes(counters, batch=rows)
        return self._surplus(counters, sampling=rows) >= -(self.tolerance or 0)


class Waiters:
    """Where threads wait for a buffer to change.

    A change in another process is found by polling: no condition variable between processes
    survives the death of one that uses it.
    """

    def __init__(self, polls: bool) -> None:
        self._polls = polls
        self._bells: set[Bell] = set()

    @property
    def count(self) -> int:
        return len(self._bells)

    def wait(self, attempt: Callable[[], Any], deadline: float | None, what: str) -> Any:
        """Call ``attempt`` after each change, until it returns something other than None."""
        if (result := attempt()) is not None:
            return result
        pause, bell = _FIRST_POLL, Bell()
        try:
            self._bells.add(bell)
            while True:
                bell.reset()
                if (result := attempt()) is not None:
                    return result
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    raise WaitTimeout(f"Timed out waiting for {what}.")
                bell.wait(min(pause, left or pause) if self._polls else left)
                pause = min(2 * pause, _LONGEST_POLL)
        finally:
            self._bells.discard(bell)

    def wake(self, change: Change) -> None:
        for bell in self._bells.copy():
            change.call(bell.ring, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Waiters, (self._polls,)


def deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout
