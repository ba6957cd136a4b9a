"""What is particular to batches of slices: their marks, and why there may be none."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.sampling import interleaving, windows
from rbpipe.sampling.plans import NothingToSample, empty_error
from rbpipe.sampling.samplers import Slicing
from rbpipe.sampling.taps import Tap
from rbpipe.sampling.tree import Weighing
from rbpipe.sampling.view import Fields
from rbpipe.schema import Schema, Shape, lookup
from rbpipe.storage.table import Table
from rbpipe.timeline import HEAD

MASK, SLICE_END = ("collector", "mask"), ("collector", "slice_end")


def _or_first(stored: torch.Tensor, is_first: torch.Tensor) -> torch.Tensor:
    return stored.masked_fill_(is_first.view(-1, *[1] * (stored.ndim - 1)), 1)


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
        self._left_out = schema.fields.keys() - set(fields)
        self.taps: dict[Key, Tap] = {}
        if slices.truncated_key is not None:
            self._mark_ends(slices.truncated_key, fields)
        for key in (*self._last, *filter(None, [self._init])):
            if key in fields and fields[key].axes:
                raise ValueError(
                    f"Slices mark their ends in {spell(key)}, and a view gives that an axis of "
                    "steps. Leave it out of the view, or use truncated_key=None and init_key=None."
                )
        if slices.cross_episodes and slices.init_key is not None:
            self._mark_episodes(slices.init_key, fields)
        if slices.output_layout == "batch_time":
            fields.claim(SLICE_END, "Rename yours, or leave it out.")
        if not slices.strict_length:
            fields.claim(MASK, "Rename yours, or write only the steps where it is true.")
        self.form = self._init, self._last, self._blank, slices.output_layout, slices.strict_length

    def _mark_ends(self, key: Key, fields: Fields) -> None:
        schema = self._schema
        truncated = lookup(key, schema.fields) or key
        done, terminated = ((*truncated[:-1], flag) for flag in ("done", "terminated"))
        stored = [schema.fields[k] for k in (truncated, done, terminated) if k in schema.fields]
        fresh_shape = (*schema.nodes.get(truncated[:-1], self._row_dims), 1)
        self._flag_shape = stored[0].shape if stored else fresh_shape
        self._last = [truncated, done]
        is_inferred = terminated not in schema.fields and self._left_out.isdisjoint(self._last)
        self._blank = [terminated] if is_inferred else []
        for flag in (*self._last, *self._blank):
            if flag not in schema.fields:
                fields.claim(flag, "Pass truncated_key=None.")

    def _mark_episodes(self, key: Key, fields: Fields) -> None:
        """A row is its episode's first if no step leads back from it."""
        if self._init:
            stored = fields[self._init]
            self.taps = {self._init: Tap.combine(_or_first, stored, Tap.is_pad(-1), like=stored)}
        else:
            self._init = fields.claim(key, "Name another with init_key=.")
            by_reach = np.array([True, False]).reshape(2, *[1] * len(self._init_shape))
            self.taps = {
                self._init: Tap.reach(-1, np.broadcast_to(by_reach, (2, *self._init_shape)))
            }
        self._left_out.discard(self._init)  # without it, nothing would tell the episodes apart

    @property
    def _init_shape(self) -> Shape:
        return *self._schema.batch_dims((self._init or ())[:-1]), 1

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
            wanted[self._init] = np.broadcast_to(time == 0, last.shape), self._init_shape
        if not self._slices.strict_length:
            wanted[MASK] = time < steps[:, None], self._row_dims
        if self._slices.output_layout == "batch_time":
            wanted[SLICE_END] = last, (*self._row_dims, 1)
        masks = []
        for key, (by_step, shape) in wanted.items():
            shape = self._schema.fields[key].shape if key in self._schema.fields else shape
            mask = by_step.repeat(math.prod(shape)).reshape(*lead, *shape)
            masks.append((key, mask, key in self._blank))
        return [each for each in masks if each[0] not in self._left_out]

    def apply(
        self, batch: dict[Key, Any], steps: np.ndarray, lead: Shape, upload: Callable[[Any], Any]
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

    def _infer_terminated(self, batch: dict[Key, Any], unset: torch.Tensor) -> Any:
        """Marking ``done`` would hide the real ends, so they are kept as ``terminated`` first."""
        truncated, done = map(batch.get, self._last)
        if done is None:
            return unset
        return done != 0 if truncated is None else (done != 0) & (truncated == 0)


class ShortEpisodes:
    """Finds out why episodes are shorter than a slice."""

    def __init__(self, table: Table, weighing: Weighing) -> None:
        self._table, self._timeline, self._weighing = table, table.timeline, weighing
        self._next_look = 0

    def explain_nothing(self, window: int) -> NoReturn:
        if not len(self._timeline):
            raise empty_error()
        self.explain(window)
        raise NothingToSample("Every priority is 0, and so is eps. Give the sampler eps > 0.")

    def explain(self, window: int) -> None:
        """Raise if no run is as long as an anchor needs, unless padding is the right answer."""
        timeline, (_, padded, crossing, skip, _) = self._timeline, self._weighing
        longest = int((timeline.held() if crossing else timeline.episodes()).lengths.max(initial=0))
        if not 0 < longest < window + skip:
            return
        if crossing and not padded:
            raise NothingToSample(
                f"No stream is as long as a slice of {window}: the longest has {longest} steps. "
                "Write more, shorten the slices, or raise max_size."
            )
        self._refuse_interleaved(window + skip)
        if skip:
            raise NothingToSample(
                f"skip_last={skip} leaves nothing to draw: that takes an episode of "
                f"{window + skip} steps, and the longest has {longest}. Write more, or lower it."
            )
        if not padded:
            raise NothingToSample(
                f"No trajectory is as long as a slice of {window}: the longest has {longest} "
                "steps. Write more, shorten the slices, pad with strict_length=False, or let them "
                "run on with cross_episodes=True. Whole episodes are written with extend(), since "
                "add() stores one step."
            )

    def look_for_interleaving(self, window: int) -> None:
        """Slices of one step may be right, so this waits for as many new rows as it has read."""
        head = self._timeline.clock.item(0, HEAD)
        if head >= self._next_look:
            self._refuse_interleaved(window)
            self._next_look = head + min(len(self._timeline), interleaving.MOST_ROWS)

    def _refuse_interleaved(self, window: int) -> None:
        """Raise if the newest rows are short runs of trajectories that go on later."""
        table, timeline, key = self._table, self._timeline, self._table.rule.trajectory
        if key is None or timeline.streams > 1:
            return
        ids = interleaving.newest_ids(table)
        are_short = windows.steps_ahead(timeline, ids, window).max() < window
        if are_short and interleaving.trajectories_resume(table, ids):
            raise ValueError(
                f"The trajectories in {spell(key)} are interleaved, so no {window} "
                f"consecutive rows belong to one. {interleaving.MEND}"
            )
