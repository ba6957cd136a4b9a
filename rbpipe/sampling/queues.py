"""The samplers that hand rows out once, or in groups."""

from typing import Any, ClassVar

import numpy as np

from rbpipe.arguments import MOST_AT_ONCE, KeyLike, as_key, count, flag
from rbpipe.sampling.samplers import Sampler
from rbpipe.settings import Setting, Use


class QueueSampler(Sampler):
    """Oldest first, each row once, and then it is gone.

    It waits for a full batch, and a full buffer makes writers wait. After ``finish()`` it hands out
    the rest and ends.

    Example:
        >>> from rbpipe import LazyTensorStorage, QueueSampler, ReplayBuffer
        >>> queue = ReplayBuffer(storage=LazyTensorStorage(8), sampler=QueueSampler(), batch_size=2)
        >>> slots = queue.extend({"x": [1, 2, 3, 4, 5]})
        >>> queue.finish()
        >>> [batch["x"].tolist() for batch in queue], len(queue)
        ([[1, 2], [3, 4], [5]], 0)
    """


class GroupSampler(Sampler):
    """Only whole groups, at random. The batch size counts rows, and a batch is ``[groups, size]``.

    Example:
        >>> from rbpipe import GroupSampler, LazyTensorStorage, ReplayBuffer
        >>> sampler = GroupSampler("prompt", size=2, queue=True)
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=sampler)
        >>> slots = buffer.extend({"prompt": [7, 8, 9, 8, 7]})
        >>> buffer.sample(4)["prompt"].tolist()
        [[8, 8], [7, 7]]

    Args:
        key: A field whose value the rows of a group share. They may arrive in any order.
        size: How many rows make a group whole.
        queue: Hand each group out once, in the order that they became whole, as ``QueueSampler``
            does with rows.
    """

    _SETTINGS: ClassVar = {
        "key": Setting(lambda _, key: as_key(key), Use.ROWS),
        "size": Setting(lambda name, size: count(name, size, most=MOST_AT_ONCE), Use.BUFFER),
        "queue": Setting(flag, Use.BUFFER),
    }

    def __init__(self, key: KeyLike, size: int, *, queue: bool = False) -> None:
        self.key: Any = key
        self.size, self.queue = size, queue

    def draw(self, rows: Any, count: int, rng: np.random.Generator) -> Any:
        """The id of one row of each group, for a batch of ``count`` rows."""
        return rows.random_ids(count // self.size)

    def __repr__(self) -> str:
        return f"GroupSampler({self.key!r}, {self.size}, queue={self.queue})"
