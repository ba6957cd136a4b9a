"""The rule that says, from a row's own fields, where an episode ends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from rbpipe.arguments import Key
from rbpipe.schema import Schema

END_FLAGS = ("done", "terminated", "truncated")
_USUAL_TRAJ_KEYS = (("collector", "traj_ids"), ("episode",))


@dataclass(frozen=True)
class EpisodeRule:
    """An episode ends where one of ``ends`` is set, and before ``trajectory`` changes."""

    ends: tuple[Key, ...] = ()
    trajectory: Key | None = None

    @classmethod
    def resolve(cls, schema: Schema, traj_key: Key | None, end_key: Key | None) -> Self:
        fields = schema.fields
        if end_key is not None:
            ends = [schema.field(end_key, "end_key").key]
        else:
            # Beside flags under "next", those at the top describe the step before.
            ends = [("next", flag) for flag in END_FLAGS if ("next", flag) in fields]
            ends = ends or [(flag,) for flag in END_FLAGS if (flag,) in fields]
        if traj_key is not None:
            return cls(tuple(ends), schema.field(traj_key, "traj_key").key)
        usual = [
            key
            for key in _USUAL_TRAJ_KEYS
            if key in fields and not fields[key].dtype.is_floating_point
        ]
        return cls(tuple(ends), usual[0] if usual else None)

    @property
    def keys(self) -> tuple[Key, ...]:
        return self.ends if self.trajectory is None else (*self.ends, self.trajectory)

    def begins(
        self, read: Callable[[Key, np.ndarray], np.ndarray], before: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Whether each of ``rows`` opens an episode. ``read`` gives a field's bytes, by row."""
        opens = np.zeros(len(rows), bool)
        for key in self.ends:
            opens |= read(key, before).any(axis=1)
        if self.trajectory is not None:
            opens |= (read(self.trajectory, before) != read(self.trajectory, rows)).any(axis=1)
        return opens

    def wrap_point(self, read: Callable[[Key, np.ndarray], np.ndarray], rows: np.ndarray) -> int:
        """Where the oldest row is, if ``rows`` are the image of a ring that has wrapped; else 0.

        They are if the first and the last run share a trajectory id, no other id recurs, and the
        last row ends no episode.
        """
        if self.trajectory is None or any(read(key, rows[-1:]).any() for key in self.ends):
            return 0
        if (read(self.trajectory, rows[:1]) != read(self.trajectory, rows[-1:])).any():
            return 0
        ids = read(self.trajectory, rows)
        later_runs = np.flatnonzero((ids[1:] != ids[:-1]).any(axis=1)) + 1
        if not len(later_runs) or len(np.unique(ids[later_runs], axis=0)) < len(later_runs):
            return 0
        return int(later_runs[0])

    def to_json(self) -> dict[str, Any]:
        trajectory = None if self.trajectory is None else list(self.trajectory)
        return {"ends": [list(key) for key in self.ends], "trajectory": trajectory}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        trajectory = None if data["trajectory"] is None else tuple(data["trajectory"])
        return cls(tuple(tuple(key) for key in data["ends"]), trajectory)
