"""Rows out of an rbpipe buffer: one restored from a checkpoint, or a dataset being split."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import is_non_tensor

from rbpipe.batch import BOOKKEEPING
from rbpipe.buffer import ReplayBuffer
from rbpipe.checkpoint import storage_for
from rbpipe.datasets.readers.common import Fields, Notes, Run, flatten, progress, spans


def read(path: Path, notes: Notes) -> Iterator[Run]:
    with ExitStack() as stack:
        try:
            buffer = stack.enter_context(ReplayBuffer(storage=storage_for(path)))
            buffer.loads(path)
        except (ValueError, TypeError) as error:
            message = f"{path} must be a whole checkpoint of one buffer with rows of one shape."
            raise ValueError(f"{message} {error}") from error
        yield from episode_runs(buffer, progress(buffer.episodes(), path, " episodes"))


def episode_runs(buffer: ReplayBuffer, episodes: Iterable[torch.Tensor]) -> Iterator[Run]:
    size = row_bytes(buffer)
    for number, slots in enumerate(episodes):
        for span in spans(0, len(slots), size):
            yield Run(stored(buffer, slots[span]), f"episode {number}", span.stop == len(slots))


def stored(buffer: ReplayBuffer, slots: Any) -> Fields:
    """The fields that were written to ``slots``, without the buffer's own."""
    return {
        key: np.array(leaf.tolist(), dtype=object) if is_non_tensor(leaf) else leaf
        for key, leaf in flatten(buffer[slots]).items()
        if not (len(key) == 1 and key[0] in BOOKKEEPING)
    }


def row_bytes(buffer: ReplayBuffer) -> int:
    return sum(leaf.nbytes for leaf in stored(buffer, slice(0, 1)).values()) if len(buffer) else 0
