"""Statistics over a buffer's rows, in the memory of a few of them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rbpipe import ReplayBuffer
from rbpipe.arguments import Key, KeyLike, amount, as_key, listed, optional_count, spell
from rbpipe.datasets.images import is_image
from rbpipe.datasets.stored import StoredRows
from rbpipe.internals import Field, lookup

_MOST_RANKED = 1 << 23  # values of one field that are sorted for its quantiles
_LEVELS = 256


def observation_stats(buffer: ReplayBuffer, key: KeyLike = "observation") -> tuple[Any, Any]:
    """The mean and the standard deviation of a field over the rows held, element by element.

    Both are computed in float64, and are float32 unless the field is float64. A nested field gives
    TensorDicts, without its text. A constant element has a deviation of 0: clamp before dividing.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, observation_stats
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100))
        >>> slots = buffer.extend({"observation": [[0.0, 5.0], [2.0, 5.0]]})
        >>> observation_stats(buffer)
        (tensor([1., 5.]), tensor([1., 0.]))
    """
    rows = StoredRows(buffer, "observation_stats")
    prefix, fields = _numbers_under(rows, key, "key")
    means, deviations = {}, {}
    for field in fields:
        moments = _Moments(rows.blocks(field.key, rows.ids))
        means[field.key[len(prefix) :]] = moments.mean.to(_result_type(field))
        deviations[field.key[len(prefix) :]] = moments.std.to(_result_type(field))
    if () in means:
        return means[()], deviations[()]
    return TensorDict(means), TensorDict(deviations)


def field_stats(
    buffer: ReplayBuffer,
    keys: Sequence[KeyLike] | str = ("observation", "action"),
    *,
    quantiles: Sequence[float] = (0.01, 0.1, 0.5, 0.9, 0.99),
    max_images: int | None = 2000,
) -> TensorDict:
    """Under each field's key, its ``mean``, ``std``, ``min``, ``max`` and ``q01``, ``q10``...

    They are for each element, or for each channel of an image.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, field_stats
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100))
        >>> slots = buffer.extend({"action": [1.0, 2.0, 9.0]})
        >>> stats = field_stats(buffer, ["action"])
        >>> [stats["action", name].item() for name in ("min", "q50", "mean", "max")]
        [1.0, 2.0, 4.0, 9.0]

    Args:
        buffer: A dataset, or a buffer on a tensor or memmap storage.
        keys: A list of fields or nested nodes.
        quantiles: Of a field with over 8 million values, these come from evenly spread rows.
        max_images: Look at no more than so many images of each field, evenly spread.
    """
    rows, stats = StoredRows(buffer, "field_stats"), TensorDict()
    levels = [amount("A quantile", level, most=1) for level in quantiles]
    limit = optional_count("max_images", max_images)
    for key in [keys] if isinstance(keys, str) else keys:
        for field in _numbers_under(rows, key, "keys")[1]:
            if field.dtype is torch.uint8 and is_image(field.shape, (1, 3, 4)):
                found = _of_images(rows, field, levels, limit)
            else:
                found = _of_elements(rows, field, levels)
            names = ["mean", "std", "min", "max", *map(_quantile_name, levels)]
            for name, values in zip(names, found, strict=True):
                stats[(*field.key, name)] = torch.as_tensor(values).to(_result_type(field))
    return stats


def _quantile_name(level: float) -> str:
    return f"q{100 * level:02g}"


def _numbers_under(rows: StoredRows, key: KeyLike, argument: str) -> tuple[Key, list[Field]]:
    schema = rows.schema
    prefix = lookup(as_key(key), schema.fields | schema.nodes) or as_key(key)
    numbers = [field for field in schema.fields.values() if not field.text]
    if not (found := [field for field in numbers if field.key[: len(prefix)] == prefix]):
        raise ValueError(
            f"The rows have no numbers under {spell(prefix)}. "
            f"Set {argument} to one of: {listed([spell(field.key) for field in numbers])}."
        )
    if ragged := [spell(field.key) for field in found if field.ragged]:
        raise TypeError(
            "Statistics are for each element, which needs rows of one shape, unlike those of "
            f"{listed(ragged)}. Set {argument} to fields that are not ragged."
        )
    return prefix, found


def _result_type(field: Field) -> torch.dtype:
    return torch.float64 if field.dtype is torch.float64 else torch.float32


def _spread(ids: np.ndarray, most: int | None) -> np.ndarray:
    if most is None or len(ids) <= most:
        return ids
    # By the golden ratio, since a fixed stride could keep meeting the same step of each episode.
    return ids[np.unique((np.arange(most) * 0.6180339887498949 % 1 * len(ids)).astype(np.int64))]


def _of_elements(rows: StoredRows, field: Field, levels: list[float]) -> list[Any]:
    moments = _Moments(rows.blocks(field.key, rows.ids))
    found = [moments.mean, moments.std, moments.least, moments.most]
    if levels:
        ranked = _spread(rows.ids, max(_MOST_RANKED // max(math.prod(field.shape), 1), 1))
        values = rows.read(field.key, ranked).double().numpy()
        found += list(np.quantile(values, levels, axis=0, overwrite_input=True))
    return found


def _of_images(rows: StoredRows, field: Field, levels: list[float], limit: int | None) -> list[Any]:
    """Each statistic follows exactly from a channel's histogram."""
    counts = torch.zeros(field.shape[2], _LEVELS, dtype=torch.int64)
    for images in rows.blocks(field.key, _spread(rows.ids, limit)):
        for channel, own in enumerate(counts):
            own += images[..., channel].flatten().bincount(minlength=_LEVELS)
    total, shades = int(counts[0].sum()), torch.arange(_LEVELS, dtype=torch.float64)
    mean = (counts * shades).sum(dim=1) / total
    std = ((counts * (shades - mean[:, None]) ** 2).sum(dim=1) / total).sqrt()

    def quantile(level: float) -> torch.Tensor:
        rank = level * (total - 1)
        low, high = ((counts.cumsum(1) <= at).sum(1) for at in (int(rank), math.ceil(rank)))
        return low + (high - low).double() * (rank % 1)

    return [mean, std, *map(quantile, (0, 1, *levels))]


class _Moments:
    """Sums squared distances from the mean, which keep their digits where plain squares cancel."""

    def __init__(self, blocks: Iterable[torch.Tensor]) -> None:
        self.mean = squares = torch.zeros((), dtype=torch.float64)
        self.least, self.most, rows = self.mean + math.inf, self.mean - math.inf, 0
        for values in map(torch.Tensor.double, blocks):
            mean, share = values.mean(dim=0), len(values) / (rows + len(values))
            shift = mean - self.mean
            squares = squares + (values - mean).square_().sum(dim=0) + shift * rows * share * shift
            self.mean, rows = self.mean + shift * share, rows + len(values)
            self.least = self.least.minimum(values.amin(dim=0))
            self.most = self.most.maximum(values.amax(dim=0))
        self.std = (squares / rows).sqrt()
