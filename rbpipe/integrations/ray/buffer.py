"""The client: a replay buffer's interface to rows that live in Ray actors."""

import copy
import uuid
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch

from rbpipe.arguments import KeyLike, amount, as_key, count
from rbpipe.atomic import Change
from rbpipe.batch import cuts_of
from rbpipe.buffer import ReplayBuffer, priority_field
from rbpipe.integrations.ray.feed import ShardedFeed
from rbpipe.integrations.ray.layout import Layout
from rbpipe.integrations.ray.link import Link
from rbpipe.integrations.ray.shard import Setup
from rbpipe.integrations.ray.writer import ShardedWriter
from rbpipe.iteration.passes import Pass, Settings
from rbpipe.iteration.progress import Progress
from rbpipe.iteration.source import ReplaySource, choose_seed
from rbpipe.paths import local_path
from rbpipe.pipeline.stage import Transform
from rbpipe.sampling.samplers import Sampler
from rbpipe.sampling.views import View
from rbpipe.settings import own
from rbpipe.state.limiter import RateLimiter
from rbpipe.storage.kinds import LazyMemmapStorage, LazyTensorStorage, Storage

_RECOVERY_SECONDS = 60.0
_MOST_SHARDS = 4096


def _check_storage(storage: Storage) -> None:
    if not isinstance(storage, LazyTensorStorage | LazyMemmapStorage):
        raise TypeError(
            "Shards send rows as columns, so the storage must be a LazyTensorStorage or a "
            f"LazyMemmapStorage, not {storage!r}."
        )
    if storage.shared:
        raise ValueError("Every process reaches the shards through Ray. Leave out shared=True.")
    if storage.device is not None:
        raise ValueError(
            "Batches leave a shard through RAM. Pass device= to the buffer, not to the storage."
        )


class RayReplayBuffer(ReplaySource):
    """A replay buffer spread over Ray actors. Pickle it to hand it to other processes or tasks.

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
        *ReplaySource._fixed_arguments,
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
        if text != "str":
            raise ValueError("Each shard numbers its strings in its own way. Use text='str'.")
        if recovery_seconds is not None and recovery_dir is None:
            raise ValueError("recovery_seconds needs a recovery_dir to save to.")
        if count("num_shards", num_shards) > _MOST_SHARDS:
            raise ValueError(f"num_shards may be at most {_MOST_SHARDS}, not {num_shards}.")
        layout = Layout.of(storage, int(num_shards))
        if limiter is not None:
            limiter._check_capacity(layout.capacity)
        seconds = _RECOVERY_SECONDS if recovery_seconds is None else recovery_seconds
        seconds = amount("recovery_seconds", seconds)
        folder = (
            None if recovery_dir is None else local_path("recovery_dir", recovery_dir).resolve()
        )
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
        self._storage, self._priority_key = storage, as_key(priority_key)
        shape = {key: getattr(storage, key) for key in ("ndim", "streams", "share_next")}
        settings: dict[str, Any] = {
            "sampler": sampler,
            "batch_size": batch_size,
            "views": views,
            "dtypes": dtypes,
            "priority_key": priority_key,
            "seed": choose_seed(seed, generator),
        }
        # It checks every setting and every write here, and never holds a row.
        self._blueprint = blueprint = ReplayBuffer(
            storage=LazyTensorStorage(storage.max_size, **shape),
            limiter=limiter,
            **settings,
            prefetch=prefetch,
            transform=transform,
        )
        description = (
            f"{layout}, ndim={storage.ndim}, sampling {blueprint._feed.signature()}, "
            f"limiter {limiter}"
        )
        blueprint._contents.is_blueprint = True
        own(blueprint._contents, storage)
        buffer = {**settings, "storage": storage, "sampler": copy.copy(sampler)}
        setup = Setup(uuid.uuid4().hex, layout, buffer, limiter, folder, seconds, description)
        try:
            link = Link.open(address, name or setup.creator, setup, actor_options or {})
        except BaseException:
            blueprint.close()
            raise
        self._link, feed = link, ShardedFeed(blueprint, layout, link)
        self._writer = ShardedWriter(blueprint, feed)
        try:
            super().__init__(
                feed,
                batch_size=batch_size,
                prefetch=prefetch,
                transform=transform,
                pin_memory=pin_memory,
                device=device,
                seed=settings["seed"],
            )
        except BaseException:
            link.close()
            blueprint.close()
            raise

    @property
    def storage(self) -> Storage:
        return self._storage

    @property
    def sampler(self) -> Sampler:
        """A new ``alpha`` reaches the shards with the next batch. ``beta`` is this client's own."""
        return self._blueprint.sampler

    @property
    def needs_episodes(self) -> bool:
        return self._blueprint.needs_episodes

    def add(self, row: Any, *, stream: int | Sequence[int] | None = None, mask: Any = None) -> Any:
        slots = self._writer.write(row, 0, stream, mask)
        return slots if slots.ndim else int(slots)

    def extend(self, rows: Any, *, stream: int | Sequence[int] | None = None) -> torch.Tensor:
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
        self._writer.end_episodes(stream)

    def update_rows(self, batch: Any, keys: KeyLike | Sequence[KeyLike]) -> int:
        return self._writer.update_rows(batch, keys)

    def update_priority(self, index: Any, priority: Any) -> None:
        self._writer.update_priority(index, priority)

    def update_tensordict_priority(self, batch: Any) -> None:
        self.update_priority(batch, priority_field(batch, self._priority_key))

    def empty(self) -> None:
        self._writer.empty()

    def finish(self) -> None:
        self._link.ask_all("finish")

    def _run(self, progress: Progress, settings: Settings) -> Pass:
        self._link.survey()  # what other clients emptied or loaded so far is before this pass
        return super()._run(progress, settings)

    def _prepare_restore(self, change: Change, saved: Mapping[str, Any]) -> Any:
        extra = super()._prepare_restore(change, saved)
        self._writer.take_up_after(self._feed.totals()[0])
        return extra

    def close(self) -> None:
        """End every pass. In the process that created the shards, stop them too."""
        super().close()
        self._link.close()
        self._forget_passes()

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
