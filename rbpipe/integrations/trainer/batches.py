"""A loader as Lightning gets it."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rbpipe import ReplayLoader
from rbpipe.integrations.trainer.journal import Journal
from rbpipe.internals import Epochs, from_all_ranks

ENDLESS = 10**9


class Batches:
    """Always has a length, and no state of its own.

    Without a length Lightning fetches a batch ahead, which a resume would skip. A loader's state it
    would save for the first rank only, and often not restore.
    """

    batch_sampler = None  # Lightning expects one beside `sampler`

    def __init__(
        self,
        loader: ReplayLoader,
        epochs: Epochs,
        *,
        endless_length: int = ENDLESS,
        journal: Journal | None = None,
        on_set_epoch: Callable[[], None] | None = None,
    ) -> None:
        self.loader, self.epochs, self.journal = loader, epochs, journal
        self.planned_length: int | None = None  # as Lightning was last told
        self.resumed_length: int | None = None  # of a saved epoch, which writes do not lengthen
        self.tells_epoch = False  # whether the loader is a subclass's own, and is told each epoch
        self._endless_length, self._on_set_epoch = endless_length, on_set_epoch
        self._iterator: Any = None

    @property
    def sampler(self) -> "Batches":
        return self

    def set_epoch(self, epoch: int) -> None:
        if self.tells_epoch:
            self.loader.sampler.set_epoch(epoch)
        if self._on_set_epoch is not None:
            self._on_set_epoch()

    def __len__(self) -> int:
        if self.epochs.endless:
            return self._endless_length
        return self.resumed_length or len(self.loader)

    def length_has_changed(self) -> bool:
        """Every rank calls this, and all get the same answer."""
        before, self.planned_length = self.planned_length, len(self)
        if len(lengths := set(from_all_ranks(self.planned_length))) > 1:
            raise ValueError(
                f"The ranks' epochs have {sorted(lengths)} batches, so some would wait for ever "
                "for the others. Set batches_per_epoch."
            )
        return before not in (None, self.planned_length)

    def check_length(self) -> None:
        """At an epoch's first batch, after the last hook that could have written rows."""
        if self.planned_length is not None and len(self) > self.planned_length:
            warnings.warn(
                "The buffer grew after Lightning had set this epoch's length, so the epoch leaves "
                "out some rows. Write in on_train_epoch_end, or set batches_per_epoch.",
                stacklevel=2,
            )

    def __iter__(self) -> Iterator[Any]:
        self._end_epoch()
        self._iterator = iter(self.loader)
        return _Recorded(self._iterator, self)

    # Without these two, Lightning warns on a resume that the loader cannot follow.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:  # the checkpoint was saved with a bare loader
            self.loader.load_state_dict(state)

    def _end_epoch(self) -> None:
        if self._iterator is not None:
            self._iterator.close()

    def close(self) -> None:
        self._end_epoch()
        self.epochs.stop_workers()


class _Recorded(Iterator[Any]):
    """First the batches that a resume repeats, then the loader's, each noted in the journal."""

    def __init__(self, batches: Any, owner: Batches) -> None:
        self._batches, self._owner = batches, owner

    def __next__(self) -> Any:
        journal = self._owner.journal
        if journal is None:
            return next(self._batches)
        if journal.has_batch_to_repeat:
            return journal.repeat_batch()
        batch = next(self._batches)
        journal.batch_arrives(batch)
        return batch

    def close(self) -> None:
        self._batches.close()
