"""The replay buffer."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from rbpipe.arguments import KeyLike, as_key, optional_count, spell, spell_bytes
from rbpipe.batch import with_cuts
from rbpipe.checkpoint.snapshot import Snapshots
from rbpipe.iteration.draws import BufferFeed
from rbpipe.iteration.source import ReplaySource, choose_seed
from rbpipe.pipeline.stage import Transform
from rbpipe.sampling.planner import Plan
from rbpipe.sampling.samplers import PrioritizedSampler, RandomSampler, Sampler
from rbpipe.sampling.views import View
from rbpipe.schema import declared_dtypes, lookup
from rbpipe.state.addressing import ids_in_slots, integers
from rbpipe.state.contents import Contents
from rbpipe.state.limiter import RateLimiter
from rbpipe.state.writer import Writer
from rbpipe.storage.kinds import Storage


class ReplayBuffer(ReplaySource):
    """Holds rows and yields batches of them. Any thread may write or read.

    Example:
        >>> from rbpipe import LazyTensorStorage
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(1000), batch_size=4)
        >>> slots = buffer.extend({"observation": torch.zeros(10, 3)})
        >>> buffer.sample()["observation"].shape
        torch.Size([4, 3])

    Args:
        storage: How many rows to hold, and where.
        sampler: Which rows make a batch. By default, ``RandomSampler()``.
        batch_size: Rows in a batch; for slices, steps.
        prefetch: Batches to prepare ahead, in the background. By default none, or as many as the
            stages' concurrency needs.
        transform: A function, a ``Stage``, or a list of them, applied to each batch.
        views: ``NStep`` and ``FrameStack``, computed when a batch is read.
        pin_memory: Put batches in pinned memory.
        device: Move batches to this device.
        seed: Fixes the batches. By default it is drawn from torch's global generator.
        generator: Draw the seed from this generator instead.
        dtypes: The types of columns, by key, where the first write should not decide.
        text: Whether strings come back as ``"str"``, or as int64 ``"ids"`` for ``decode``.
        priority_key: The field that ``update_tensordict_priority`` reads. If written rows have it,
            it gives their first priorities.
        limiter: Makes writers and samplers wait for each other.
    """

    def __init__(
        self,
        *,
        storage: Storage,
        sampler: Sampler | None = None,
        batch_size: int | None = None,
        prefetch: int | None = None,
        transform: Transform = None,
        views: Sequence[View] | View | None = None,
        pin_memory: bool = False,
        device: str | torch.device | None = None,
        seed: int | None = None,
        generator: torch.Generator | None = None,
        dtypes: Mapping[Any, Any] | None = None,
        text: Literal["str", "ids"] = "str",
        priority_key: KeyLike = "td_error",
        limiter: RateLimiter | None = None,
    ) -> None:
        if text not in ("str", "ids"):
            raise ValueError(f"text is 'str' or 'ids', not {text!r}.")
        if getattr(storage, "holds_objects", False) and (dtypes or text != "str"):
            raise ValueError("dtypes and text set up columns, and ListStorage has none.")
        views = [views] if isinstance(views, View) else list(views or ())
        declared, size = declared_dtypes(dtypes), optional_count("batch_size", batch_size)
        contents = Contents(
            storage, sampler or RandomSampler(), views, limiter, text == "str", size
        )
        self._contents = contents
        self._writer = Writer(contents, declared, as_key(priority_key))
        try:
            if declared and contents.read_only:
                raise ValueError("A dataset's types are fixed. Convert them in a transform.")
            super().__init__(
                BufferFeed(contents, Snapshots(contents, declared)),
                batch_size=size,
                prefetch=prefetch,
                transform=transform,
                pin_memory=pin_memory,
                device=device,
                seed=choose_seed(seed, generator),
            )
        except BaseException:
            contents.change(contents.close)
            raise

    @property
    def storage(self) -> Storage:
        return self._contents.storage

    @property
    def sampler(self) -> Sampler:
        return self._contents.sampler

    @property
    def needs_episodes(self) -> bool:
        """Whether the order of rows matters, so that each environment needs its own stream."""
        return self._contents.needs_episodes or bool(self.storage.share_next)

    def add(self, row: Any, *, stream: int | Sequence[int] | None = None, mask: Any = None) -> Any:
        """Write one row and return its slot; or, with ``ndim=2``, one for each stream.

        Args:
            row: The row. For several streams, each field has them along its first axis.
            stream: Write to this stream only, or to these.
            mask: One boolean for each stream given; those that are false get nothing.
        """
        return self._writer.add(row, stream, mask)

    def extend(self, rows: Any, *, stream: int | Sequence[int] | None = None) -> torch.Tensor:
        """Write rows, oldest first, and return their slots.

        Args:
            rows: A list of rows, or fields shaped ``[rows, ...]``; for several streams,
                ``[streams, time, ...]``.
            stream: With ``ndim=2``, write to this stream only, or to these.
        """
        return self._writer.extend(rows, stream)

    def end_episodes(self, *, stream: int | Sequence[int] | None = None) -> None:
        """Never join the next row to the newest. Call it on a reset that set no end flag."""
        self._writer.end_episodes(stream)

    def update_rows(self, batch: Any, keys: KeyLike | Sequence[KeyLike]) -> int:
        """Write a batch's fields back to those of its rows that are still held; returns how many.

        ``keys`` is one key, or a *list* of keys: a tuple is one nested key.
        """
        return self._writer.update_rows(batch, keys)

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of a batch's rows that are still held, or of the rows in some slots.

        ``priority`` has one value a row, or one for all. For ``[slices, time]`` it may have one a
        slice, which goes to the slice's first step.
        """
        self._writer.update_priority(index, priority)

    def update_tensordict_priority(self, batch: Any) -> None:
        """``update_priority`` with the batch's own ``priority_key`` field."""
        self.update_priority(batch, priority_field(batch, self._writer.priority_key))

    def empty(self) -> None:
        """Drop every row. The schema stays, and row ids are not reused."""
        self._writer.empty()

    def finish(self) -> None:
        """Say that no more rows will come: writes fail, waiters wake, and endless passes end."""
        self._contents.change(self._contents.finish)

    def close(self) -> None:
        """End every pass and release the storage. Other processes keep a shared one."""
        super().close()
        self._contents.change(self._contents.close)
        self._forget_passes()

    def __getitem__(self, slots: Any) -> Any:
        """The rows in a slot, a slice of slots or a tensor of them, with no view or transform."""
        contents = self._contents

        def gather() -> tuple[Any, Any, Any]:
            contents.check_open()
            if contents.parts is None:
                raise IndexError("The buffer is empty. Write rows with add() or extend() first.")
            ids, shape = ids_in_slots(contents.parts.table.timeline, slots)
            return contents.parts, contents.parts.plain_reader.gather(Plan(ids), reuse=False), shape

        (table, _, _, reader), gathered, shape = contents.hold(gather)
        contents.check_disk_copy()
        rows = reader.assemble(gathered)
        if shape is None or len(shape) == 1:
            if contents.read_only:
                return with_cuts(rows, table.unmarked_starts(gathered.plan.ids))
            return rows
        return rows.unflatten(0, shape) if shape else rows[0]

    def __setitem__(self, slots: Any, rows: Any) -> None:
        raise TypeError("Read the rows, change their fields, and pass them to update_rows().")

    def episodes(self) -> list[torch.Tensor]:
        """The slots of each run of consecutive steps: stream by stream, oldest first."""
        if self.storage.device is not None and not self.needs_episodes:
            raise ValueError("A storage on a device follows episodes only for slices or views.")
        return self._contents.hold(self._episodes)

    def _episodes(self) -> list[torch.Tensor]:
        if self._contents.parts is None or not self._contents.held():
            return []
        timeline = self._contents.parts.table.timeline
        slots = torch.from_numpy(timeline.slots_of(timeline.ids_of(timeline.held())))
        return list(slots.split(timeline.episodes().lengths.tolist()))

    def decode(self, ids: Any) -> Any:
        """The strings behind the ids of ``text="ids"``, in nested lists of the same shape."""

        def look_up() -> Any:
            parts = self._contents.parts
            if parts is None or parts.table.text is None:
                raise ValueError("The buffer holds no strings.")
            return parts.table.text.lookup(integers(ids, "Text ids"))

        return self._contents.hold(look_up)

    def __repr__(self) -> str:
        stats, parts = self._feed.stats(), self._contents.parts
        fields = parts.table.schema.fields.items() if parts else ()
        head = (
            f"{type(self).__name__}({stats['rows']:,} of {stats['capacity']:,} rows, "
            f"{spell_bytes(stats['bytes'])}, {type(self.storage).__name__}, "
            f"{type(self.sampler).__name__}, batch_size={self.batch_size}"
        )
        lines = "".join(f"\n  {spell(key)}: {field.describe()}" for key, field in fields)
        return f"{head}{lines}{lines and chr(10)})"


def priority_field(batch: Any, key: tuple[str, ...]) -> torch.Tensor:
    found = lookup(key, {as_key(name): None for name in batch.keys(True, True)})
    if found is None:
        raise ValueError(
            f"The batch has no {spell(key)}. Put each row's priority there, or name another field "
            "with priority_key=."
        )
    return batch.get(found)


class TensorDictReplayBuffer(ReplayBuffer):
    """``ReplayBuffer`` under TorchRL's name for one that holds TensorDicts."""


class TensorDictPrioritizedReplayBuffer(ReplayBuffer):
    """A ``ReplayBuffer`` with ``PrioritizedSampler(alpha=alpha, beta=beta, eps=eps)``."""

    def __init__(
        self, *, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-8, **buffer: Any
    ) -> None:
        super().__init__(sampler=PrioritizedSampler(None, alpha, beta, eps), **buffer)
