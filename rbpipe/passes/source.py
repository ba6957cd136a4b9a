"""What a pass needs from whatever supplies the rows: a buffer, a mixture or Ray's shards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from rbpipe.checkpoint.snapshot import Restored, SavedRows
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.lock import Lock
from rbpipe.sampling.plans import NothingToSample
from rbpipe.store.store import Store
from rbpipe.threads import Patience


class Planned(Protocol):
    """A batch between its planning and its hand-over. Planning is followed by one of two calls."""

    @property
    def rows(self) -> int: ...

    def gather(self) -> None:
        """Copy its rows now, for a batch that is handed out under the same hold of the lock."""

    def keep(self) -> None:
        """Go on showing its rows as they are now, whenever and however often it is fetched."""

    @property
    def copies(self) -> int:
        """Goes up when it takes a copy of its rows, because they are about to change."""

    def fetch(self, pinned: bool = False) -> Any:
        """The batch, on any thread. Its leaves may be gathered straight into pinned memory."""

    def info(self) -> dict[str, Any]:
        """After a fetch, the batch's ``index`` and its kin."""

    def await_turn(self, patience: Patience) -> bool:
        """Wait until the limiter allows it. False if that will never be, after ``finish()``."""

    def is_allowed(self) -> bool:
        """Under the lock: whether the limiter still does."""

    def commit(self) -> None:
        """Under the lock, and with no wait: count it as handed out, or raise ``Lapsed``."""

    def release(self) -> None:
        """Let other batches have its rows. It needs no lock."""

    def renew(self) -> bool:
        """Under the lock: whether it can still be handed out. Then it has its rows again."""

    def state(self) -> dict[str, Any]:
        """Plain data for ``Source.revive``."""


class Source(ABC):
    """A *cursor* is immutable plain data that says how far an epoch has come."""

    identity: int  # locks are taken in this order
    stores: Sequence[Store] = ()  # those in this process
    exhausts = False  # whether an epoch runs out
    waits = False  # whether a consumer waits for rows, even with no timeout
    shared = False  # whether a copy in another process sees the same rows
    can_lapse = False  # whether a planned batch may have to be planned again
    uses_rows_up = False  # whether a row that one batch has is lost to the others
    is_remote = False  # whether even planning may wait for another machine
    is_inline = False  # whether a batch can be gathered and handed out as it is planned
    on_device: torch.device | None = None  # the accelerator that batches are gathered on

    @property
    @abstractmethod
    def lock(self) -> Lock:
        """It also guards the progress of this source's passes."""

    @abstractmethod
    def __len__(self) -> int:
        """Rows held."""

    # Epochs

    @abstractmethod
    def check_batch_size(self, batch_size: int) -> None: ...

    @abstractmethod
    def check_stacking(self) -> bool:
        """Raise unless batches can be stacked. Returns whether two small ones make a larger."""

    @abstractmethod
    def length(self, batch_size: int, world: int) -> int:
        """If it exhausts, the batches that each rank would get from an epoch begun now."""

    @abstractmethod
    def start(self, seed: int, epoch: int, batch_size: int) -> Any:
        """The cursor at the start of an epoch."""

    @abstractmethod
    def advance(
        self, cursor: Any, batch_size: int, rank: int, world: int, cycle: bool
    ) -> tuple[Any, Any] | None:
        """The request for this rank's next batch, and the cursor after it, the same on all ranks.

        At the epoch's end, None; or with ``cycle``, the first batch of the next.
        """

    @abstractmethod
    def reshare(self, cursor: Any, batch_size: int, old_world: int, world: int) -> Any:
        """The cursor from which other ranks share the rest."""

    @abstractmethod
    def era(self) -> tuple[int, int]:
        """How often all rows were dropped or replaced, and how often replaced."""

    # Batches

    @abstractmethod
    def plan(self, request: Any, is_next: bool = True) -> Planned:
        """Under the lock. ``is_next`` says that its consumer has no earlier batch to go on with."""

    @abstractmethod
    def watch(self, lack: NothingToSample) -> Callable[[Patience], bool]:
        """Under the same hold of the lock: a wait for more rows, which is False if in vain."""

    @abstractmethod
    def revive(self, state: dict[str, Any]) -> Planned: ...

    @property
    @abstractmethod
    def is_finished(self) -> bool:
        """Whether ``finish()`` was called."""

    @property
    @abstractmethod
    def has_ended(self) -> bool:
        """Whether endless passes stop: it is finished, and owes no rows and no samples."""

    @abstractmethod
    def totals(self) -> tuple[int, int]:
        """Rows written and rows handed out, as far as is known without waiting."""

    @abstractmethod
    def stats(self) -> dict[str, float]:
        """At least ``rows``, ``capacity``, ``written``, ``sampled`` and ``bytes``."""

    # Checkpoints

    @abstractmethod
    def signature(self) -> dict[str, Any]:
        """Plain data on which the meaning of cursors and planned batches depends."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Equal on ranks that hold the same rows."""

    @property
    @abstractmethod
    def is_live(self) -> bool:
        """Whether it is written during training, so that a checkpoint must hold its rows."""

    @abstractmethod
    def expect_writes(self, expected: bool) -> None:
        """Training begins: take the rows for a fixed dataset until written, unless ``expected``."""

    @abstractmethod
    def end_episodes(self) -> None:
        """Never join the next rows to those held."""

    @abstractmethod
    def save(
        self, prefix: str, rows: SavedRows, priorities: bool, unsaved: Unsaved | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Named parts of plain data, listed and packed under the lock, unless they are ``Later``.

        With ``unsaved``, the stores' rows are left to that.
        """

    @abstractmethod
    def load(self, drafts: ExitStack, saved: Mapping[str, Any], prefix: str) -> Restored:
        """Between saves, check a checkpoint. Its new tables last until ``drafts`` is closed."""

    # Other processes

    @abstractmethod
    def lane(self) -> int:
        """Differs between processes that sample the same rows, and is 0 in their creator."""

    @abstractmethod
    def check_worker(self, split: bool, new_pass: bool = False) -> None:
        """In a stock DataLoader's worker, raise if planning here would give wrong batches."""

    @abstractmethod
    def refresh(self) -> None:
        """A pass begins. Whatever other processes emptied or loaded so far comes before it."""
