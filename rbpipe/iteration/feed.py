"""What iteration needs from whatever supplies the rows: a buffer, a mixture or a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, Protocol

import torch

from rbpipe.checkpoint.snapshot import Restored, SavedRows
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.sampling.plans import NothingToSample


class Patience(NamedTuple):
    """How a consumer waits."""

    timeout: float | None  # None leaves it to the feed: its limiter's, or no wait for empty ones
    started: float  # time.monotonic() when the consumer asked
    abandoned: Callable[[], bool]  # becomes true, with a wake(), when the consumer has gone

    def deadline(self, usual_timeout: float | None) -> float | None:
        timeout = usual_timeout if self.timeout is None else self.timeout
        return None if timeout is None else self.started + timeout


class Ticket(Protocol):
    """A batch that is on its way."""

    @property
    def rows(self) -> int: ...

    @property
    def copies(self) -> int:
        """Goes up when it takes a copy of its rows because they are about to change."""

    def fetch(self, pinned: bool = False) -> Any:
        """The batch, whose leaves may be gathered straight into pinned memory.

        A ticket that was planned ahead gives the same rows anew, to any thread and however often.
        It also has ``save``, which gives plain data for ``Feed.revive``.
        """

    def info(self) -> dict[str, Any]:
        """After a fetch, the batch's ``index`` and its kin."""


class Schedule(Protocol):
    """The arithmetic of epochs and ranks, over a *cursor* that is immutable plain data."""

    @property
    def exhausts(self) -> bool:
        """Whether a pass runs out."""

    @property
    def can_fill_up(self) -> bool:
        """Whether two smaller batches make one of their joint size."""

    def check_batch_size(self, batch_size: int) -> None: ...

    def length(self, batch_size: int, world: int) -> int:
        """If it exhausts, the batches that each rank would get from a pass begun now."""

    def begin(self, seed: int, epoch: int, batch_size: int) -> Any:
        """The cursor at the start of an epoch."""

    def advance(
        self, cursor: Any, batch_size: int, rank: int, world: int, cycle: bool
    ) -> tuple[Any, Any] | None:
        """The request for this rank's next batch, and the cursor after it, the same on all ranks.

        At the epoch's end, None; or with ``cycle``, the first batch of the next.
        """

    def deal_again(self, cursor: Any, batch_size: int, old_world: int, world: int) -> Any:
        """The cursor from which other ranks share the rest."""


class Gate(Protocol):
    """Waiting for rows and for the limiter, and counting what is handed out."""

    @property
    def limits(self) -> bool:
        """Whether ``await_turn`` can make a consumer wait."""

    @property
    def finished(self) -> bool:
        """Whether ``finish()`` was called."""

    @property
    def ended(self) -> bool:
        """Whether endless passes should stop: ``finish()`` was called, and nothing is owed."""

    def check_batch_size(self, batch_size: int) -> None: ...

    def totals(self) -> tuple[int, int]:
        """Rows written and rows handed out, as far as is known without waiting."""

    def await_turn(self, ticket: Any, patience: Patience) -> bool:
        """Wait until the ticket may be handed out; with None, until one may be drawn.

        False if that time will never come, after ``finish()`` or when the consumer has gone.
        """

    def hand_over(self, ticket: Any, move_on: Callable[[], None]) -> bool:
        """Count the ticket and call ``move_on``, as one. False if its turn has passed."""

    def await_rows(self, patience: Patience, written: int, error: NothingToSample) -> bool:
        """After a draw found nothing at ``written`` rows, wait for more. False if in vain."""

    def wake(self) -> None:
        """Make waiting consumers look again."""


class Saver(Protocol):
    """The rows' side of a checkpoint."""

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """Nothing changes while it is held."""

    def between_saves(self) -> AbstractContextManager[Any]:
        """The lock, once no save has rows to read. It refuses a user's code inside a call."""

    def unsaved(self) -> Unsaved | None:
        """For a save that is about to begin, if ``parts`` can leave the rows to be read later."""

    def is_held_here(self) -> bool: ...

    def signature(self) -> dict[str, Any]:
        """Plain data on which the meaning of cursors and tickets depends."""

    def fingerprint(self) -> str:
        """Equal on ranks that hold the same rows."""

    @property
    def live(self) -> bool:
        """Whether a checkpoint of training must hold rows."""

    def expect_writes(self, expected: bool) -> None:
        """Training begins: take the rows for a fixed dataset until written, unless ``expected``."""

    def end_episodes(self) -> None:
        """Never join the next rows to those held."""

    def parts(
        self, prefix: str, rows: SavedRows, priorities: bool, unsaved: Unsaved | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Named pieces of plain data, listed and packed under the lock, unless they are ``Later``.

        With ``unsaved``, the rows are left to that.
        """

    def restore(self, drafts: ExitStack, saved: Mapping[str, Any], prefix: str) -> Restored:
        """Between saves, check a checkpoint. Its new tables last until ``drafts`` is closed."""


class Feed(ABC):
    """Turns a schedule's requests into tickets.

    Planning runs on the consumer's thread, in order.
    """

    schedule: Schedule
    gate: Gate
    saver: Saver
    # How often all rows were dropped or replaced, and how often replaced.
    era: Callable[[], tuple[int, int]]
    on_device: torch.device | None = None  # the accelerator that batches are gathered on
    shared = False  # whether a copy in another process sees the same rows
    can_lapse = False  # whether a planned batch may have to be planned again; see `renew`
    uses_rows_up = False  # whether a row that one batch has is lost to the others

    @abstractmethod
    def __len__(self) -> int:
        """Rows held."""

    @abstractmethod
    def draw(self, request: Any, ahead: bool) -> Ticket:
        """Plan a batch. ``ahead`` means that rows may change before it is fetched."""

    def draw_later(self, request: Any) -> Ticket:
        """Plan a batch that comes after others of its pass."""
        return self.draw(request, True)

    def renew(self, tickets: list[Any]) -> bool:
        """Whether these planned batches can still be handed out. They have their rows again."""
        return True

    def release(self, ticket: Any) -> None:
        """Let other batches have this one's rows, until it is renewed."""
        return

    def take(self, request: Any, move_on: Callable[[], None]) -> Ticket:
        """``draw`` and ``hand_over`` at once, where the gate sets no limits."""
        ticket = self.draw(request, False)
        self.gate.hand_over(ticket, move_on)
        return ticket

    @abstractmethod
    def revive(self, saved: dict[str, Any]) -> Ticket: ...

    @abstractmethod
    def stats(self) -> dict[str, float]:
        """At least ``rows``, ``capacity``, ``written``, ``sampled`` and ``bytes``."""

    @abstractmethod
    def lane(self) -> int:
        """Differs between processes that sample one shared feed, and is 0 in its creator."""

    def check_stacking(self) -> None:
        """Raise if several batches cannot be taken as one."""
        return

    def before_pass(self) -> None:
        """A pass is about to begin."""
        return

    def follow_gpu(self, gpu: torch.device) -> None:
        """Rows that were put on "cuda", with no number, go to this one."""
        return

    def copy_version(self) -> int:
        """Changes when a worker's copy goes out of date, so that it cannot serve another pass."""
        return 0

    def check_worker(self, split: bool, new_pass: bool = False) -> None:
        """In a stock DataLoader's worker, raise if planning here would give wrong batches."""
        return
