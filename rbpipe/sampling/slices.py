"""What is particular to batches of slices: their marks, and why there may be none."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.sampling import windows
from rbpipe.sampling.plans import NothingToSample, empty_error
from rbpipe.sampling.samplers import Slicing
from rbpipe.sampling.taps import Fields, FlatBatch, short
from rbpipe.schema import Schema, Shape, lookup
from rbpipe.storage.table import Table, as_bytes
from rbpipe.timeline import HEAD, TAIL

MASK, SLICE_END = ("collector", "mask"), ("collector", "slice_end")
_ROWS_TO_SHOW_INTERLEAVING = 1 << 14


class SliceMarks:
    """Marks each slice's first and last step, and its padding, under TorchRL's keys."""

    def __init__(self, schema: Schema, fields: Fields, slices: Slicing) -> None:
        self._schema, self._slices = schema, slices
        self._row_dims = schema.batch_dims(())
        self._init = slices.init_key and lookup(slices.init_key, schema.fields)
        self._last: list[Key] = []
        self._blank: list[Key] = []
        self._cached: tuple[Any, list[tuple[Any, np.ndarray, bool]]] = None, []
        self._flag_shape: Shape = (*self._row_dims, 1)
        if slices.truncated_key is not None:
            truncated = lookup(slices.truncated_key, schema.fields) or slices.truncated_key
            done, terminated = ((*truncated[:-1], flag) for flag in ("done", "terminated"))
            stored = [schema.fields[k] for k in (truncated, done, terminated) if k in schema.fields]
            fresh_shape = (*schema.nodes.get(truncated[:-1], self._row_dims), 1)
            self._flag_shape = stored[0].shape if stored else fresh_shape
            self._last = [truncated, done]
            self._blank = [] if terminated in schema.fields else [terminated]
        for key in (*self._last, *self._blank):
            if key not in schema.fields:
                fields.claim(key, "Pass truncated_key=None.")
        if slices.output_layout == "batch_time":
            fields.claim(SLICE_END, "Rename yours, or leave it out.")
        if not slices.strict_length:
            fields.claim(MASK, "Rename yours, or write only the steps where it is true.")

    def check_writable_back(self, keys: list[Key]) -> None:
        for key in keys:
            if key in self._last or key == self._init:
                raise ValueError(
                    f"Slices mark their ends in {spell(key)}, and writing that back would cut "
                    "episodes. Leave it out, or use truncated_key=None and init_key=None."
                )

    def _masks(self, steps: np.ndarray, lead: Shape) -> list[tuple[Any, np.ndarray, bool]]:
        """Each key, where it is set, and whether it is a ``terminated`` that has to be inferred."""
        time = np.arange(math.prod(lead) // len(steps))
        last = time == steps[:, None] - 1
        wanted = {key: (np.zeros_like(last), self._flag_shape) for key in self._blank}
        wanted |= dict.fromkeys(self._last, (last, self._flag_shape))
        if self._init:
            wanted[self._init] = np.broadcast_to(time == 0, last.shape), ()
        if not self._slices.strict_length:
            wanted[MASK] = time < steps[:, None], self._row_dims
        if self._slices.output_layout == "batch_time":
            wanted[SLICE_END] = last, (*self._row_dims, 1)
        masks = []
        for key, (by_step, shape) in wanted.items():
            shape = self._schema.fields[key].shape if key in self._schema.fields else shape
            mask = by_step.repeat(math.prod(shape)).reshape(*lead, *shape)
            masks.append((short(key), mask, key in self._blank))
        return masks

    def apply(
        self, batch: FlatBatch, steps: np.ndarray, lead: Shape, upload: Callable[[Any], Any]
    ) -> None:
        size, masks = self._cached
        if size != (len(steps), lead):
            masks = self._masks(steps, lead)
            if self._slices.strict_length:  # whole slices are all marked alike
                self._cached = (len(steps), lead), masks
        for key, mask, inferred in masks:
            if inferred:
                batch[key] = self._infer_terminated(batch, upload(mask.copy()))
            elif (stored := batch.get(key)) is None:
                batch[key] = upload(mask.copy())
            elif stored.dtype is torch.bool and stored.is_cpu:
                flags = stored.numpy()  # several times cheaper than any torch operation
                flags |= mask
            else:
                stored.masked_fill_(upload(mask), 1)

    def _infer_terminated(self, batch: FlatBatch, unset: torch.Tensor) -> Any:
        """Marking ``done`` would hide the real ends, so they are kept as ``terminated`` first."""
        truncated, done = (batch.get(short(flag)) for flag in self._last)
        if done is None:
            return unset
        return done != 0 if truncated is None else (done != 0) & (truncated == 0)


class ShortEpisodes:
    """Finds out why episodes are shorter than a slice."""

    def __init__(self, table: Table, strict: bool) -> None:
        self._table, self._timeline, self._strict = table, table.timeline, strict
        self._next_look = 0

    def explain_nothing(self, window: int) -> NoReturn:
        if not len(self._timeline):
            raise empty_error()
        self.explain(window)
        raise NothingToSample("Every priority is 0, and so is eps. Give the sampler eps > 0.")

    def explain(self, window: int) -> None:
        """Raise if no episode is as long as a slice, unless padding is the right answer."""
        longest = int(self._timeline.episodes().lengths.max(initial=0))
        if not 0 < longest < window:
            return
        self._refuse_interleaved(window)
        if self._strict:
            raise NothingToSample(
                f"No trajectory is as long as a slice of {window}: the longest has {longest} "
                "steps. Write more, shorten the slices, or pad with strict_length=False. Whole "
                "episodes are written with extend(), since add() stores one step."
            )

    def look_for_interleaving(self, window: int) -> None:
        """Slices of one step may be right, so this waits for as many new rows as it has read."""
        head = self._timeline.clock.item(0, HEAD)
        if head >= self._next_look:
            self._refuse_interleaved(window)
            self._next_look = head + min(len(self._timeline), _ROWS_TO_SHOW_INTERLEAVING)

    def _refuse_interleaved(self, window: int) -> None:
        """Raise if the newest rows are short runs of trajectories that go on later."""
        table, timeline, rule = self._table, self._timeline, self._table.rule
        if rule.trajectory is None or timeline.streams > 1:
            return
        tail, head = timeline.clock[0, [TAIL, HEAD]]
        ids = np.arange(max(tail, head - _ROWS_TO_SHOW_INTERLEAVING), head)
        if windows.steps_ahead(timeline, ids, window).max() == window:
            return
        last_rows = ids[windows.steps_ahead(timeline, ids, 2) == 1]
        columns = {key: table.read_field(key, last_rows) for key in rule.keys}
        names = as_bytes(columns[rule.trajectory]).numpy()[~rule.flagged(columns, len(last_rows))]
        if len(np.unique(names, axis=0)) < len(names):
            raise ValueError(
                f"The trajectories in {spell(rule.trajectory)} are interleaved, so no {window} "
                "consecutive rows belong to one. Give each environment its own stream: "
                "LazyTensorStorage(max_size, ndim=2)."
            )
