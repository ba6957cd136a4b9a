"""Statistics over all of a buffer's rows, in the memory of a few of them."""

from typing import Any

import torch
from tensordict import TensorDict

from rbpipe.arguments import Key, KeyLike, as_key, listed, spell
from rbpipe.buffer import ReplayBuffer
from rbpipe.datasets.readers.buffers import row_bytes, stored
from rbpipe.datasets.readers.common import spans
from rbpipe.storage.kinds import ListStorage


def observation_stats(buffer: ReplayBuffer, key: KeyLike = "observation") -> tuple[Any, Any]:
    """The mean and the standard deviation of a field over the rows held, element by element.

    Both are computed in float64, and are float32 unless the field is float64. A nested field gives
    TensorDicts, without its text. A constant element has a deviation of 0: clamp before dividing.
    """
    if not isinstance(buffer, ReplayBuffer) or isinstance(buffer.storage, ListStorage):
        raise TypeError(
            "observation_stats reads the fields of a dataset, or of a ReplayBuffer on a tensor or "
            "memmap storage. Pass one of those; of a Mixture, one of its buffers."
        )
    prefix = as_key(key)
    if not len(buffer):
        raise ValueError("An empty buffer has no statistics. Write some rows first.")
    slots = torch.cat(buffer.episodes())
    example = stored(buffer, slots[:1])
    numeric = [name for name, leaf in example.items() if isinstance(leaf, torch.Tensor)]
    moments = {name: _Moments() for name in numeric if name[: len(prefix)] == prefix}
    if not moments:
        raise ValueError(
            f"The rows have no numbers under {spell(prefix)}. "
            f"Set key to one of: {listed([spell(name) for name in numeric])}."
        )
    for span in spans(0, len(slots), row_bytes(buffer)):
        rows = buffer[slots[span]]
        for name, moment in moments.items():
            moment.add(rows[name])

    means: dict[Key, torch.Tensor] = {}
    deviations: dict[Key, torch.Tensor] = {}
    for name, moment in moments.items():
        dtype = torch.float64 if example[name].dtype is torch.float64 else torch.float32
        means[name[len(prefix) :]] = moment.mean.to(dtype)
        deviations[name[len(prefix) :]] = (moment.squares / moment.rows).sqrt().to(dtype)
    if prefix in moments:
        return means[()], deviations[()]
    return TensorDict(means), TensorDict(deviations)


class _Moments:
    """Sums squared distances from the mean, which keep their digits where plain squares cancel."""

    def __init__(self) -> None:
        self.rows = 0
        self.mean = self.squares = torch.zeros((), dtype=torch.float64)

    def add(self, values: torch.Tensor) -> None:
        values = values.double()
        mean, share = values.mean(dim=0), len(values) / (self.rows + len(values))
        shift = mean - self.mean
        self.squares = self.squares + (values - mean).square_().sum(dim=0)
        self.squares += shift * self.rows * share * shift
        self.mean = self.mean + shift * share
        self.rows += len(values)
