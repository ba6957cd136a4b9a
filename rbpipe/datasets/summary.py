"""What an imported dataset holds."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.buffer import ReplayBuffer
from rbpipe.datasets.readers.buffers import row_bytes, stored
from rbpipe.datasets.readers.common import spans
from rbpipe.storage.frozen import FrozenStorage
from rbpipe.values import dtype_name

_REWARD_KEYS = (("next", "reward"), ("next.reward",), ("reward",))


class Summary(NamedTuple):
    """``lengths`` and ``returns`` have an entry for each episode."""

    fields: list[dict[str, Any]]
    lengths: np.ndarray
    returns: np.ndarray | None


def summarize(rows: Path) -> Summary:
    with ReplayBuffer(storage=FrozenStorage(rows)) as buffer:
        example = stored(buffer, slice(0, 1))
        lengths = np.array([len(slots) for slots in buffer.episodes()])
    fields = [
        {
            "key": list(key),
            "dtype": dtype_name(leaf.dtype) if isinstance(leaf, torch.Tensor) else "str",
            "shape": list(leaf.shape[1:]),
            "bytes": leaf.nbytes * int(lengths.sum()),
        }
        for key, leaf in sorted(
            example.items(), key=lambda item: (item[0][:1] == ("next",), item[0])
        )
    ]
    reward_keys = [key for key in _REWARD_KEYS if isinstance(example.get(key), torch.Tensor)]
    if not reward_keys:
        return Summary(fields, lengths, None)
    rewards = np.empty(lengths.sum())
    with ReplayBuffer(storage=FrozenStorage(rows), text="ids") as buffer:
        for span in spans(0, len(buffer), row_bytes(buffer)):
            values = buffer[span][reward_keys[0]].double()
            rewards[span] = values.reshape(len(values), -1).sum(dim=1).numpy()
    return Summary(fields, lengths, np.add.reduceat(rewards, np.cumsum(lengths) - lengths))
