"""The client: a replay buffer's interface to rows that live in Ray actors."""

import functools
import pickle
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from rbpipe import FrameStack, NStep, RateLimiter, Sampler, View, Window
from rbpipe.arguments import KeyLike, amount, as_key, count, optional_count
from rbpipe.internals import (
    BUFFER_ARGUMENTS,
    HOOKS,
    PADDING,
    BaseBuffer,
    Config,
    Runner,
    Schema,
    Storage,
    Tapped,
    Transform,
    Writer,
    addressed_priorities,
    as_read,
    check_capacity,
    check_occupied,
    choose_seed,
    choose_streams,
    fields_to_update,
    integers,
    is_own_code,
    some_rows,
    wire,
)
from rbpipe.paths import local_path
from rbpipe.ray import writer
from rbpipe.ray.batches import in_order
from rbpipe.ray.layout import Layout
from rbpipe.ray.link import Link
from rbpipe.ray.placement import shard_options
from rbpipe.ray.runtime import connect
from rbpipe.ray.shard import ShardSetup
from rbpipe.ray.source import ShardsSource

_RECOVERY_SECONDS = 60.0
_MOST_SHARDS = 4096


def _check(config: Config) -> None:
    storage, sampler = config.storage, config.sampler
    if storage.shared:
        raise ValueError("Every process reaches the shards through Ray. Leave out shared=True.")
    if storage.device is not None:
        raise ValueError(
            "Batches leave a shard through RAM. Pass device= to the buffer, not to the storage."
        )
    if config.policy.applies or any(is_own_code(sampler, hook) for hook in HOOKS):
        raise TypeError(
            f"{type(sampler).__name__} would see one shard's rows at a time, and not the "
            "buffer. Use another built-in sampler, or a storage with shared=True in place of Ray."
        )
    nearby = NStep.taps, FrameStack.taps, Window.taps
    reads_far = any(view.needs_episodes and type(view).taps not in nearby for view in config.views)
    if storage.ndim == 1 and (reads_far or (config.slices and config.slices.cross_episodes)):
        raise ValueError(
            "In a flat storage an episode may be split over the shards, so slices cannot cross, "
            "and only NStep, FrameStack and Window read other rows. Give each writer a stream, "
            "with ndim=2."
        )


class RayReplayBuffer(BaseBuffer):
    """A replay buffer spread over Ray actors. Pickle it to hand it to other processes or tasks.

    Example:
        >>> import torch
        >>> from rbpipe import LazyTensorStorage, RayReplayBuffer
        >>> buffer = RayReplayBuffer(2, storage=LazyTensorStorage(1000), batch_size=32)
        >>> slots = buffer.extend({"observation": torch.zeros(600, 4)})
        >>> len(buffer), buffer.sample()["observation"].shape
        (600, torch.Size([32, 4]))
        >>> buffer.close()

    Args:
        num_shards: How many actors hold the rows.
        storage: That of the whole buffer: its ``max_size`` and ``streams`` are divided up.
        address: The ``host:port`` of a cluster's head. By default, the cluster that this process
            is connected to or that Ray finds; if there is none, a local Ray is started.
        name: Buffers of one name on one cluster share their shards, as DDP ranks may want to.
        recovery_dir: A folder that every node sees. Shards keep checkpoints there to restart
            from. Without it, calls raise once a shard has died.
        recovery_seconds: A write that comes this long after a shard's last checkpoint makes a new
            one. By default, 60.
        actor_options: Ray's options for each shard, such as ``num_cpus`` or ``resources``.

    The other arguments, and the methods, are those of ``ReplayBuffer``.
    """

    _fixed_arguments = (
        *BUFFER_ARGUMENTS,
        "version",
        *("num_shards", "address", "name", "recovery_dir", "recovery_seconds", "actor_options"),
    )

    def __init__(
        self,
        num_shards: int,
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
        address: str | None = None,
        name: str | None = None,
        recovery_dir: str | Path | None = None,
        recovery_seconds: float | None = None,
        actor_options: dict[str, Any] | None = None,
    ) -> None:
        self._config = config = Config(storage, sampler, views, limiter, dtypes, text, priority_key)
        _check(config)
        options = shard_options(actor_options or {})
        if recovery_seconds is not None and recovery_dir is None:
            raise ValueError("recovery_seconds needs a recovery_dir to save to.")
        if count("num_shards", num_shards) > _MOST_SHARDS:
            raise ValueError(f"num_shards may be at most {_MOST_SHARDS}, not {num_shards}.")
        layout = Layout.of(storage, int(num_shards))
        if limiter is not None:
            check_capacity(limiter, layout.capacity)
        seconds = _RECOVERY_SECONDS if recovery_seconds is None else recovery_seconds
        seconds = amount("recovery_seconds", seconds)
        folder = (
            None if recovery_dir is None else local_path("recovery_dir", recovery_dir).resolve()
        )
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        size = optional_count("batch_size", batch_size)
        config.window(size)
        buffer = {
            "storage": storage,
            "sampler": sampler,
            "batch_size": size,
            "views": views,
            "dtypes": dtypes,
            "text": text,
            "priority_key": priority_key,
            "seed": 0,
        }
        choices = {
            "layout": f"{layout}, ndim={storage.ndim}",
            "sampling": f"{config.signature()}, text={text!r}",
            "limiter": str(
                limiter and (limiter.samples_per_insert, limiter.min_size, limiter.tolerance)
            ),
            "dtypes": sorted(config.dtypes.items()) or None,
            "priority_key": None if priority_key == "td_error" else as_key(priority_key),
            "recovery_dir": folder,
            "recovery_seconds": None if recovery_seconds is None else seconds,
            "actor_options": actor_options or None,
        }
        given = {name: str(value) for name, value in choices.items() if value is not None}
        setup = ShardSetup(uuid.uuid4().hex, layout, buffer, limiter, folder, seconds, given)
        self._link = Link(connect(address), name or setup.creator, layout.shards)
        self._link.open(setup, options)
        self._source, self._layout = ShardsSource(config, layout, self._link), layout
        try:
            runner = Runner(
                self._source,
                batch_size=size,
                prefetch=prefetch,
                transform=transform,
                pin_memory=pin_memory,
                device=device,
                seed=choose_seed(seed, generator),
            )
        except BaseException:
            self._link.close()
            raise
        super().__init__(runner)

    def _writer(self, data: Any, time_dims: int, stream: Any, mask: Any) -> Writer:
        rows = functools.cache(lambda: writer.checked(self._source, data, time_dims, stream, mask))
        return lambda patience: writer.write(self._source, rows(), patience)

    def _written(self) -> Schema:
        self._link.check_usable()
        if (schema := self._source.schema()) is None:
            raise IndexError("The buffer has never held a row.")
        return schema

    def _ask_owners(self, method: str, shards: np.ndarray, arguments: Any) -> dict[int, Any]:
        """``arguments`` makes a shard's call from the places of its own items."""
        owners = (shard for shard in np.unique(shards).tolist() if shard != PADDING)
        with self._source.lock:
            return self._link.ask(
                method, {n: arguments(np.flatnonzero(shards == n)) for n in owners}
            )

    def end_episodes(self, *, stream: int | Sequence[int] | None = None) -> None:
        """Never join the next row to the newest. Call it on a reset that set no end flag."""
        if stream is None:
            self._source.end_episodes()
            return
        if self.storage.ndim == 1:
            raise ValueError("stream= needs a storage with ndim=2.")
        streams = choose_streams(self._layout.streams, stream)[1]
        local, shards = np.divmod(streams, self._layout.shards)
        self._ask_owners("end_streams", shards, lambda own: (local[own].tolist(),))

    @torch.compiler.disable
    def update_rows(self, batch: Any, keys: KeyLike | Sequence[KeyLike]) -> int:
        """Write a batch's fields back to its rows that are still held; returns how many."""
        schema, is_as_stored = self._written(), getattr(batch, "is_as_stored", False)
        check = Tapped(schema, () if is_as_stored else self._config.views).check_written_back
        ids, columns = fields_to_update(self._config, schema, batch, keys, check)
        counts = self._ask_owners(
            "update_rows",
            self._layout.shards_of(ids),
            lambda own: (ids[own], wire.dumps(some_rows(columns, own)), is_as_stored),
        )
        return sum(counts.values())

    @torch.compiler.disable
    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of a batch's rows that are still held, or of those in some slots."""
        self._config.check_prioritized()
        ids, by_id, values = addressed_priorities(index, priority, self._written(), self.sampler)
        if not by_id:
            slots, ids = ids, np.full_like(ids, PADDING)
            shards = np.where(slots < 0, PADDING, self._layout.local_slots(slots)[0])
            for shard, found in self._ask_owners(
                "ids_in", shards, lambda own: (slots[own],)
            ).items():
                ids[shards == shard] = found
            check_occupied(slots, ids)
        shards = self._layout.shards_of(ids)
        self._ask_owners("update_priority", shards, lambda own: (ids[own], values[own]))

    def _read(self, wanted: np.ndarray, by_id: bool) -> Any:
        schema, flat, layout = self._written(), wanted.ravel(), self._layout
        if not len(flat) or flat.min() < 0:
            raise IndexError("That names no row, or one that is not held.")
        shards = layout.shards_of(flat) if by_id else layout.local_slots(flat)[0]
        pieces = self._ask_owners("read", shards, lambda own: (flat[own], by_id)).values()
        rows = in_order(list(map(pickle.loads, pieces)), shards, bool(schema.ragged))
        return as_read(rows, wanted.shape, is_as_stored=not by_id)

    @torch.compiler.disable
    def __getitem__(self, slots: Any) -> Any:
        """The rows in a slot, a slice of slots or a tensor of them, with no view or transform."""
        if not isinstance(slots, slice) and ((slots := integers(slots, "Slots")) >= 0).all():
            return self._read(slots, by_id=False)
        held = np.sort(np.concatenate([own for own, _ in self._link.ask_all("episodes")]))
        used = held.max(initial=-1) + 1
        if not isinstance(slots, slice):
            return self._read(np.where(slots < 0, slots + used, slots), by_id=False)
        wanted = np.arange(*slots.indices(used))
        return self._read(wanted[np.isin(wanted, held)], by_id=False)

    @torch.compiler.disable
    def read(self, row_ids: Any) -> Any:
        """The rows of these ids as a batch, with the views and without the stages."""
        return self._read(integers(row_ids, "Row ids"), by_id=True)

    def episodes(self) -> list[torch.Tensor]:
        """The slots of each run of consecutive steps: stream by stream, oldest first."""
        each = (torch.tensor(own).split(sizes) for own, sizes in self._link.ask_all("episodes"))
        runs = [run for own in each for run in own]
        return sorted(runs, key=lambda run: int(run[0]) // self._layout.length)

    def empty(self) -> None:
        """Drop every row of every shard."""
        with self._source.lock:
            self._link.ask_all("ping")
            self._link.ask_all("empty", (self._link.era[0] + 1, self._link.era[1]))
            self._source.turn, self._source.last_shard = 0, -1

    def finish(self) -> None:
        """Tell every shard that no more rows will come."""
        self._link.ask_all("finish")

    def decode(self, ids: Any) -> Any:
        """The strings behind the ids of ``text="ids"``, in nested lists of the same shape."""
        ids = integers(ids, "Text ids")
        distinct, places = np.unique(ids, return_inverse=True)
        answers = self._link.ask_all("decode", distinct.tolist())
        known = {text_id: string for some in answers for text_id, string in some.items()}
        if unknown := set(distinct.tolist()) - known.keys():
            raise ValueError(
                f"{min(unknown)} is not the id of a string in this buffer. An id can be decoded "
                "while a row holds it, so decode a batch before its rows are overwritten."
            )
        strings = np.array([known[text_id] for text_id in distinct.tolist()], object)
        return strings[places.ravel()].reshape(ids.shape).tolist()

    def close(self) -> None:
        """End every pass. In the process that created the shards, stop them too."""
        self._link.placement.stop_waiting()  # a pass may be waiting for a shard without a node
        try:
            super().close()
        finally:
            self._link.close()
            self.internals.forget_passes()

    def __repr__(self) -> str:
        rows = self._source.held()
        return (
            f"RayReplayBuffer({rows:,} rows when last asked, {self._link.shards} shards, "
            f"{self.storage!r}, {type(self.sampler).__name__}, batch_size={self.batch_size})"
        )
