"""How far an episode had come, when one write replaces every row that could tell."""

from collections.abc import Callable

import numpy as np
import torch

from rbpipe.arguments import Key
from rbpipe.episodes import EpisodeRule
from rbpipe.schema import Columns
from rbpipe.timeline import CLOSED, FLOOR, HEAD, Timeline
from rbpipe.values import as_bytes


def steps_before(
    rule: EpisodeRule,
    timeline: Timeline,
    read_field: Callable[[Key, np.ndarray], torch.Tensor],
    columns: Columns,
    streams: np.ndarray,
    rows: np.ndarray,
    cuts: np.ndarray | None,
) -> np.ndarray:
    """For each stream, how many steps its episode has before the last of its ``rows``.

    ``rows`` is ``[streams, n]``: the columns' rows that come next, of which only the last is kept.
    """
    heads = timeline.clock[streams, HEAD]
    newest = np.maximum(heads - 1, 0) * timeline.streams + streams

    def with_newest(key: Key) -> torch.Tensor:
        new = as_bytes(columns[key])[rows.ravel()].cpu().view(*rows.shape, -1)
        both = torch.cat([as_bytes(read_field(key, newest))[:, None], new], dim=1)
        return both.flatten(0, 1).view(columns[key].dtype)

    values, (count, length) = {key: with_newest(key) for key in rule.keys}, rows.shape
    opens = rule.flagged(values, count * (length + 1)).reshape(count, -1)[:, :-1]
    if rule.trajectory is not None:
        names = as_bytes(values[rule.trajectory]).numpy().reshape(count, length + 1, -1)
        opens |= (names[:, 1:] != names[:, :-1]).any(axis=2)
    if cuts is not None:
        opens |= cuts[rows]
    opens[:, 0] |= (timeline.clock[streams, CLOSED] != 0) | (
        timeline.clock[streams, FLOOR] == heads
    )
    ongoing = heads - timeline.episode_starts(streams, heads) + length - 1
    return np.where(opens.any(axis=1), opens[:, ::-1].argmax(axis=1), ongoing)
