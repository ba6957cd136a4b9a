"""The id, length and return of each episode, by which ``episodes=`` chooses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.datasets.readers.options import REWARD_KEYS
from rbpipe.datasets.stored import StoredRows
from rbpipe.internals import Ragged


class Episodes(NamedTuple):
    """Each array has an entry for each episode."""

    ids: np.ndarray  # its value of the field "episode", or else its number
    lengths: np.ndarray
    returns: np.ndarray | None

    def matching(self, condition: Callable[..., Any]) -> np.ndarray:
        """The condition gets all episodes at once, so that it can rank them, if it takes arrays."""
        returns = np.full(len(self.ids), np.nan) if self.returns is None else self.returns
        try:
            answers = np.asarray(condition(self.lengths.copy(), returns.copy()))
        except (ValueError, TypeError):
            answers = np.zeros(())
        if answers.shape != self.ids.shape:
            answers = np.array(list(map(condition, self.lengths.tolist(), returns.tolist())))
        if answers.dtype != bool or answers.shape != self.ids.shape:
            raise TypeError(
                "episodes= must say True or False for each episode, as in "
                f"`lambda length, total: total > 0`, and it gave {answers.dtype} values."
            )
        if not answers.any():
            lack = " It has no rewards, so each return is NaN." if self.returns is None else ""
            raise ValueError(f"episodes= chose none of the dataset's {len(answers):,}.{lack}")
        return answers


def list_episodes(rows: StoredRows) -> Episodes:
    fields, ids, returns = rows.schema.fields, np.arange(len(rows.starts)), None
    numbers = [key for key, field in fields.items() if not field.text]
    if ("episode",) in numbers and fields["episode",].shape in ((), (1,)):
        ids = rows.read(("episode",), rows.ids[rows.starts]).flatten().long().numpy()
    if key := next((key for key in REWARD_KEYS if key in numbers), None):
        sums = list(map(_row_sums, rows.blocks(key, rows.ids)))
        returns = np.add.reduceat(torch.cat(sums).numpy(), rows.starts)
    return Episodes(ids, rows.lengths, returns)


def _row_sums(rewards: torch.Tensor | Ragged) -> torch.Tensor:
    values = rewards.padded()[0] if isinstance(rewards, Ragged) else rewards
    return values.double().reshape(len(values), -1).sum(dim=1)
