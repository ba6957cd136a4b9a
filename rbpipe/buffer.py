"""The replay buffer."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from rbpipe.arguments import (
    MOST_AT_ONCE,
    KeyLike,
    amount,
    as_key,
    count,
    optional_amount,
    optional_batch_size,
    spell,
    spell_bytes,
)
from rbpipe.batch import Batch, with_cuts
from rbpipe.cuda import Seat
from rbpipe.kernels.counters import POLICY_VERSION
from rbpipe.passes.buffer_source import BufferSource
from rbpipe.passes.iterable import BUFFER_ARGUMENTS, ReplaySource, choose_seed
from rbpipe.passes.runner import Runner
from rbpipe.pipeline.stage import Transform
from rbpipe.retention.rules import Retention
from rbpipe.rows.convert import integers
from rbpipe.rows.schema import Leaves, Schema, Shape, lookup
from rbpipe.sampling.plans import Plan
from rbpipe.sampling.rows import held_ids
from rbpipe.sampling.samplers import PrioritizedSampler, Sampler
from rbpipe.storage.storages import Storage
from rbpipe.store.config import Config
from rbpipe.store.indexing import addressed_priorities, ids_in_slots
from rbpipe.store.limiter import RateLimiter, timeout_of
from rbpipe.store.planner import Planner
from rbpipe.store.priority_lag import LateUpdate
from rbpipe.store.store import LaidOutMeanwhile, Store, between_saves
from rbpipe.store.writes import Write, checked_write, fields_to_update
from rbpipe.threads import Patience
from rbpipe.views.view import View

Streams: TypeAlias = int | Sequence[int] | None
Writer: TypeAlias = Callable[[Patience], np.ndarray]  # which returns the slots


class BaseBuffer(ReplaySource):
    """How a ``ReplayBuffer`` and a ``RayReplayBuffer`` are written."""

    _config: Config

    @property
    def storage(self) -> Storage:
        """The storage that the buffer was created with."""
        return self._config.storage

    @property
    def sampler(self) -> Sampler:
        """The sampler, on which settings such as ``beta`` can be assigned."""
        return self._config.sampler

    @property
    def needs_episodes(self) -> bool:
        """Whether the order of rows matters, so that each environment needs its own stream."""
        return self._config.is_in_order

    @torch.compiler.disable
    def add(
        self, row: Any, *, stream: Streams = None, mask: Any = None, timeout: float | None = None
    ) -> Any:
        """Write one row and return its slot; or, with ``ndim=2``, one for each stream.

        Args:
            row: The row. For several streams, each field has them along its first axis.
            stream: Write to this stream only, or to these.
            mask: One boolean for each stream given; those that are false get nothing.
            timeout: Seconds to wait for room in a queue or for the limiter.
        """
        slots = self._write(row, 0, stream, mask, timeout)
        return torch.from_numpy(slots) if slots.ndim else slots.item()

    @torch.compiler.disable
    def extend(
        self, rows: Any, *, stream: Streams = None, timeout: float | None = None
    ) -> torch.Tensor:
        """Write rows, oldest first, and return their slots: -1 for one that a rule turns away.

        Args:
            rows: A list of rows, or fields shaped ``[rows, ...]``; for several streams,
                ``[streams, time, ...]``.
            stream: With ``ndim=2``, write to this stream only, or to these.
            timeout: Seconds to wait for room in a queue or for the limiter.
        """
        return torch.from_numpy(self._write(rows, 1, stream, None, timeout))

    async def add_async(
        self, row: Any, *, stream: Streams = None, mask: Any = None, timeout: float | None = None
    ) -> Any:
        """``add``, which never holds up its loop. If it raises, it wrote nothing."""
        slots = await self._write_async(row, 0, stream, mask, timeout)
        return torch.from_numpy(slots) if slots.ndim else slots.item()

    async def extend_async(
        self, rows: Any, *, stream: Streams = None, timeout: float | None = None
    ) -> torch.Tensor:
        """``extend``, which never holds up its loop. If it raises, it wrote nothing."""
        return torch.from_numpy(await self._write_async(rows, 1, stream, None, timeout))

    @abstractmethod
    def _writer(self, data: Any, time_dims: int, stream: Any, mask: Any) -> Writer:
        """The write as a call, which checks the rows once however often it times out."""

    def _write(self, data: Any, time_dims: int, stream: Any, mask: Any, timeout: Any) -> np.ndarray:
        patience = Patience(optional_amount("timeout", timeout))
        return self._writer(data, time_dims, stream, mask)(patience)

    def _write_at_once(self, data: Any, time_dims: int, stream: Any) -> np.ndarray | None:
        """None unless it takes microseconds, and no wait."""
        return None

    async def _write_async(
        self, data: Any, time_dims: int, stream: Any, mask: Any, timeout: Any
    ) -> np.ndarray:
        runner, timeout = self.internals, optional_amount("timeout", timeout)
        runner.follow_fork()
        is_quick = mask is None and runner.writes.may_write_at_once()
        if is_quick and (slots := self._write_at_once(data, time_dims, stream)) is not None:
            return slots
        attempt = functools.partial(Seat().call, self._writer(data, time_dims, stream, mask))
        return await runner.writes.write(attempt, timeout_of(timeout, self._config.limiter))

    @abstractmethod
    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of a batch's rows that are still held."""

    @torch.compiler.disable
    def update_tensordict_priority(self, batch: Any) -> None:
        """``update_priority`` with the batch's own ``priority_key`` field."""
        self.update_priority(batch, priority_field(batch, self._config.priority_key))

    def __setitem__(self, slots: Any, rows: Any) -> None:
        raise TypeError("Read the rows, change their fields, and pass them to update_rows().")


class ReplayBuffer(BaseBuffer):
    """Holds rows and yields batches of them. Any thread may write or read.

    Example:
        >>> import torch
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer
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
        views: Such as ``NStep`` or ``Window``. They compute fields when a batch is read.
        pin_memory: Put batches in pinned memory.
        device: Move batches to this device.
        seed: Fixes the batches. By default it is drawn from torch's global generator.
        generator: Draw the seed from this generator instead.
        dtypes: The types of columns, by key, where the first write should not decide.
        text: Whether strings come back as ``"str"``, or as int64 ``"ids"`` for ``decode``.
        priority_key: The field that ``update_tensordict_priority`` reads. If written rows have it,
            it gives their first priorities.
        priority_lag: An update of priorities takes effect once so many more have been made. With 1
            or more, the host need not wait for a GPU that has yet to compute them.
        limiter: Makes writers and samplers wait for each other.
        retention: A rule or a list of them, such as ``MaxUses``, that say which rows leave.
        token_budget: Close a batch before its rows have more tokens than this. A row has as many
            as its longest ragged field has items.
    """

    _fixed_arguments = BUFFER_ARGUMENTS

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
        priority_lag: int = 0,
        limiter: RateLimiter | None = None,
        retention: Sequence[Retention] | Retention | None = None,
        token_budget: int | None = None,
    ) -> None:
        config = Config(
            storage, sampler, views, limiter, dtypes, text, priority_key, retention, token_budget
        )
        size, seed = optional_batch_size(batch_size), choose_seed(seed, generator)
        self._priority_lag = count("priority_lag", priority_lag, 0, MOST_AT_ONCE)
        if priority_lag and not config.prioritized:
            raise ValueError("priority_lag needs a sampler with priorities. Leave it out.")
        self._config = config
        store = self._store = Store(config, size, seed)
        self._source = BufferSource(store)
        try:
            runner = Runner(
                self._source,
                batch_size=size,
                prefetch=prefetch,
                transform=transform,
                pin_memory=pin_memory,
                device=device,
                seed=seed,
            )
        except BaseException:
            self._store.close()
            raise
        super().__init__(runner)

    @property
    def version(self) -> int:
        """The learner's, from 0 on, for ``MaxStaleness``. It can be raised, and never lowered."""
        return self._store.counters[POLICY_VERSION]

    @version.setter
    def version(self, version: int) -> None:
        self._store.set_version(
            count("version", version.item() if torch.is_tensor(version) else version, 0, 2**53)
        )

    def _write(self, data: Any, time_dims: int, stream: Any, mask: Any, timeout: Any) -> np.ndarray:
        store, planner, write = self._store, self._store.planner, None
        seconds = timeout if timeout is None else amount("timeout", timeout)
        if (
            planner
            and planner.pack
            and mask is None
            and (packed := planner.pack(data, time_dims, stream, False))
        ):
            table, (values, streams, steps, shape) = planner.table, packed
            if (slots := store.append_unwatched(table, values, streams, steps)) is not None:
                return slots.reshape(shape)
            write = Write.of_packed(table, *packed)
        return self._writer(data, time_dims, stream, mask, write, False)(Patience(seconds))

    def _writer(
        self,
        data: Any,
        time_dims: int,
        stream: Any,
        mask: Any,
        write: Write | Shape | None = None,
        may_pack: bool = True,
    ) -> Writer:
        store = self._store

        def checked() -> Write | Shape:
            planner = store.current()
            if planner is None:
                total = self.storage.streams
                return checked_write(self._config, None, total, data, time_dims, stream, mask)
            table, pack = planner.table, planner.pack if may_pack and mask is None else None
            if packed := pack and pack(data, time_dims, stream, False):
                return Write.of_packed(table, *packed)
            total = table.timeline.streams
            return checked_write(self._config, table.schema, total, data, time_dims, stream, mask)

        def attempt(patience: Patience) -> np.ndarray:
            nonlocal write
            while True:
                store.check_writable()
                if not isinstance(write := write or checked(), Write):
                    return np.zeros(write, np.int64)
                try:
                    return store.append(write, patience)
                except LaidOutMeanwhile:
                    write = None

        return attempt

    def _write_at_once(self, data: Any, time_dims: int, stream: Any) -> np.ndarray | None:
        store, planner = self._store, self._store.planner
        store.check_not_interrupting()
        if not (
            planner and planner.pack and (packed := planner.pack(data, time_dims, stream, True))
        ):
            return None
        slots = store.append_unwatched(planner.table, *packed[:3], waits=False)
        return None if slots is None else slots.reshape(packed[3])

    def _written(self) -> Planner:
        planner = self._store.current()
        self._store.check_open()
        if planner is None:
            raise IndexError("The buffer has never held a row, so there is none to update.")
        return planner

    @torch.compiler.disable
    def end_episodes(self, *, stream: Streams = None) -> None:
        """Never join the next row to the newest. Call it on a reset that set no end flag."""
        self._store.check_writable()
        if self.storage.ndim == 1 and stream is not None:
            raise ValueError("stream= needs a storage with ndim=2.")
        self._store.end_episodes(stream)

    @torch.compiler.disable
    def update_rows(self, batch: Any, keys: KeyLike | Sequence[KeyLike]) -> int:
        """Write a batch's fields back to those of its rows that are still held; returns how many.

        ``keys`` is one key, or a *list* of keys: a tuple is one nested key.
        """
        self._store.check_writable()
        planner = self._written()
        with self._store.lock:
            check = planner.reader.check_writable_back
        update = fields_to_update(self._config, planner.table.schema, batch, keys, check)
        return self._store.update_rows(*update)

    def add_fields(self, row: Any) -> None:
        """Give the buffer those fields of this one row that it lacks. The rows held get zeros.

        It copies all rows, and ends any epoch as a load does.
        """
        self._store.check_writable()
        if self.storage.holds_objects:
            raise TypeError("add_fields adds columns, and ListStorage has none.")
        leaves = Leaves(row, [*self._written().table.schema.ragged, *self.storage.ragged])
        with between_saves([self._store]):
            self._source.snapshots.add_fields(Schema.infer(leaves, 0, {}))

    @torch.compiler.disable
    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of a batch's rows that are still held, or of the rows in some slots.

        ``priority`` has one value a row, or one for all. For ``[slices, time]`` it may have one a
        slice, which goes to its first step; or, with ``max_fraction``, to all its steps.
        """
        self._config.check_prioritized()
        store = self._store
        schema = (store.table or self._written().table).schema
        store.check_not_interrupting()
        if self._priority_lag or store.late_updates:
            self._update_later(LateUpdate.of(index, priority), schema)
            return
        update = addressed_priorities(index, priority, schema, self._config.sampler)
        with store.lock:
            store.set_priorities(*update)

    def _update_later(self, update: LateUpdate, schema: Schema) -> None:
        """Those that were given ``priority_lag`` updates ago take effect now."""
        store, lag = self._store, self._priority_lag
        addressed_priorities(*update.blank_arguments(), schema, self.sampler)
        with store.lock:
            store.check_owner()
            store.late_updates += (update,)
            while len(store.late_updates) > lag:  # a checkpoint may have had a longer lag
                oldest, store.late_updates = store.late_updates[0], store.late_updates[1:]
                try:
                    store.set_priorities(
                        *addressed_priorities(*oldest.arguments(), schema, self.sampler)
                    )
                except (ValueError, IndexError) as error:
                    error.add_note(f"With priority_lag={lag}, this is about an earlier update.")
                    raise

    def empty(self) -> None:
        """Drop every row. The schema stays, and row ids are not reused."""
        self._store.empty()

    def finish(self) -> None:
        """Say that no more rows will come: writes fail, waiters wake, and endless passes end."""
        self._store.finish()

    def close(self) -> None:
        """End every pass and release the storage. Other processes keep a shared one."""
        try:
            super().close()
        finally:
            self._store.close()
            self.internals.forget_passes()

    def _readable(self) -> Planner:
        self._store.check_open()
        if self._store.planner is None:
            raise IndexError("The buffer is empty. Write rows with add() or extend() first.")
        return self._store.planner

    @torch.compiler.disable
    def __getitem__(self, slots: Any) -> Any:
        """The rows in a slot, a slice of slots or a tensor of them, with no view or transform."""
        with self._store.lock:
            planner = self._readable()
            ids, shape = ids_in_slots(planner.table.timeline, slots)
            gathered = planner.plain_reader.gather(Plan(ids), reuse=False)
        rows = gathered.fetch()
        if self._store.read_only:
            rows = with_cuts(rows, planner.table.unmarked_starts(ids))
        return as_read(rows, shape, is_as_stored=True)

    @torch.compiler.disable
    def read(self, row_ids: Any) -> Any:
        """The rows of these ids as a batch, with the views and without the stages."""
        ids = integers(row_ids, "Row ids")
        with self._store.lock:
            planner = self._readable()
            gathered = planner.read(held_ids(planner.table.timeline, ids, "The caller of read"))
        return as_read(gathered.fetch(), ids.shape, is_as_stored=False)

    def episodes(self) -> list[torch.Tensor]:
        """The slots of each run of consecutive steps: stream by stream, oldest first."""
        if self.storage.device is not None and not self.needs_episodes:
            raise ValueError("A storage on a device follows episodes only for slices or views.")
        with self._store.lock:
            if (table := self._store.table) is None or not self._store.held():
                return []
            slots, lengths = (
                table.timeline.slots_of(table.timeline.held_ids()),
                table.episode_lengths(),
            )
        return list(torch.from_numpy(slots).split(lengths.tolist()))

    def decode(self, ids: Any) -> Any:
        """The strings behind the ids of ``text="ids"``, in nested lists of the same shape."""
        with self._store.lock:
            table = self._store.table
            if table is None or table.text is None:
                raise ValueError("The buffer holds no strings.")
            return table.text.values(integers(ids, "Text ids")).tolist()

    def __repr__(self) -> str:
        stats, table = self._source.stats(), self._store.table
        fields = table.schema.fields.items() if table else ()
        head = (
            f"{type(self).__name__}({stats['rows']:,} of {stats['capacity']:,} rows, "
            f"{spell_bytes(stats['bytes'])}, {type(self.storage).__name__}, "
            f"{type(self.sampler).__name__}, batch_size={self.batch_size}"
        )
        lines = "".join(f"\n  {spell(key)}: {field.describe()}" for key, field in fields)
        return f"{head}{lines}{lines and chr(10)})"


def as_read(rows: Any, shape: Shape | None, is_as_stored: bool) -> Any:
    """Flat rows in the shape of the index that asked for them."""
    if shape is not None and len(shape) != 1:
        rows = rows.unflatten(0, shape) if shape else rows[0]
    if is_as_stored and isinstance(rows, Batch):
        rows.is_as_stored = True
    return rows


def priority_field(batch: Any, key: tuple[str, ...]) -> torch.Tensor:
    found = lookup(key, {as_key(name): None for name in batch.keys(True, True)})
    if found is None:
        raise ValueError(
            f"The batch has no {spell(key)}. Put each row's priority there, or name another field "
            "with priority_key=."
        )
    return batch.get(found)


class TensorDictReplayBuffer(ReplayBuffer):
    """``ReplayBuffer`` under TorchRL's name for one that holds TensorDicts.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rbpipe import LazyTensorStorage, TensorDictReplayBuffer
        >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
        >>> slots = buffer.extend(TensorDict(observation=torch.zeros(10, 3), batch_size=10))
        >>> buffer.sample()["observation"].shape
        torch.Size([4, 3])
    """


class TensorDictPrioritizedReplayBuffer(ReplayBuffer):
    """A ``ReplayBuffer`` with ``PrioritizedSampler(alpha=alpha, beta=beta, eps=eps)``.

    Example:
        >>> from rbpipe import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
        >>> buffer = TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(100), seed=0)
        >>> slots = buffer.extend({"x": [0, 1]})
        >>> batch = buffer.sample(32)
        >>> buffer.update_tensordict_priority(batch.set("td_error", 100.0 * batch["x"]))
        >>> buffer.sample(4)["x"].tolist()
        [1, 1, 1, 1]
    """

    def __init__(
        self, *, alpha: float = 0.6, beta: float = 0.4, eps: float = 1e-8, **buffer: Any
    ) -> None:
        super().__init__(sampler=PrioritizedSampler(None, alpha, beta, eps), **buffer)
