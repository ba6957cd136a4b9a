"""A stage that brings fields to a common scale, and back."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from tensordict import TensorDictBase

from rbpipe.arguments import Key, KeyLike, as_key, listed, spell
from rbpipe.buffer import ReplayBuffer
from rbpipe.datasets.statistics import field_stats
from rbpipe.schema import lookup

_MODES = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantiles": ("q01", "q99")}
_NO_SPREAD = 1e-6


class Normalize:
    """Scales fields, and their twins under ``"next"``. An element that never varies is only moved.

    Args:
        modes: For each field or nested node: ``"mean_std"`` for a mean of 0 and a deviation of 1,
            ``"min_max"`` for -1 to 1, or ``"quantiles"`` for -1 and 1 at the 1% and 99% quantiles.
        stats: What ``field_stats`` gave. Without them, call ``fit``. ``load_dataset`` does so, and
            ``split_dataset`` with its training side.
    """

    def __init__(self, modes: Mapping[Any, str], stats: Any = None) -> None:
        self.modes, self.stats = modes, stats

    @property
    def modes(self) -> Mapping[Any, str]:
        return self._modes

    @modes.setter
    def modes(self, modes: Mapping[Any, str]) -> None:
        if not (isinstance(modes, Mapping) and modes and set(modes.values()) <= _MODES.keys()):
            raise ValueError(
                f"Normalize takes a dict that gives each key one of {list(_MODES)}, not {modes!r}."
            )
        self._modes = modes

    def fit(self, buffer: ReplayBuffer) -> Self:
        ranks = (0.01, 0.99) if "quantiles" in self.modes.values() else ()
        self.stats = field_stats(buffer, list(self.modes), quantiles=ranks)
        return self

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        for key, centre, scale in self._scales():
            if not (keys := _present(batch, key)):
                raise ValueError(f"Normalize names {spell(key)}, which the batch does not have.")
            for own in keys:
                values = _as_floats(batch.get(own))
                batch.set(own, (values - centre.to(values)) / scale.to(values))
        return batch

    def undo(self, values: Any, key: KeyLike | None = None) -> Any:
        """In the source's units: one field's tensor, given its ``key``; or a copy of a batch."""
        scales = {own: (centre, scale) for own, centre, scale in self._scales()}
        if key is not None:
            if (found := lookup(as_key(key), scales)) is None:
                raise ValueError(
                    f"Normalize scales {listed(list(map(spell, scales)))}, not {key!r}."
                )
            centre, scale = scales[found]
            values = _as_floats(torch.as_tensor(values))
            return values * scale.to(values) + centre.to(values)
        if not isinstance(values, TensorDictBase):
            raise TypeError("Say which field this is, as in undo(tensor, 'action').")
        batch = values.copy()
        for field in scales:
            for own in _present(batch, field):
                batch.set(own, self.undo(batch.get(own), field))
        return batch

    def _scales(self) -> Iterator[tuple[Key, torch.Tensor, torch.Tensor]]:
        """Each field with its centre and its scale. Of two names for it, the longer counts."""
        if self.stats is None:
            raise RuntimeError("Normalize has no statistics. Pass stats=, or call fit(buffer).")
        fields = {as_key(key)[:-1]: None for key in self.stats.keys(True, True)}
        nodes = {field[:end]: None for field in fields for end in range(1, len(field) + 1)}
        modes = {}
        for name, mode in self.modes.items():
            if (node := lookup(as_key(name), nodes)) is None:
                raise ValueError(f"Normalize has no statistics of {name!r}. Call fit(buffer).")
            modes[node] = mode
        for field in fields:
            if named := [node for node in modes if field[: len(node)] == node]:
                mode = modes[max(named, key=len)]
                first, second = (self.stats[(*field, name)] for name in _MODES[mode])
                if mode != "mean_std":
                    first, second = (first + second) / 2, (second - first) / 2
                yield field, first, second.where(second > _NO_SPREAD, 1)


def _present(batch: TensorDictBase, key: Key) -> list[Key]:
    return [own for own in (key, ("next", *key)) if batch.get(own, None) is not None]


def _as_floats(values: torch.Tensor) -> torch.Tensor:
    return values if values.is_floating_point() else values.float()
