"""The client: a replay buffer's interface to rows that live in Ray actors."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
import torch

from rbpipe import (
    FrameStack,
    LazyMemmapStorage,
    LazyTensorStorage,
    NStep,
    RateLimiter,
    Sampler,
    Select,
    View,
)
from rbpipe.arguments import KeyLike, amount, as_key, count, flag, optional_count
from rbpipe.integrations.ray.feed import ShardedFeed
from rbpipe.integrations.ray.layout import Layout
from rbpipe.integrations.ray.link import Link
from rbpipe.integrations.ray.placement import shard_options
from rbpipe.integrations.ray.runtime import connect
from rbpipe.integrations.ray.shard import ShardSetup
from rbpipe.integrations.ray.writer import ShardedWriter
from rbpipe.internals import (
    BUFFER_ARGUMENTS,
    HOOKS,
    Config,
    ReplaySource,
    Runner,
    Storage,
    Transform,
    check_capacity,
    choose_seed,
    cuts_of,
    finishes,
    integers,
    is_own_code,
    priority_field,
    weighs_every_step,
)
from rbpipe.paths import local_path
from rbpipe.settings import Settable, Use, own

_RECOVERY_SECONDS = 60.0
_MOST_SHARDS = 4096


def _check_storage(storage: Storage) -> None:
    if not isinstance(storage, LazyTensorStorage | LazyMemmapStorage):
        raise TypeError(
            "Shards send rows as columns, so the storage must be a LazyTensorStorage or a "
            f"LazyMemmapStorage, not {storage!r}."
        )
    if storage.ragged:
        raise ValueError("Shards send rows of one shape. For ragged=, use shared=True and no Ray.")
    if storage.shared:
        raise ValueError("Every process reaches the shards through Ray. Leave out shared=True.")
    if storage.device is not None:
        raise ValueError(
            "Batches leave a shard through RAM. Pass device= to the buffer, not to the storage."
        )


def _check_own_code(config: Config) -> None:
    if config.policy.applies or any(is_own_code(config.sampler, hook) for hook in HOOKS):
        raise TypeError(
            f"{type(config.sampler).__name__} would see one shard's rows at a time, and not the "
            "buffer. Use another built-in sampler, or a storage with shared=True in place of Ray."
        )
    known = NStep.taps, FrameStack.taps, Select.taps
    if any(
        type(view).taps not in known or finishes(view) or view.skip_last for view in config.views
    ):
        raise TypeError(
            "An episode may be split over Ray's shards, so they run only NStep, FrameStack and "
            "Select. Use a storage with shared=True in place of Ray."
        )
    if (config.slices and config.slices.cross_episodes) or weighs_every_step(config.sampler):
        raise ValueError(
            "Ray's shards have neither cross_episodes nor max_fraction. Use a storage with "
            "shared=True in place of Ray."
        )


class _CopiesOnShards:
    """Owns the settings that the shards have copies of, for as long as those exist."""

    identity = 0

    def __init__(self, config: Config, link: Link) -> None:
        self._config, self._link = config, link
        own(self, *config.settables)

    @property
    def use(self) -> Use:
        return Use.NONE if self._link.closed else Use.SHARDS

    def changing(self, target: Settable) -> AbstractContextManager[None]:
        return nullcontext()

    def __reduce__(self) -> tuple[Any, ...]:
        return _CopiesOnShards, (self._config, self._link)


class RayReplayBuffer(ReplaySource):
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
            from. Without it, a shard that dies comes back empty.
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
        _check_storage(storage)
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
        self._config = config = Config(storage, sampler, views, limiter, dtypes, text, priority_key)
        _check_own_code(config)
        size = optional_count("batch_size", batch_size)
        config.window(size)
        description = f"{layout}, ndim={storage.ndim}, sampling {config.signature()}, {limiter}"
        description += f", text={text!r}"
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
            "dtypes": {key: str(dtype) for key, dtype in config.dtypes.items()} or None,
            "priority_key": None if priority_key == "td_error" else as_key(priority_key),
            "recovery_dir": folder,
            "recovery_seconds": recovery_seconds,
            "actor_options": actor_options or None,
        }
        given = {name: value for name, value in choices.items() if value is not None}
        creator = uuid.uuid4().hex
        each = ShardSetup(creator, layout, buffer, limiter, folder, seconds, description, given)
        self._link = Link(connect(address), name or each.creator, layout.shards)
        self._link.open(each, options)
        feed = ShardedFeed(config, layout, self._link)
        self._writer = ShardedWriter(config, feed)
        try:
            runner = Runner(
                feed,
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
        feed.saver.after_restore = self._writer.take_up_after
        self._copies = _CopiesOnShards(config, self._link)
        super().__init__(runner)

    @property
    def storage(self) -> Storage:
        """The storage that describes the whole buffer."""
        return self._config.storage

    @property
    def sampler(self) -> Sampler:
        """A new ``alpha`` reaches the shards with the next batch. ``beta`` is this client's own."""
        return self._config.sampler

    @property
    def needs_episodes(self) -> bool:
        """Whether the order of rows matters, so that each environment needs its own stream."""
        return self._writer.in_order

    def add(self, row: Any, *, stream: int | Sequence[int] | None = None, mask: Any = None) -> Any:
        """Write one row and return its slot; or, with ``ndim=2``, one for each stream."""
        slots = self._writer.write(row, 0, stream, mask)
        return slots if slots.ndim else int(slots)

    def extend(self, rows: Any, *, stream: int | Sequence[int] | None = None) -> torch.Tensor:
        """Write rows, oldest first, and return their slots once the shards have stored them."""
        cuts = cuts_of(rows)
        if cuts is None or not cuts.any():
            return self._writer.write(rows, 1, stream, None)
        slots = []
        for start, stop in pairwise([0, *cuts[1:].nonzero()[0] + 1, len(cuts)]):
            if cuts[start]:
                self.end_episodes(stream=stream)
            slots.append(self._writer.write(rows[start:stop], 1, stream, None))
        return torch.cat(slots)

    def end_episodes(self, *, stream: int | Sequence[int] | None = None) -> None:
        """Never join the next row to the newest. Call it on a reset that set no end flag."""
        self._writer.end_episodes(stream)

    def update_rows(self, batch: Any, keys: KeyLike | Sequence[KeyLike]) -> int:
        """Write a batch's fields back to its rows that are still held; returns how many."""
        return self._writer.update_rows(batch, keys)

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of a batch's rows that are still held."""
        self._writer.update_priority(index, priority)

    def update_tensordict_priority(self, batch: Any) -> None:
        """``update_priority`` with the batch's own ``priority_key`` field."""
        self.update_priority(batch, priority_field(batch, self._config.priority_key))

    def empty(self) -> None:
        """Drop every row of every shard."""
        self._writer.empty()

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

    def dumps(self, path: str | Path, *, wait: bool = True) -> Any:
        """Save every shard to a folder or one of fsspec's URLs. ``wait=False`` is refused."""
        if not flag("wait", wait):
            raise ValueError(
                "Ray's shards keep no snapshot for a save in the background, so it would block "
                "all the same. Leave out wait=False."
            )
        return super().dumps(path)

    def close(self) -> None:
        """End every pass. In the process that created the shards, stop them too."""
        self._link.placement.stop_waiting()  # a pass may be waiting for a shard without a node
        super().close()
        self._link.close()
        self.internals.forget_passes()

    def __getitem__(self, slots: Any) -> NoReturn:
        raise TypeError(
            "A RayReplayBuffer is not read by slot, since other clients may replace a slot's row "
            "at any time. To see every row, iterate with SamplerWithoutReplacement."
        )

    def __repr__(self) -> str:
        rows = sum(status.rows for status in self._link.known())
        return (
            f"RayReplayBuffer({rows:,} rows when last asked, {self._link.shards} shards, "
            f"{self.storage!r}, {type(self.sampler).__name__}, batch_size={self.batch_size})"
        )
