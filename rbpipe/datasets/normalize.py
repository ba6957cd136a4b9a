"""A stage that brings fields to a common scale, and back."""

from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase

from rbpipe import ReplayBuffer
from rbpipe.arguments import Key, KeyLike, as_key, listed, spell
from rbpipe.datasets.statistics import field_stats
from rbpipe.internals import lookup

_MODES = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "quantiles": ("q01", "q99")}
_NO_SPREAD = 1e-6
_Scales: TypeAlias = dict[Key, tuple[torch.Tensor, torch.Tensor]]  # each field's centre and scale


class Normalize:
    """Scales fields, and their twins under ``"next"``. An element that never varies is only moved.

    Example:
        >>> from rbpipe import LazyTensorStorage, Normalize, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100))
        >>> slots = buffer.extend({"action": [0.0, 5.0, 10.0]})
        >>> normalize = Normalize({"action": "min_max"}).fit(buffer)  # or give it as a transform
        >>> scaled = normalize(buffer[:])["action"]
        >>> scaled.tolist(), normalize.undo(scaled, "action").tolist()
        ([-1.0, 0.0, 1.0], [0.0, 5.0, 10.0])

    Args:
        modes: For each field or nested node: ``"mean_std"`` for a mean of 0 and a deviation of 1,
            ``"min_max"`` for -1 to 1, or ``"quantiles"`` for -1 and 1 at the 1% and 99% quantiles.
        stats: What ``field_stats`` gave. Without them, call ``fit``. ``load_dataset`` does so, and
            ``split_dataset`` with its training side.
    """

    def __init__(self, modes: Mapping[Any, str], stats: Any = None) -> None:
        self.modes, self.stats = modes, stats

    @property
    def stats(self) -> Any:
        """What ``field_stats`` gave, or None until they are fitted."""
        return self._stats

    @stats.setter
    def stats(self, stats: Any) -> None:
        self._stats = TensorDict(stats) if isinstance(stats, dict) else stats

    @property
    def modes(self) -> Mapping[Any, str]:
        """How each field or nested node is scaled."""
        return self._modes

    @modes.setter
    def modes(self, modes: Mapping[Any, str]) -> None:
        if not (isinstance(modes, Mapping) and modes and set(modes.values()) <= _MODES.keys()):
            raise ValueError(
                f"Normalize takes a dict that gives each key one of {list(_MODES)}, not {modes!r}."
            )
        self._modes = modes

    def fit(self, buffer: ReplayBuffer) -> Self:
        """Take the statistics from the rows that a buffer holds, and return this object."""
        ranks = (0.01, 0.99) if "quantiles" in self.modes.values() else ()
        self.stats = field_stats(buffer, list(self.modes), quantiles=ranks)
        return self

    def __call__(self, batch: Any) -> TensorDictBase:
        scales, batch = self._scales(), TensorDict(batch) if isinstance(batch, dict) else batch
        for key in scales:
            if batch.get(key, None) is None and batch.get(("next", *key), None) is None:
                raise ValueError(
                    f"Normalize names {spell(key)}, which the batch does not have. For just one "
                    "field, call its scale(tensor, key)."
                )
        for key, (centre, scale) in _with_twins(scales).items():
            if (values := batch.get(key, None)) is not None:
                batch.set(key, _scaled(values, centre, scale))
        return batch

    def scale(self, values: Any, key: KeyLike) -> torch.Tensor:
        """One field's tensor, such as a live observation, as a batch would have it."""
        return _scaled(torch.as_tensor(values), *self._scale_of(key))

    def undo(self, values: Any, key: KeyLike | None = None) -> Any:
        """In the source's units: one field's tensor, given its ``key``; or a copy of a batch."""
        if key is not None:
            return _unscaled(torch.as_tensor(values), *self._scale_of(key))
        if not isinstance(values, TensorDictBase):
            raise TypeError("Say which field this is, as in undo(tensor, 'action').")
        batch = values.copy()
        for field, (centre, scale) in _with_twins(self._scales()).items():
            if (own := batch.get(field, None)) is not None:
                batch.set(field, _unscaled(own, centre, scale))
        return batch

    def _scale_of(self, key: KeyLike) -> tuple[torch.Tensor, torch.Tensor]:
        named = self._scales()
        scales = _with_twins(named)
        if (found := lookup(as_key(key), scales)) is None:
            raise ValueError(f"Normalize scales {listed(list(map(spell, named)))}, not {key!r}.")
        return scales[found]

    def _scales(self) -> _Scales:
        """Of two names for a field, the longer counts."""
        if self.stats is None:
            raise RuntimeError("Normalize has no statistics. Pass stats=, or call fit(buffer).")
        fields = {as_key(key)[:-1]: None for key in self.stats.keys(True, True)}
        nodes = {field[:end]: None for field in fields for end in range(1, len(field) + 1)}
        modes, scales = {}, {}
        for name, mode in self.modes.items():
            if (node := lookup(as_key(name), nodes)) is None:
                raise ValueError(f"Normalize has no statistics of {name!r}. Call fit(buffer).")
            modes[node] = mode
        for field in fields:
            if named := [node for node in modes if field[: len(node)] == node]:
                mode = modes[max(named, key=len)]
                first, second = (self.stats.get((*field, name), None) for name in _MODES[mode])
                if first is None or second is None:
                    raise ValueError(
                        f"For {mode!r}, Normalize needs the {' and '.join(_MODES[mode])} of "
                        f"{spell(field)}, which its statistics lack. Call fit(buffer)."
                    )
                if mode != "mean_std":
                    first, second = (first + second) / 2, (second - first) / 2
                scales[field] = first, second.where(second > _NO_SPREAD, 1)
        return scales


def _with_twins(scales: _Scales) -> _Scales:
    """A twin that is named itself has its own scale, and not both."""
    return {("next", *key): own for key, own in scales.items()} | scales


def _scaled(values: torch.Tensor, centre: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    values = _as_floats(values)
    return (values - centre.to(values)) / scale.to(values)


def _unscaled(values: torch.Tensor, centre: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    values = _as_floats(values)
    return values * scale.to(values) + centre.to(values)


def _as_floats(values: torch.Tensor) -> torch.Tensor:
    return values if values.is_floating_point() else values.float()
