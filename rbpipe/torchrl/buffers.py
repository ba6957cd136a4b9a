"""TorchRL's ``ReplayBuffer``, which keeps its rows in one of rbpipe's."""

import contextlib
import io
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

import rbpipe
from rbpipe import NothingToSample
from rbpipe.paths import place
from rbpipe.torchrl import containers, samplers, slices
from rbpipe.torchrl.likeness import base_like, made, refuse
from rbpipe.torchrl.storages import UNBOUNDED, ListStorage, Storage
from rbpipe.torchrl.transforms import Transforming
from rbpipe.torchrl.writers import RoundRobinWriter

# Places in _counts, which is a tensor so that processes can share it.
_FORGOTTEN = 0  # the writes that empty() took off write_count
_HIGHEST = 1  # the highest priority so far
_WEIGHT, _SIDE_FILE, _POLL_SECONDS = "priority_weight", "torchrl.pt", 0.002
# Held from a draw until its sampler's share_delivered is read, which the next draw overwrites.
_epoch_lock = threading.RLock()


class Drawn(NamedTuple):
    batch: Any
    info: dict[Any, Any]


class ReplayBuffer(Transforming, base_like("ReplayBuffer")):  # type: ignore[misc]
    """Its batches have just the fields that were written."""

    _adds_keys = False

    def __init__(
        self,
        *,
        storage: Any = None,
        sampler: Any = None,
        sample_unit: Any = None,
        writer: Any = None,
        collate_fn: Any = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
        transform: Any = None,
        transform_factory: Any = None,
        batch_size: int | None = None,
        dim_extend: int | None = None,
        checkpointer: Any = None,
        generator: torch.Generator | None = None,
        consume_after_n_samples: int | None = None,
        shared: bool = False,
        compilable: bool | None = None,
        delayed_init: bool | None = None,
        service_backend: Any = "direct",
        service_backend_options: Any = None,
        transport: Any = "auto",
        transport_options: Any = None,
    ) -> None:
        Transforming.__init__(self, transform, transform_factory)
        storage, sampler, writer = (made(each) for each in (storage, sampler, writer))
        self._storage = ListStorage(1000) if storage is None else storage
        refuse(self, sample_unit=(sample_unit, None), checkpointer=(checkpointer, None))
        refuse(self, service_backend=(service_backend, "direct"), transport=(transport, "auto"))
        refuse(self, service_backend_options=(service_backend_options or None, None))
        refuse(self, transport_options=(transport_options or None, None))
        refuse(self, dim_extend=(dim_extend, None, self._storage.ndim - 1))
        if consume_after_n_samples is not None:
            refuse(
                self, sampler=(None if type(sampler) is samplers.RandomSampler else sampler, None)
            )
            sampler = samplers.ConsumingSampler(consume_after_n_samples)
        self._sampler: Any = sampler or samplers.RandomSampler()
        self._writer, self._collate_fn = writer or RoundRobinWriter(), collate_fn
        self._batch_size, self._prefetch, self.shared = batch_size, prefetch, shared
        self._options: dict[str, Any] = {"pin_memory": pin_memory, "generator": generator}
        self._counts = torch.tensor([0, 1], dtype=torch.float64)
        if getattr(self._storage, "native", None) is not None:
            raise ValueError("This storage serves another buffer. Create one for each.")
        self._build(None)

    def _views(self) -> list[rbpipe.View]:
        return []

    def _build(self, state: Any) -> None:
        """Make rbpipe's buffer anew, with the state of the last one."""
        storage, sampler, writer = self._storage, self._sampler, self._writer
        kinds = (storage, Storage), (sampler, rbpipe.Sampler)
        for part, kind in (*kinds, (writer, RoundRobinWriter | rbpipe.Retention)):
            if not isinstance(part, kind):
                raise TypeError(f"Import {type(part).__name__} from rbpipe.torchrl too.")
        self._slices = sampler if isinstance(sampler, slices.SliceSampler) else None
        self._runs_out = isinstance(sampler, samplers.InEpochs)
        self._consumes = isinstance(sampler, samplers.ConsumingSampler)
        needs_unmarking = self._slices and not (self._adds_keys and self._slices.strict_length)
        adds_staleness = isinstance(sampler, samplers.StalenessAwareSampler)
        self._has_extras = bool(
            needs_unmarking or adds_staleness or self._views() or storage.ndim == 2
        )
        self._is_staged = bool(self._prefetch) and not (self._runs_out or self._consumes)
        self._is_marked: bool | None = None
        if self._slices is not None and not self._adds_keys:
            self._slices.truncated_key = self._slices.init_key = None
        if storage.native is not None:
            storage.native.close()
        rules = [writer] if isinstance(writer, rbpipe.Retention) else []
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
        if self.shared:
            self._counts.share_memory_()
            storage.streams.share_memory_()
        if state is not None:
            with warnings.catch_warnings(action="ignore"):  # that sampling begins afresh
                self.load_state_dict(state)
        elif storage.first_rows is not None:
            rows, storage.first_rows = storage.first_rows, None
            self._write(rows, time_axes=1, reads_priorities=False)

    storage = property(lambda self: self._storage)
    sampler = property(lambda self: self._sampler)
    writer = property(lambda self: self._writer)
    batch_size = property(lambda self: self._batch_size)
    dim_extend = property(lambda self: self._storage.ndim - 1)
    initialized = is_alive = True
    service_backend = "direct"

    def _replace(self, name: str, part: Any) -> Any:
        before = getattr(self, name)
        state = self.state_dict() if self._storage.initialized else None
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

    # Writing

    def add(self, data: Any) -> Any:
        index = self._write(self._on_write(data), time_axes=0, reads_priorities=True)
        return None if type(index) is int and index < 0 else index

    def extend(self, data: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        if isinstance(data, list) and data and not self._storage.holds_objects:
            data = containers.stacked(data)
        reads_priorities = update_priority is not False
        return self._write(self._on_write(data), time_axes=1, reads_priorities=reads_priorities)

    def _write(self, data: Any, time_axes: int, reads_priorities: bool) -> Any:
        storage, axes = self._storage, time_axes + self._storage.ndim - 1
        if data is None:
            return torch.zeros(0, storage.ndim, dtype=torch.int64)
        priorities = self._priorities_in(data, axes) if reads_priorities else None
        if self._adds_keys and isinstance(data, TensorDictBase):
            data = containers.without_bookkeeping(data)
        if storage.holds_objects:
            rows = [_on_device(row, storage.device) for row in (data if time_axes else [data])]
            if storage.max_size == UNBOUNDED < len(self) + len(rows):
                raise ValueError(
                    f"A ListStorage with no max_size holds {UNBOUNDED:,} rows at most."
                )
            slots: Any = self._native.extend(rows)
            slots = slots if time_axes else int(slots)
        else:
            lead = containers.leading_shape(data, axes)
            fields = containers.to_fields(data, lead)
            if self._is_marked is None and not storage.initialized:
                self._before_first_write(fields, lead)
            write = self._native.extend if time_axes else self._native.add
            try:
                slots = write(fields)
            except ValueError:
                if not (isinstance(fields, TensorDictBase) and storage.initialized):
                    raise
                slots = write(storage.fitted(fields, axes))
            self._is_marked = self._is_marked or containers.is_marked(fields)
        if isinstance(sampler := self._sampler, samplers.PrioritizedSampler):
            if priorities is None and not sampler.max_priority_within_buffer:
                priorities = self._highest_priority
            if priorities is not None:
                self._set_priorities(torch.as_tensor(slots), priorities)
        if storage.ndim == 1:
            return slots
        return torch.stack(storage.coordinates(slots.t().flatten()), dim=-1)

    def _before_first_write(self, fields: Any, lead: torch.Size) -> None:
        if self._storage.device == "auto":
            self._storage.device = containers.device_of(fields)
            self._build(None)
        self._storage.before_first_write(fields, lead)

    def _priorities_in(self, data: Any, axes: int) -> torch.Tensor | None:
        return None

    @property
    def _highest_priority(self) -> torch.Tensor:
        return self._counts[_HIGHEST]

    def _set_priorities(self, slots: Any, priority: Any) -> None:
        self._native.update_priority(slots, priority)
        counts, values = self._counts.numpy(), torch.as_tensor(priority)
        if values.numel():
            counts[_HIGHEST] = max(counts[_HIGHEST], values.max().item())

    def update_priority(self, index: Any, priority: Any) -> None:
        if isinstance(self._sampler, rbpipe.PrioritizedSampler):
            index = torch.stack(index, dim=-1) if isinstance(index, tuple) else index
            if self._storage.ndim == 2:
                index = self._storage.slots(*index.unbind(-1))
            self._set_priorities(index, priority)

    def __setitem__(self, index: Any, rows: Any) -> None:
        if _is_key(index):
            self.set_(index, rows)
        else:
            self._update(self._slots(index), self._on_write(rows))

    def _update(self, slots: Any, rows: Any) -> None:
        batch = self._native[slots]
        fields = containers.without_bookkeeping(rows) if self._adds_keys else rows
        fields = TensorDict(containers.to_fields(fields, batch.shape), batch.shape)
        self._native.update_rows(batch.update(fields), list(fields.keys(True, True)))

    def set_at_(self, key: Any, value: Any, index: Any) -> Self:
        batch = self._native[self._slots(index)]
        batch.get(key)[...] = value
        self._native.update_rows(batch, [key])
        return self

    def set_(self, key: Any, value: Any) -> Self:
        return self.set_at_(key, value, slice(None))

    def empty(self, empty_write_count: bool = True) -> None:
        self._native.empty()
        self._counts[_HIGHEST] = 1
        if empty_write_count:
            self._counts[_FORGOTTEN] = self._native.stats()["written"]
        if self._runs_out:
            self._sampler.restart()

    # Reading

    def __len__(self) -> int:
        return len(self._native)

    @property
    def write_count(self) -> int:
        written = self._native.stats()["written"] - self._counts[_FORGOTTEN]
        return int(written // self._storage.streams)

    def stats(self) -> dict[str, Any]:
        stats, capacity = self._native.stats(), self._storage.max_size
        sizes = dict.fromkeys(("size", "storage_size", "sampleable_size"), stats["rows"])
        counts = {"write_count": self.write_count, "samples_returned": stats["sampled"]}
        return sizes | counts | {"capacity": capacity, "utilization": stats["rows"] / capacity}

    def _slots(self, index: Any) -> Any:
        return (
            self._storage.grid().t()[index]
            if self._storage.ndim == 2
            else self._storage.select(index)
        )

    def __getitem__(self, index: Any) -> Any:
        if _is_key(index):
            return self[:][index]
        rows, slots = self._storage.read(self._slots(index))
        if slots.ndim and type(index) is not int:
            rows = (self._collate_fn or self._storage.collate)(rows)
        if self._adds_keys and is_tensor_collection(rows):
            rows.set("index", _spread(self._storage.coordinates(slots)[0], rows))
        return self.transform(rows) if self._has_transforms else rows

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        if not (size := batch_size or self._batch_size):
            raise RuntimeError(
                "No batch size is set. Pass batch_size= to the buffer or to sample()."
            )
        if wait and self._slices is not None:
            with contextlib.suppress(NothingToSample):  # asking first would list every episode
                return self._draw(size, return_info)
        if wait and not self.wait_until_sampleable(size, timeout, cancel_event):
            raise TimeoutError(f"The buffer still cannot give a batch of {size}.")
        return self._draw(size, return_info)

    def _draw(self, size: int, return_info: bool) -> Any:
        if self._runs_out:
            with _epoch_lock:
                batch, share = self._native.sample(size), self._sampler.share_delivered
            drawn = self._finished(containers.first(batch, share), return_info, size)
        else:
            batch = self._native.sample(min(size, len(self)) or size if self._consumes else size)
            drawn = batch if self._is_staged else self._finished(batch, return_info)
        return tuple(drawn) if return_info else drawn[0]

    def _finished(self, batch: Any, with_info: bool = True, size: int | None = None) -> Any:
        """TorchRL's batch and info from one of rbpipe's."""
        storage, adds_keys = self._storage, self._adds_keys
        if storage.holds_objects:
            info = {key: batch[key] for key in (_WEIGHT, "index") if key in batch.info}
            return self._completed((self._collate_fn or storage.collate)(list(batch)), info)
        entries = containers.as_plain(batch)
        del entries["row_id"]
        if self._is_marked is None:
            self._is_marked = containers.is_marked(batch)
        has_more = self._has_extras or self._is_marked or self._collate_fn
        if adds_keys and not (with_info or has_more or self._has_transforms):
            if self._slices is not None:
                entries["index"] = entries["index"].unsqueeze(-1)
            return (batch,)
        info = {key: entries.pop(key) for key in (_WEIGHT, "index") if key in entries}
        if not (with_info or has_more or adds_keys):
            return (self.transform(batch) if self._has_transforms else batch,)
        axes = 2 if self._slices and self._slices.output_layout == "batch_time" else 1
        if batch.ndim > axes:  # they repeat along the rows' own axes
            info = {key: value.flatten(axes)[..., 0] for key, value in info.items()}
        if self._slices is not None:
            size = size or info["index"].numel()  # as it was asked for
            steps = self._slices.steps_in(size)
            batch = self._slices.finish(batch, info, steps, adds_keys)
        elif isinstance(self._sampler, samplers.StalenessAwareSampler):
            info["staleness"] = self._sampler.staleness(batch.get(self._sampler.version_key))
        batch = containers.from_fields(batch) if self._is_marked else batch
        return self._completed(self._collate_fn(batch) if self._collate_fn else batch, info)

    def _completed(self, batch: Any, info: dict[Any, Any]) -> Drawn:
        added = {key: info[key] for key in ("index", _WEIGHT, "staleness") if key in info}
        if self._slices is not None or self._storage.ndim == 2:
            info["index"] = self._storage.coordinates(info["index"])
            added["index"] = torch.stack(info["index"], dim=-1)
        if self._has_transforms:
            batch = self.transform(self._with_keys(batch, added))
        return Drawn(self._with_keys(batch, added), info)

    def _with_keys(self, batch: Any, added: dict[str, torch.Tensor]) -> Any:
        if self._adds_keys and isinstance(batch, TensorDictBase):
            for key, value in added.items():
                if key not in batch.keys():  # noqa: SIM118
                    batch.set(key, _spread(value, batch))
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

    # Saving

    def _own_state(self) -> dict[str, Any]:
        storage = self._native.storage
        return {
            "counts": self._counts.clone(),
            "streams": self._storage.streams.clone(),
            "compress": list(storage.compress),
            "transforms": self.transform.state_dict() if self._has_transforms else {},
        }

    def _load(self, state: Mapping[str, Any], load_rows: Any) -> None:
        if not self._storage.initialized:
            self._storage.lay_out(int(state["streams"]), state["compress"])
        load_rows()
        self._counts.copy_(state["counts"])
        self._is_marked = None
        if state["transforms"]:
            self.transform.load_state_dict(state["transforms"])

    def state_dict(self) -> dict[str, Any]:
        return {"rbpipe": self._native.state_dict(), **self._own_state()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "rbpipe" not in state_dict:
            raise rbpipe.CheckpointError("This state is not one of rbpipe.torchrl's buffers.")
        self._load(state_dict, lambda: self._native.load_state_dict(state_dict["rbpipe"]))

    def dumps(self, path: Any) -> None:
        torch.save(self._own_state(), content := io.BytesIO())
        self._native.dumps(path)
        (place("path", path) / _SIDE_FILE).write_bytes(content.getvalue())

    def loads(self, path: Any) -> None:
        if not (file := place("path", path) / _SIDE_FILE).is_file():
            raise rbpipe.CheckpointError(
                f"{file} is missing. For a folder of TorchRL's or of rbpipe's own classes, write "
                "buffer.extend(rbpipe.load_dataset(path)[:])."
            )
        state = torch.load(io.BytesIO(file.read_bytes()), weights_only=True)
        self._load(state, lambda: self._native.loads(path))

    save = dump = dumps
    load = loads

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        parts = f"{self._storage}, {self._sampler}, batch_size={self._batch_size}"
        return f"{type(self).__name__}({parts})"


def _is_key(index: Any) -> bool:
    return isinstance(index[0] if isinstance(index, tuple) and index else index, str)


def _on_device(row: Any, device: Any) -> Any:
    return row.to(device) if device not in (None, "auto") and hasattr(row, "to") else row


def _spread(value: torch.Tensor, batch: Any) -> torch.Tensor:
    """Repeated along the batch's further axes."""
    if value.shape[: batch.ndim] == batch.shape:
        return value
    return value.reshape(len(value), *[1] * (batch.ndim - 1)).expand(batch.shape).clone()
