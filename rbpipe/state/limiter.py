"""Making writers and samplers wait for each other."""

import threading
import time
from collections.abc import Callable
from typing import Any

from rbpipe.arguments import amount, count
from rbpipe.storage.counters import LARGEST_BATCH, LARGEST_WRITE, SAMPLED, WRITTEN

_FIRST_POLL, _LONGEST_POLL = 1e-4, 5e-3


class BufferFinished(RuntimeError):
    """``finish()`` was called: a write is refused, or ``sample()`` would wait for ever."""


class WaitTimeout(TimeoutError):
    """A wait ran out, as opposed to a ``TimeoutError`` that a stage raised."""


class RateLimiter:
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

    def __init__(
        self,
        samples_per_insert: float | None = None,
        min_size: int = 1,
        tolerance: float | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        if (samples_per_insert is None) != (tolerance is None):
            raise ValueError("Give samples_per_insert and tolerance together, or neither.")
        self.samples_per_insert = samples_per_insert and amount(
            "samples_per_insert", samples_per_insert
        )
        if self.samples_per_insert == 0:
            raise ValueError("samples_per_insert must be above 0. For no ratio, pass None.")
        self.min_size = count("min_size", min_size)
        self.tolerance = None if tolerance is None else amount("tolerance", tolerance)
        self.timeout = None if timeout is None else amount("timeout", timeout)

    def _check_capacity(self, capacity: int) -> None:
        if self.min_size > capacity:
            raise ValueError(
                f"min_size={self.min_size} can never be reached, since the storage holds "
                f"{capacity} rows. Lower it, or raise max_size."
            )

    def _check_sizes(self, counters: Any, write: int = 1, batch: int = 1) -> None:
        """Both sides can be stuck at once only if one step of each spans the whole band."""
        if self.samples_per_insert is None or self.tolerance is None:
            return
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
        self._changed = threading.Condition()
        self.count = 0

    def wait(self, attempt: Callable[[], Any], deadline: float | None, what: str) -> Any:
        """Call ``attempt`` after each change, until it returns something other than None."""
        pause = _FIRST_POLL
        with self._changed:
            self.count += 1
            try:
                while (result := attempt()) is None:
                    left = None if deadline is None else deadline - time.monotonic()
                    if left is not None and left <= 0:
                        raise WaitTimeout(f"Timed out waiting for {what}.")
                    self._changed.wait(min(pause, left or pause) if self._polls else left)
                    pause = min(2 * pause, _LONGEST_POLL)
                return result
            finally:
                self.count -= 1

    def wake(self) -> None:
        """Call without the buffer's lock, which a waiter takes inside this one."""
        if self.count:
            with self._changed:
                self._changed.notify_all()

    def __reduce__(self) -> tuple[Any, ...]:
        return Waiters, (self._polls,)


def deadline_after(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout
