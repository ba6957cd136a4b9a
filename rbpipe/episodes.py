"""The one rule that says, from a row's own fields, where an episode ends."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from rbpipe.arguments import Key, KeyLike
from rbpipe.native import byte_at, inlined, kernel, memcmp
from rbpipe.schema import Columns, Schema
from rbpipe.timeline import FIRST
from rbpipe.values import addresses

END_FLAGS = ("done", "terminated", "truncated")
USUAL_TRAJ_KEYS = (("collector", "traj_ids"), ("episode",))

# A rule, as the kernels take it, has a line for the trajectory id and then one for each end flag.
# These are its columns: the field's offset in a record, its size in bytes, its number among a
# record's fields, its count of elements, and whether each has a sign, since -0.0 is no end.
OFFSET, BYTES, COLUMN, ELEMENTS, SIGNED = range(5)
_NO_TRAJECTORY = 0, 0, 0, 0, 0


@inlined
def _is_set(address: int, size: int, is_signed: int) -> bool:
    found = byte_at(address + size - 1) & (0x7F if is_signed else 0xFF) != 0
    for at in range(address, address + size - 1):
        found |= byte_at(at) != 0
    return found


@inlined
def _ends_for_all(rule: np.ndarray, places: np.ndarray, row: int, elements: int) -> bool:
    """Whether each of a row's ``elements`` agents has one of its flags set."""
    for element in range(elements):
        ended = False
        for flag in range(1, len(rule)):
            if rule[flag, ELEMENTS] == elements:
                size = rule[flag, BYTES] // elements
                at = places[flag] + (row * elements + element) * size
                ended |= _is_set(at, size, rule[flag, SIGNED])
        if not ended:
            return False
    return elements > 0


@inlined
def ends_episode(rule: np.ndarray, places: np.ndarray, flag: int, row: int) -> bool:
    """Whether this flag ends a row's episode. Each field's rows begin at its place."""
    if rule[flag, BYTES] == 1:
        return byte_at(places[flag] + row) != 0
    return _ends_for_all(rule, places, row, rule[flag, ELEMENTS])


@inlined
def mark_after_ends(edges: np.ndarray, rule: np.ndarray, places: np.ndarray) -> None:
    """Mark ``edges[i]`` if row ``i`` ends an episode."""
    for flag in range(1, len(rule)):
        place = places[flag]
        if rule[flag, BYTES] == 1:  # spelled out, so that the compiler does many rows at once
            for i in range(len(edges)):
                edges[i] |= FIRST * (byte_at(place + i) != 0)
        else:
            for i in range(len(edges)):
                edges[i] |= FIRST * ends_episode(rule, places, flag, i)


@inlined
def mark_new_trajectories(edges: np.ndarray, before: int, after: int, size: int) -> None:
    for i in range(len(edges) if size else 0):
        edges[i] |= FIRST * (memcmp(before + i * size, after + i * size, size) != 0)


@kernel
def _mark_ended(edges: np.ndarray, rule: np.ndarray, places: np.ndarray) -> None:
    mark_after_ends(edges, rule, places)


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

    def for_kernels(self, schema: Schema, offsets: Mapping[Key, int]) -> np.ndarray:
        columns = {key: column for column, key in enumerate(offsets)}

        def line(key: Key) -> tuple[int, ...]:
            field = schema.fields[key]
            is_signed = field.dtype.is_floating_point
            return offsets[key], field.nbytes, columns[key], math.prod(field.shape), is_signed

        trajectory = _NO_TRAJECTORY if self.trajectory is None else line(self.trajectory)
        return np.array([trajectory, *map(line, self.ends)], np.int64)

    def flagged(self, columns: Columns, count: int) -> np.ndarray:
        """Whether the flags of each of ``count`` rows end its episode."""
        flags = [torch.as_tensor(columns[key]).cpu().contiguous() for key in self.ends]
        lines = [
            (0, flag.nbytes // (count or 1), 0, flag[:1].numel(), flag.is_floating_point())
            for flag in flags
        ]
        edges, rule = np.zeros(count, np.uint8), np.array([_NO_TRAJECTORY, *lines], np.int64)
        _mark_ended(edges, rule, np.append(0, addresses(flags)))
        return edges != 0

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
