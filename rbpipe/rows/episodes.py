"""The one rule that says, from a row's own fields, where an episode ends."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from rbpipe.arguments import Key, KeyLike
from rbpipe.kernels.writing import LAST_OF_AGENT, LAST_OF_GROUP
from rbpipe.rows.convert import on_host
from rbpipe.rows.schema import Columns, Field, Schema

END_FLAGS = ("done", "terminated", "truncated")
USUAL_TRAJ_KEYS = (("collector", "traj_ids"), ("episode",))


@dataclass(frozen=True)
class EpisodeRule:
    """An episode ends where one of ``ends`` is set, and before ``trajectory`` changes.

    Flags with an element for each agent end it once every agent has one of them set.
    """

    ends: tuple[Key, ...] = ()
    trajectory: Key | None = None

    @classmethod
    def resolve(cls, schema: Schema, traj_key: Key | None, end_key: Key | None) -> Self:
        fields = schema.fields
        if end_key is not None:
            ends = [schema.field(end_key, "end_key").key]
        else:
            # Beside flags under "next", those at the top describe the step before.
            spellings = [key for flag in END_FLAGS for key in (("next", flag), (f"next.{flag}",))]
            ends = [key for key in spellings if key in fields]
            ends = ends or [(flag,) for flag in END_FLAGS if (flag,) in fields]
        if traj_key is not None:
            return cls(tuple(ends), schema.field(traj_key, "traj_key").key)
        usual = [
            key
            for key in USUAL_TRAJ_KEYS
            if key in fields and not fields[key].dtype.is_floating_point
        ]
        return cls(tuple(ends), usual[0] if usual else None)

    @classmethod
    def of(cls, schema: Schema, traj_key: KeyLike | None, end_keys: Iterable[KeyLike]) -> Self:
        ends = tuple(schema.field(key, "end_key").key for key in end_keys)
        return cls(ends, None if traj_key is None else schema.field(traj_key, "traj_key").key)

    @property
    def keys(self) -> tuple[Key, ...]:
        return self.ends if self.trajectory is None else (*self.ends, self.trajectory)

    def flag_bytes(self, schema: Schema, offsets: Mapping[Key, int]) -> np.ndarray:
        """See ``Records.flags``. A float's sign is masked, since -0.0 is no end."""
        groups, lines = defaultdict[int, list[Field]](list), list[list[int]]()
        for field in (schema.fields[key] for key in self.ends):
            groups[math.prod(field.shape)].append(field)
        for agents, fields in groups.items():
            for agent in range(agents):
                for field in fields:
                    at, size = offsets[field.key], field.dtype.itemsize
                    lines += [[at + agent * size + byte, 0xFF, 0] for byte in range(size)]
                    lines[-1][1] >>= field.dtype.is_floating_point
                lines[-1][2] = LAST_OF_AGENT if agent + 1 < agents else LAST_OF_GROUP
        return np.array(lines, np.int64).reshape(-1, 3)

    def flagged(self, columns: Columns, count: int) -> np.ndarray:
        """Whether the flags of each of ``count`` rows end its episode."""
        groups: dict[int, np.ndarray] = {}
        for flag in (on_host(columns[key]) for key in self.ends):
            if flag.size:
                is_set = flag.reshape(count, -1) != 0
                groups[flag.size] = groups.get(flag.size, False) | is_set
        return np.any([np.zeros(count, bool), *(each.all(1) for each in groups.values())], axis=0)

    def wrap_points(self, columns: Columns, streams: int, count: int) -> np.ndarray:
        """Where each stream's oldest row is, if its rows are the image of a wrapped ring; else 0.

        They are if the first and the last run share a trajectory id, no other id recurs, and the
        last row ends no episode.
        """
        turns = np.zeros(streams, np.int64)
        if self.trajectory is None:
            return turns
        ids = columns[self.trajectory].cpu().reshape(streams, count, -1).view(torch.uint8).numpy()
        last_rows = {key: columns[key][count - 1 :: count] for key in self.ends}
        wraps = (ids[:, 0] == ids[:, -1]).all(axis=1) & ~self.flagged(last_rows, streams)
        stream, before = np.nonzero((ids[:, 1:] != ids[:, :-1]).any(axis=2) & wraps[:, None])
        turning, first_run, runs = np.unique(stream, return_index=True, return_counts=True)
        named = np.unique(np.column_stack([stream, ids[stream, before + 1]]), axis=0)
        distinct = np.bincount(named[:, 0], minlength=streams)[turning] == runs
        turns[turning[distinct]] = before[first_run[distinct]] + 1
        return turns

    def to_json(self) -> dict[str, Any]:
        trajectory = None if self.trajectory is None else list(self.trajectory)
        return {"ends": [list(key) for key in self.ends], "trajectory": trajectory}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        trajectory = None if data["trajectory"] is None else tuple(data["trajectory"])
        return cls(tuple(tuple(key) for key in data["ends"]), trajectory)
