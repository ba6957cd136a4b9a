"""The fields that slices and n-step returns add to a gathered batch."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.batch import entries_beside
from rbpipe.sampling.planner import Plan
from rbpipe.sampling.samplers import Slicing
from rbpipe.sampling.views import NStep
from rbpipe.schema import Schema, Shape, lookup

REWARD, TERMINATED = ("next", "reward"), ("next", "terminated")
MASK, SLICE_END = ("collector", "mask"), ("collector", "slice_end")
STEPS = "steps_to_next_obs"

Upload: TypeAlias = Callable[[np.ndarray], torch.Tensor]


def _claim(schema: Schema, key: Key, mend: str) -> None:
    blocked = any(key[:end] in schema.fields for end in range(len(key) + 1))
    if blocked or key in schema.nodes:
        raise ValueError(f"Batches would get a field {spell(key)}, which the rows have. {mend}")


class NStepMarks:
    """Folds the ``n`` gathered rewards of each row into their sum."""

    def __init__(self, schema: Schema, view: NStep) -> None:
        reward = schema.field(REWARD, "NStep")
        schema.field(TERMINATED, "NStep, to tell termination from truncation,")
        _claim(schema, (view.discount_key,), "Choose another with NStep(discount_key=...).")
        _claim(schema, (STEPS,), "Store single steps: NStep sums them when a batch is read.")
        if schema.nodes[("next",)]:
            raise ValueError("NStep needs rows with no batch dimensions. Use ndim=2 for streams.")
        self._view = view
        self._dtype = reward.dtype if reward.dtype.is_floating_point else torch.float32

    def check_writable_back(self, batch: Any, keys: list[Key]) -> None:
        if batch.get(STEPS, None) is not None and any(key[0] == "next" for key in keys):
            raise ValueError(
                "In an NStep batch, the fields under 'next' belong to later rows. Change those of "
                "the single steps instead, which buffer[batch['index']] gives."
            )

    def apply(self, batch: Any, plan: Plan, upload: Upload) -> None:
        assert plan.steps is not None
        following, steps = batch.get("next"), plan.steps
        rewards = following.get("reward")
        exact = np.float64 if self._dtype is torch.float64 else np.float32
        n, gamma = plan.horizon or (self._view.n, self._view.gamma)
        powers = gamma ** np.arange(n + 1)
        weights = (powers[:-1] * (np.arange(n) < steps[:, None])).astype(exact)
        scale = upload(weights.reshape(*weights.shape, *[1] * (rewards.ndim - 2)))
        # Steps beyond the last repeat it, and 0 times an infinite reward would be NaN.
        total = torch.where(scale > 0, rewards * scale, 0).sum(1).to(self._dtype)
        following.set("reward", total)
        terminated = following.get("terminated")
        per_row = (len(steps), *[1] * (terminated.ndim - 1))
        discount = upload(powers[steps].astype(exact).reshape(per_row))
        batch.set(self._view.discount_key, discount * terminated.logical_not())
        batch.set(STEPS, upload(steps.reshape(len(steps), *[1] * (total.ndim - 1)).copy()))


class SliceMarks:
    """Marks each slice's first and last step, and its padding, under TorchRL's keys."""

    def __init__(self, schema: Schema, slices: Slicing) -> None:
        self._schema, self._slices = schema, slices
        self._row_dims = schema.nodes.get((), ())
        self._init = slices.init_key and lookup(slices.init_key, schema.fields)
        self._last: list[Key] = []
        self._blank: list[Key] = []
        self._cached: tuple[Any, dict[Key, np.ndarray]] = None, {}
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
                _claim(schema, key, "Pass truncated_key=None.")
        if slices.output_layout == "batch_time":
            _claim(schema, SLICE_END, "Rename yours, or leave it out.")
        if not slices.strict_length:
            _claim(schema, MASK, "Rename yours, or write only the steps where it is true.")

    def check_writable_back(self, batch: Any, keys: list[Key]) -> None:
        for key in keys:
            if key in self._last or key == self._init:
                raise ValueError(
                    f"Slices mark their ends in {spell(key)}, and writing that back would cut "
                    "episodes. Leave it out, or use truncated_key=None and init_key=None."
                )

    def _masks(self, steps: np.ndarray, lead: Shape) -> dict[Key, np.ndarray]:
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
        masks = {}
        for key, (by_step, shape) in wanted.items():
            shape = self._schema.fields[key].shape if key in self._schema.fields else shape
            masks[key] = by_step.repeat(math.prod(shape)).reshape(*lead, *shape)
        return masks

    def apply(self, batch: Any, plan: Plan, upload: Upload) -> None:
        assert plan.steps is not None
        size, masks = self._cached
        if size != (key := (len(plan.steps), len(plan.ids))):
            lead = batch.batch_size[: batch.ndim - len(self._row_dims)]
            masks = self._masks(plan.steps, lead)
            if self._slices.strict_length:  # whole slices are all marked alike
                self._cached = key, masks
        for name, mask in masks.items():
            entries = entries_beside(batch, name)
            if name in self._blank:
                entries[name[-1]] = self._infer_terminated(batch, upload(mask.copy()))
            elif (stored := entries.get(name[-1])) is None:
                entries[name[-1]] = upload(mask.copy())
            elif stored.dtype is torch.bool and batch.device is None:
                flags = stored.numpy()  # several times cheaper than any torch operation
                flags |= mask
            else:
                stored.masked_fill_(upload(mask), 1)

    def _infer_terminated(self, batch: Any, unset: torch.Tensor) -> Any:
        """Marking ``done`` would hide the real ends, so they are kept as ``terminated`` first."""
        truncated, done = (batch.get(flag, None) for flag in self._last)
        if done is None:
            return unset
        return done != 0 if truncated is None else (done != 0) & (truncated == 0)
