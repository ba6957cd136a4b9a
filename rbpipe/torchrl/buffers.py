"""TorchRL's ``ReplayBuffer``, which keeps its rows in one of rbpipe's."""

import contextlib
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from tensordict import TensorDictBase

import rbpipe
from rbpipe.torchrl import containers, samplers, slices
from rbpipe.torchrl.checkpoints import Saving
from rbpipe.torchrl.guards import Guarded, Lendable
from rbpipe.torchrl.likeness import base_like
from rbpipe.torchrl.lists import ListStorage
from rbpipe.torchrl.options import check_options, made, refuse
from rbpipe.torchrl.storages import Storage, is_key
from rbpipe.torchrl.transforms import Transforming
from rbpipe.torchrl.writers import RoundRobinWriter

# Places in _counts, which is a tensor so that processes can share it.
_FORGOTTEN = 0  # the writes that empty() took off write_count
HIGHEST = 1  # the highest priority so far
_POLL_SECONDS = 0.002
# Kept outside the buffers, so that a copy or a forked process begins with a free lock.
_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_locks.clear)


class _Drawn(NamedTuple):
    """Unlike a plain tuple, it leaves a stage with its TensorDict's class unchanged."""

    batch: Any
    info: dict[Any, Any]


class ReplayBuffer(Guarded, Transforming, Saving, base_like("ReplayBuffer")):  # type: ignore[misc]
    """Its batches have just the fields that were written."""

    _adds_keys = False

    def __init__(
        self,
        *,
        storage: Any = None,
        sampler: Any = None,
        writer: Any = None,
        collate_fn: Any = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        transform: Any = None,
        transform_factory: Any = None,
        batch_size: int | None = None,
        dim_extend: int | None = None,
        generator: torch.Generator | None = None,
        consume_after_n_samples: int | None = None,
        shared: bool = False,
        **options: Any,
    ) -> None:
        Transforming.__init__(self, transform, transform_factory)
        storage, sampler, writer = (made(each) for each in (storage, sampler, writer))
        self._storage = ListStorage(1000) if storage is None else storage
        check_options(self, options)
        refuse(self, "dim_extend", dim_extend, None, self._storage.ndim - 1)
        if consume_after_n_samples is not None:
            if type(sampler) is not samplers.RandomSampler:
                refuse(self, "sampler", sampler, None)
            sampler = samplers.ConsumingSampler(consume_after_n_samples)
        self._sampler: Any = sampler or samplers.RandomSampler()
        self._writer, self._collate_fn = writer or RoundRobinWriter(), collate_fn
        self._batch_size, self._prefetch, self.shared = batch_size, prefetch, shared
        self._options: dict[str, Any] = {"pin_memory": pin_memory, "generator": generator}
        self._counts = torch.tensor([0, 1], dtype=torch.float64)
        if getattr(self._storage, "native", None) is not None:
            raise ValueError(
                "This storage serves another buffer. Create one for each, or use set_sampler()."
            )
        self._build(None)

    @classmethod
    def _honours(cls, name: str) -> bool:
        """The program calls the public methods itself, so its own versions of them act."""
        is_public = name.endswith("__") or not name.startswith("_")
        is_method = is_public and hasattr(cls, name) and name not in ("mark_update", "set_rng")
        return is_method or super()._honours(name)

    def _views(self) -> list[rbpipe.View]:
        return []

    def _build(self, state: Any) -> None:
        """Make rbpipe's buffer anew, with the state of the last one."""
        storage, sampler, writer = self._storage, self._sampler, self._writer
        kinds = (storage, Storage), (sampler, rbpipe.Sampler)
        for part, kind in (*kinds, (writer, RoundRobinWriter | rbpipe.Retention)):
            if not isinstance(part, kind):
                name = type(part).__name__
                raise TypeError(f"Import {name} from rbpipe.torchrl too, and give each buffer one.")
            if isinstance(part, Lendable):
                part.claim()
        self._slices = sampler if isinstance(sampler, slices.SliceSampler) else None
        self._has_coordinates = self._slices is not None or storage.ndim == 2
        self._runs_out = isinstance(sampler, samplers.InEpochs)
        self._consumes = isinstance(sampler, samplers.ConsumingSampler)
        self._is_queue = isinstance(sampler, rbpipe.QueueSampler) or (
            isinstance(sampler, rbpipe.GroupSampler) and sampler.queue
        )
        self._is_staged = bool(self._prefetch) and not (self._runs_out or self._consumes)
        if self._slices is not None and not self._adds_keys:
            self._slices.truncated_key = self._slices.init_key = None
        if storage.native is not None:
            storage.native.close()
        rules = [writer] if isinstance(writer, rbpipe.Retention) else []
        storage.is_marked = None
        storage.native = self._native = rbpipe.ReplayBuffer(
            storage=storage.create(self.shared),
            sampler=sampler,
            batch_size=self._batch_size,
            views=self._views(),
            retention=[*rules, sampler.rule] if self._consumes else rules,
            prefetch=self._prefetch if self._is_staged else None,
            transform=self._finished if self._is_staged else None,
            priority_key="<no field>",  # this class reads priorities from the rows itself
            **self._options,
        )
        if not rules:
            writer.native = self._native
        if self.shared:
            self._counts.share_memory_()
            storage.streams.share_memory_()
        if state is not None:
            with warnings.catch_warnings(action="ignore"):  # that sampling begins afresh
                Saving.load_state_dict(self, state)
        elif storage.first_rows is not None:
            rows, storage.first_rows = storage.first_rows, None
            self._write(rows, time_axes=1, reads_priorities=False)

    storage = property(lambda self: self._storage)
    sampler = property(lambda self: self._sampler)
    writer = property(lambda self: self._writer)
    batch_size = property(lambda self: self._batch_size)
    dim_extend = property(lambda self: self._storage.ndim - 1)
    initialized = is_alive = property(lambda self: True)
    service_backend = property(lambda self: "direct")

    @property
    def _replay_lock(self) -> Any:
        """While a thread holds it, no other in this process writes, indexes or samples."""
        if self._is_queue:
            raise NotImplementedError("A queue's calls wait for each other, so it has no lock.")
        return self._lock

    @property
    def _lock(self) -> Any:
        if self._is_queue:
            return contextlib.nullcontext()
        return _locks.get(self) or _locks.setdefault(self, threading.RLock())

    def _replace(self, name: str, part: Any) -> Any:
        before = getattr(self, name)
        state = Saving.state_dict(self) if self._storage.initialized else None
        try:
            setattr(self, name, part)
            self._build(state)
        except BaseException:
            setattr(self, name, before)
            self._build(state)
            raise
        return before

    def share(self, shared: bool = True) -> Self:
        if shared != self.shared:
            self._replace("shared", shared)
        return self

    def set_sampler(self, sampler: Any) -> Any:
        return self._replace("_sampler", sampler)

    def set_writer(self, writer: Any) -> Any:
        return self._replace("_writer", writer)

    def start(self) -> Self:
        return self

    def shutdown(self, timeout: float | None = None) -> None:
        self._native.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        parts = f"{self._storage}, {self._sampler}, batch_size={self._batch_size}"
        return f"{type(self).__name__}({parts})"

    # Writing

    def add(self, data: Any) -> Any:
        index = self._write(self._on_write(data), time_axes=0, reads_priorities=True)
        return None if type(index) is int and index < 0 else index

    def extend(self, data: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        if isinstance(data, list) and data and not isinstance(self._storage, ListStorage):
            data = containers.stacked(data)
        reads_priorities = update_priority is not False
        return self._write(self._on_write(data), time_axes=1, reads_priorities=reads_priorities)

    def _write(self, data: Any, time_axes: int, reads_priorities: bool) -> Any:
        storage, sampler = self._storage, self._sampler
        if data is None:
            return torch.zeros(0, storage.ndim, dtype=torch.int64)
        is_prioritized, priorities = isinstance(sampler, samplers.PrioritizedSampler), None
        if is_prioritized and reads_priorities:
            priorities = self._priorities_in(data, time_axes + storage.ndim - 1)
        with self._lock:
            if storage.device == "auto" and not storage.initialized:
                storage.device = containers.device_of(data)
                if storage.device.type != "cpu":
                    self._build(None)
            index = slots = storage.write(data, time_axes)
            if storage.ndim == 2:
                index = torch.stack(storage.coordinates(slots.t().flatten()), dim=-1)
            if priorities is not None:
                self.update_priority(index, priorities)
            elif is_prioritized and not sampler.max_priority_within_buffer:
                self._native.update_priority(slots, self._counts[HIGHEST])
        return index

    def _priorities_in(self, data: Any, axes: int) -> torch.Tensor | None:
        return None

    def update_priority(self, index: Any, priority: Any) -> None:
        if not isinstance(self._sampler, rbpipe.PrioritizedSampler):
            return
        index = torch.stack(index, dim=-1) if isinstance(index, tuple) else index
        counts, values = self._counts.numpy(), torch.as_tensor(priority)
        if self._storage.ndim == 2:
            index = self._storage.slots(*index.unbind(-1))
            if values.ndim > index.ndim == 1:  # by stream, where extend's index goes by time
                priority = values.transpose(0, 1).flatten()
        self._native.update_priority(index, priority)
        if values.numel():
            counts[HIGHEST] = max(counts[HIGHEST], values.max().item())

    def __setitem__(self, index: Any, rows: Any) -> None:
        if not is_key(index):
            rows = self._on_write(rows)
            rows = containers.without_bookkeeping(rows) if self._adds_keys else rows
        with self._lock:
            self._storage.assign(index, rows, streams_first=True)

    def set_at_(self, key: Any, value: Any, index: Any) -> Self:
        with self._lock:
            self._storage.update_field(self._storage.select(index, streams_first=True), key, value)
        return self

    def set_(self, key: Any, value: Any) -> Self:
        return self.set_at_(key, value, slice(None))

    def empty(self, empty_write_count: bool = True) -> None:
        with self._lock:
            self._native.empty()
            self._counts[HIGHEST] = 1
            if empty_write_count:
                self._counts[_FORGOTTEN] = self._native.stats()["written"]
            if self._runs_out:
                self._sampler.restart()

    # Reading

    def __len__(self) -> int:
        return len(self._storage)

    @property
    def write_count(self) -> int:
        written = self._native.stats()["written"] - self._counts[_FORGOTTEN]
        return int(written // self._storage.streams)

    def stats(self) -> dict[str, Any]:
        stats, capacity = self._native.stats(), self._storage.max_size
        sizes = dict.fromkeys(("size", "storage_size", "sampleable_size"), stats["rows"])
        counts = {"write_count": self.write_count, "samples_returned": stats["sampled"]}
        return sizes | counts | {"capacity": capacity, "utilization": stats["rows"] / capacity}

    def __getitem__(self, index: Any) -> Any:
        storage = self._storage
        if is_key(index):
            is_as_stored = not (self._collate_fn or (self._has_transforms and len(self.transform)))
            with self._lock:
                column = storage.column(index, streams_first=True) if is_as_stored else None
            return self[:][index] if column is None else column
        if isinstance(index, tuple) and len(index) > storage.ndim:
            return self[:][index]
        with self._lock:
            rows, slots = storage.read(storage.select(index, streams_first=True))
        if slots.ndim and type(index) is not int:
            rows = (self._collate_fn or storage.collate)(rows)
        if self._adds_keys and isinstance(rows, TensorDictBase):
            rows.set("index", containers.spread(storage.coordinates(slots)[0], rows))
        return storage.guarded(self.transform(rows) if self._has_transforms else rows, index)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        if include_info is not None:
            refuse(self, "include_info", include_info, True)
        if not (size := batch_size or self._batch_size):
            raise RuntimeError(
                "No batch size is set. Pass batch_size= to the buffer or to sample()."
            )
        if wait and self._slices is not None:
            with contextlib.suppress(rbpipe.NothingToSample):  # asking first lists every episode
                return self._draw(size, return_info)
        if wait and not self.wait_until_sampleable(size, timeout, cancel_event):
            raise TimeoutError(f"The buffer still cannot give a batch of {size}.")
        return self._draw(size, return_info)

    def _draw(self, size: int, return_info: bool) -> Any:
        with self._lock:
            drawn = self._native.sample(min(size, len(self)) or size if self._consumes else size)
            share = self._sampler.share_delivered if self._runs_out else 1
        batch, info = drawn if self._is_staged else self._finished(drawn, return_info, share)
        return (batch, info) if return_info else batch

    def _finished(self, drawn: Any, with_info: bool = True, share: float = 1) -> _Drawn:
        """TorchRL's batch and info, from the leading ``share`` of one of rbpipe's batches."""
        storage, sampler = self._storage, self._sampler
        batch, info = storage.unpack(drawn, self._adds_keys and not self._has_coordinates)
        axes = 2 if self._slices and sampler.output_layout == "batch_time" else 1
        if info["index"].ndim > axes:  # they repeat along the rows' own axes
            info = {key: value.flatten(axes)[..., 0] for key, value in info.items()}
        size = info["index"].numel()
        if share < 1:
            count = round(share * len(batch))
            batch, info = batch[:count], {key: value[:count] for key, value in info.items()}
        if self._slices and (with_info or not (self._adds_keys and sampler.strict_length)):
            batch = sampler.finish(batch, info, sampler.steps_in(size), self._adds_keys)
        elif isinstance(sampler, samplers.StalenessAwareSampler) and not isinstance(batch, list):
            info["staleness"] = sampler.staleness(batch.get(sampler.version_key))
        batch = (self._collate_fn or storage.collate)(storage.as_written(batch))
        return _Drawn(self._completed(batch, info), info)

    def _completed(self, batch: Any, info: dict[Any, Any]) -> Any:
        added = {key: info[key] for key in ("index", "priority_weight", "staleness") if key in info}
        if self._has_coordinates:
            info["index"] = self._storage.coordinates(info["index"])
            added["index"] = torch.stack(info["index"], dim=-1)
        if self._has_transforms:
            batch = self.transform(self._with_keys(batch, added))
        return self._with_keys(batch, added)

    def _with_keys(self, batch: Any, added: dict[str, torch.Tensor]) -> Any:
        if self._adds_keys and isinstance(batch, TensorDictBase):
            for key, value in added.items():
                if key not in batch.keys():  # noqa: SIM118
                    batch.set(key, containers.spread(value, batch))
        return batch

    def __iter__(self) -> Iterator[Any]:
        """It goes on with the epoch that ``sample`` or an earlier loop has begun."""
        while not self._consumes or len(self):
            batch, is_last = self.sample(), self._runs_out and self._sampler.ran_out
            yield batch
            if is_last:
                return

    def can_sample(self, batch_size: int | None = None) -> bool:
        size = batch_size or self._batch_size or 1
        if self._slices is not None and self._slices.strict_length:
            steps = self._slices.steps_in(size)
            return any(len(episode) >= steps for episode in self._native.episodes())
        if isinstance(self._sampler, samplers.SamplerWithoutReplacement):
            return len(self) >= self._sampler.smallest_draw(size)
        return len(self) > 0

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self.can_sample(min_items):
            if time.monotonic() >= deadline or (cancel_event and cancel_event.is_set()):
                return False
            time.sleep(_POLL_SECONDS)
        return True
