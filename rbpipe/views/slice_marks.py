"""The marks in a batch of slices: their first and last steps, and their padding."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.kernels.neighbours import write_flags
from rbpipe.rows.schema import Shape, lookup
from rbpipe.sampling.samplers import Slicing
from rbpipe.storage.table import Table
from rbpipe.views.taps import Tap
from rbpipe.views.view import Fields

MASK, SLICE_END = ("collector", "mask"), ("collector", "slice_end")
_FIRST, _LAST, _REAL, _NONE = range(4)  # the steps that a mark is set on


class _Mark(NamedTuple):
    steps: int
    shape: Shape
    place: int | None  # of the field that it is set in; None if it is a field of its own


def _or_first(stored: torch.Tensor, is_first: torch.Tensor) -> torch.Tensor:
    return stored.masked_fill_(is_first.view(-1, *[1] * (stored.ndim - 1)), 1)


class SliceMarks:
    """They go under TorchRL's keys. A stored flag that a view has left out stays out."""

    def __init__(self, table: Table, fields: Fields, slices: Slicing) -> None:
        schema, self._device, self._upload = table.schema, table.device, table.upload
        self._schema, self._fields, self._whole = schema, fields, slices.strict_length
        self.taps = dict(fields)
        self._marks: dict[Key, _Mark] = {}
        self._inferred: tuple[int, int | None] | None = None  # the places of done and truncated
        self._cached: tuple[Any, list[Any]] = None, []
        row_dims = schema.batch_dims(())
        if slices.init_key is not None:
            self._mark_starts(slices.init_key, slices.cross_episodes)
        if slices.truncated_key is not None:
            self._mark_ends(slices.truncated_key)
        if slices.output_layout == "batch_time":
            self._add(SLICE_END, _LAST, (*row_dims, 1), "Rename yours, or leave it out.")
        if not slices.strict_length:
            mend = "Rename yours, or write only the steps where it is true."
            self._add(MASK, _REAL, row_dims, mend)
        self.added = [key for key, mark in self._marks.items() if mark.place is None]
        marked = [self.taps[key] for key in self._marks.keys() - self.added]
        # Whether each is sure to be booleans that lie side by side in RAM.
        self._are_plain = table.device is None and all(
            tap.frames and tap.dtype is torch.bool for tap in marked
        )
        self.form = self._marks, self._inferred, slices.output_layout, slices.strict_length

    def _add(self, key: Key, steps: int, shape: Shape, mend: str) -> None:
        self._fields.claim(key, mend)
        self._marks[key] = _Mark(steps, shape, None)

    def _set(self, key: Key, steps: int) -> None:
        if key not in self.taps:
            return
        shape = self.taps[key].shape
        dims = self._schema.batch_dims(key[:-1])
        if shape is None or self.taps[key].step_axes or shape[: len(dims)] != dims:
            raise ValueError(
                f"Slices mark their ends in {spell(key)}, and a view changes its shape. Leave it "
                "out of the view, or use truncated_key=None and init_key=None."
            )
        self._marks[key] = _Mark(steps, shape, list(self.taps).index(key))

    def _mark_starts(self, given: Key, crossing: bool) -> None:
        """A row is its episode's first if no step leads back from it."""
        key = lookup(given, self._schema.fields)
        if crossing and key is None:
            key = self._fields.claim(given, "Name another with init_key=.")
            shape = *self._schema.batch_dims(key[:-1]), 1
            self.taps[key] = Tap.by_distance(
                -1, np.stack([np.ones(shape, bool), np.zeros(shape, bool)])
            )
        elif crossing and key is not None:
            stored = self._fields[key]
            self._set(key, _FIRST)  # for its check
            self.taps[key] = Tap.combine(_or_first, stored, Tap.padding(-1), like=stored)
        if key is not None:
            self._set(key, _FIRST)

    def _mark_ends(self, given: Key) -> None:
        stored, mend = self._schema.fields, "Pass truncated_key=None."
        truncated = lookup(given, stored) or given
        done, terminated = ((*truncated[:-1], flag) for flag in ("done", "terminated"))
        shapes = [stored[key].shape for key in (truncated, done, terminated) if key in stored]
        shape = shapes[0] if shapes else (*self._schema.batch_dims(truncated[:-1]), 1)
        is_left_out = any(key in stored and key not in self.taps for key in (truncated, done))
        if terminated not in stored and not is_left_out:
            self._add(terminated, _NONE, shape, mend)
            if done in stored:
                keys = list(self.taps)
                self._inferred = (
                    keys.index(done),
                    keys.index(truncated) if truncated in keys else None,
                )
        for key in (truncated, done):
            if key in stored:
                self._set(key, _LAST)
            else:
                self._add(key, _LAST, shape, mend)

    def check_writable_back(self, keys: list[Key]) -> None:
        for key in keys:
            if key in self._marks:
                raise ValueError(
                    f"Slices mark their ends in {spell(key)}, and writing that back would cut "
                    "episodes. Change the stored rows instead, which buffer[batch['index']] gives."
                )

    def _masks(self, steps: np.ndarray, lead: Shape) -> list[tuple[Any, np.ndarray, torch.Tensor]]:
        """Each mark's place, and its mask: flat, and as a tensor of the field's shape."""
        time = np.arange(math.prod(lead) // len(steps))
        time, lengths = np.broadcast_arrays(time, steps[:, None])
        by_step = time == 0, time == lengths - 1, time < lengths, time < 0
        masks = []
        for kind, shape, place in self._marks.values():
            mask = by_step[kind].repeat(math.prod(shape))
            masks.append((place, mask, torch.from_numpy(mask.reshape(*lead, *shape))))
        return masks

    def apply(self, fields: list[Any], steps: np.ndarray, lead: Shape) -> None:
        """Mark the values of ``taps``, and append those of ``added``."""
        size, masks = self._cached
        if size != (len(steps), lead):
            masks = self._masks(steps, lead)
            if self._whole:  # whole slices are all marked alike
                self._cached = (len(steps), lead), masks
        first_added = len(fields)
        terminated = self._inferred and _terminated(fields, *self._inferred)
        for place, flat, mask in masks:
            if place is None:
                fields.append(torch.empty_like(mask, device=self._device))
            flags = fields[-1 if place is None else place]
            if self._are_plain:
                write_flags(flags.data_ptr(), flat, place is None)
            elif place is None:
                flags.copy_(self._upload(flat).view(mask.shape))
            else:
                flags.masked_fill_(self._upload(flat).view(mask.shape), 1)
        if terminated is not None:
            fields[first_added] = terminated


def _terminated(fields: list[Any], done: int, truncated: int | None) -> torch.Tensor:
    """Marking ``done`` would hide the real ends, so they are kept as ``terminated``."""
    ended = fields[done] != 0
    return ended if truncated is None else ended & (fields[truncated] == 0)
