"""TorchRL's slice samplers. They choose an episode first, and then a place in it."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

import rbpipe
from rbpipe import Rows
from rbpipe.arguments import as_key
from rbpipe.torchrl.guards import Lendable
from rbpipe.torchrl.likeness import namesake
from rbpipe.torchrl.options import SLICE_END, check_options, nested_key
from rbpipe.torchrl.samplers import InEpochs, PrioritizedSampler, Rng

TRUNCATED, MASK = ("next", "truncated"), ("collector", "mask")
_USUAL_TRAJ_KEYS = (("collector", "traj_ids"), ("episode",))
_TRIES = 2  # for each slice, to find an episode that is long enough, before all are listed


def _within(rows: Rows, firsts: np.ndarray, spare: np.ndarray, rng: Rng) -> np.ndarray:
    return firsts + (rng.random(len(firsts)) * (spare + 1)).astype(np.int64) * rows.streams


def _without(batch: Any, *keys: tuple[str, str]) -> Any:
    for key in keys:
        if batch.pop(key, None) is not None and batch.get(key[0]).is_empty():
            del batch[key[0]]
    return batch


@namesake
class SliceSampler(Lendable, rbpipe.SliceSampler):
    def __new__(cls, *arguments: Any, replacement: bool = True, **options: Any) -> Any:
        if replacement or issubclass(cls, SliceSamplerWithoutReplacement):
            return super().__new__(cls, *arguments, **options)
        if cls is not SliceSampler:
            raise TypeError(
                f"{cls.__name__} always draws with replacement. Leave out replacement=False, or "
                "use SliceSamplerWithoutReplacement."
            )
        return super().__new__(SliceSamplerWithoutReplacement, *arguments, **options)

    def __init__(
        self,
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        end_key: Any = None,
        end_keys: Any = None,
        traj_key: Any = None,
        truncated_key: Any = TRUNCATED,
        init_key: Any = "is_init",
        strict_length: bool = True,
        pad_output: bool = False,
        output_layout: Any = "flat",
        replacement: bool = True,
        **options: Any,
    ) -> None:
        check_options(self, options)
        if pad_output and strict_length:
            raise ValueError("pad_output=True needs strict_length=False.")
        if end_key is not None and end_keys is not None:
            raise ValueError("Give end_key or end_keys, not both.")
        self.end_keys, self.pad_output = end_keys and list(map(as_key, end_keys)), pad_output
        # Only a TensorDictReplayBuffer sets these marks in the batch.
        self.marks = (
            nested_key(truncated_key) if output_layout == "flat" else None,
            nested_key(init_key),
        )
        rbpipe.SliceSampler.__init__(
            self,
            num_slices=num_slices,
            slice_len=slice_len,
            traj_key=nested_key(traj_key),
            end_key=nested_key(end_key),
            strict_length=strict_length,
            truncated_key=self.marks[0],
            init_key=self.marks[1],
            output_layout=output_layout,
        )

    def episode_keys(self, fields: Collection[tuple[str, ...]]) -> tuple[Any, list[Any]]:
        """A trajectory's id or else its flags, and never both."""
        ends = [self.end_key] if self.end_key else [k for k in self.end_keys or () if k in fields]
        usual = [key for key in _USUAL_TRAJ_KEYS if key in fields]
        if self.traj_key or (usual and not ends):
            return self.traj_key or usual[0], []
        return None, ends or self.end_keys or [("next", "done")]

    def steps_in(self, batch_size: int) -> int:
        """The length of each slice."""
        return self.slice_len or batch_size // (self.num_slices or 1)

    def long_enough(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Of all episodes that can give a slice, the first rows and how many steps are spare."""
        firsts, lasts = rows.episodes(np.arange(rows.episode_count()))
        spare = self._spare(rows, firsts, lasts)
        if not (is_long := spare >= 0).any():
            rows.weighted_ids(1)  # raises, with the reason that no episode can give a slice
        return firsts[is_long], spare[is_long]

    def _spare(self, rows: Rows, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
        spare = (lasts - firsts) // rows.streams - (rows.slice_len - 1)
        return spare if self.strict_length else np.maximum(spare, 0)

    def draw(self, rows: Rows, count: int, rng: Rng) -> Any:
        numbers = (rng.random(_TRIES * count) * rows.episode_count()).astype(np.int64)
        firsts, lasts = rows.episodes(numbers)
        chosen = ((spare := self._spare(rows, firsts, lasts)) >= 0).nonzero()[0][:count]
        if len(chosen) < count:
            firsts, spare = self.long_enough(rows)
            chosen = rng.integers(len(firsts), size=count)
        return _within(rows, firsts[chosen], spare[chosen], rng)

    def finish(self, batch: Any, info: dict[Any, Any], steps: int, adds_keys: bool) -> Any:
        """Add the marks to ``info``. The batch keeps them only if its buffer ``adds_keys``."""
        index = info["index"]
        is_real = (index >= 0).view(-1, steps)
        last = is_real.sum(1, keepdim=True) - 1
        info |= {key: batch.get(key) for key in (SLICE_END, MASK) if key in batch.keys(True)}
        info |= self._marks_of(batch, last, steps, adds_keys)
        if not (self.strict_length or self.pad_output or self.output_layout == "batch_time"):
            del info[MASK]
            info.update({key: value[index >= 0] for key, value in info.items()})
            return _without(batch, MASK, SLICE_END)[index >= 0]
        by_slice = index.view(-1, steps)
        info["index"] = torch.where(is_real, by_slice, by_slice.gather(1, last)).view_as(index)
        return batch if adds_keys else _without(batch, MASK, SLICE_END)

    def _marks_of(self, batch: Any, last: Any, steps: int, adds_keys: bool) -> dict[Any, Any]:
        (truncated, init), time = self.marks, torch.arange(steps, device=last.device)
        is_last = time == last
        marks = {init: time == torch.zeros_like(last)} if init and init in batch.keys(True) else {}
        if truncated:
            *node, _ = as_key(truncated)
            marks |= {truncated: is_last, (*node, "done"): is_last.clone()}
            marks[*node, "terminated"] = torch.zeros_like(is_last)
        found = {}
        for key, mark in marks.items():
            mark, stored = mark.view(*batch.shape, 1), batch.get(key, None)
            found[key] = (
                mark if stored is None else stored if adds_keys else stored | mark.view_as(stored)
            )
        return found


@namesake
class SliceSamplerWithoutReplacement(SliceSampler, InEpochs):
    """An epoch has one slice of each episode."""

    def __init__(self, *, drop_last: bool = False, shuffle: bool = True, **slices: Any) -> None:
        SliceSampler.__init__(self, **slices)
        InEpochs.__init__(self, drop_last, shuffle)

    def draw(self, rows: Rows, count: int, rng: Rng) -> Any:
        firsts, spare = self.long_enough(rows)
        numbers = self.next_numbers(len(firsts), count, rng)
        return _within(rows, firsts[numbers], spare[numbers], rng)


@namesake
class PrioritizedSliceSampler(SliceSampler, PrioritizedSampler):
    draw = rbpipe.PrioritizedSampler.draw

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float | None = 1e-8,
        dtype: Any = torch.float32,
        reduction: str | None = "max",
        *,
        max_priority_within_buffer: bool = False,
        **slices: Any,
    ) -> None:
        PrioritizedSampler.__init__(
            self, max_capacity, alpha, beta, eps, dtype, reduction, max_priority_within_buffer
        )
        SliceSampler.__init__(self, **slices)
