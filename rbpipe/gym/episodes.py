"""Records unfinished episodes, and brings them back by taking their actions again."""

import io
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from rbpipe import CheckpointError
from rbpipe.arguments import Key
from rbpipe.gym.actor import Actor
from rbpipe.gym.environments import Step
from rbpipe.gym.spaces import Fields, from_saved, map_leaves, to_saved

Packed = Any  # actions end to end: a bytearray, or an array of bytes once loaded

_TEXT_SIZE_BYTES = 4
_OR_BEGIN_ANEW = "To begin new episodes instead, load the state with exact_resume=False."


class Episode(NamedTuple):
    """One environment's unfinished episode, at one moment."""

    number: int
    checksum: int  # of its observations and rewards
    actions: Packed  # later moments append to the same bytearray
    size: int  # of the actions until this moment
    earlier_actions: Packed  # of the episode before, to keep the environment busy in a replay
    statistics: dict[str, Any]  # of its wrappers, before its reset


class Record(NamedTuple):
    """Replaced as a whole, so that an interrupt never finds half of a step."""

    origin: tuple[int, ...]  # the rank, step and streams, from which all seeds were derived
    episodes: tuple[Episode, ...]
    recurrent_state: Fields
    info_layout: dict[Key, tuple[tuple[int, ...], str]]  # first values may not come again
    written: int | None  # the buffer's count of rows, if it has the episodes' latest steps


class Recorder:
    """Follows a collector's episodes up to the last step that it handed over.

    It outlives the environments. ``streams`` are those that the collector writes, or None for all.
    """

    def __init__(self, streams: list[int] | None) -> None:
        self.streams = streams
        self.record: Record | None = None
        self._episodes: list[Episode] = []  # ahead of the record during a step or a rollout
        self._buffer: Any = None  # the one that ``written`` counts, unless the record was loaded

    def begin(self, actor: Actor, origin: tuple[int, ...]) -> None:
        """The actor has just reset all of its environments."""
        self._episodes = [_opened(actor, at, bytearray()) for at in range(actor.envs.num_envs)]
        self.record = Record(origin, tuple(self._episodes), actor.state, {}, None)

    def follow(self, actor: Actor, step: Step) -> None:
        seen = _pack({key: step.rows["next"][key] for key in ("observation", "reward")})
        for at, action in enumerate(_pack(step.rows["action"])):
            number, checksum, actions, size, *rest = self._episodes[at]
            actions[size:] = action
            if step.done[at]:
                self._episodes[at] = _opened(actor, at, actions)
            else:
                checksum = zlib.crc32(seen[at], checksum)
                self._episodes[at] = Episode(number, checksum, actions, len(actions), *rest)

    def commit(self, actor: Actor, rows_written: int | None = None) -> None:
        """The steps so far were handed over, and the latest in so many rows or none."""
        assert self.record is not None
        origin, *_, written = self.record
        written = None if rows_written is None or written is None else written + rows_written
        layout = {key: (own.shape, own.dtype.str) for key, own in actor.envs.infos.defaults.items()}
        self.record = Record(origin, tuple(self._episodes), actor.state, layout, written)

    def attach(self, buffer: Any) -> None:
        """Ends the buffer's episodes, unless its newest rows are surely the latest steps."""
        assert self.record is not None
        expected, written = self.record.written, _written(buffer)
        if self._buffer is None and expected not in (None, written):
            raise CheckpointError(
                f"The collector's state goes with a buffer that has had {expected:,} rows written, "
                f"and this one has had {written:,}. Save both at the same moment, and load both "
                f"before collecting. {_OR_BEGIN_ANEW}"
            )
        if written != expected or not (self._buffer is None or self._buffer is buffer):
            buffer.end_episodes(stream=self.streams)
        # In this order, no interrupt leaves one buffer's count beside another buffer.
        self.record = self.record._replace(written=None)
        self._buffer = buffer
        self.record = self.record._replace(written=written)

    def replay(self, actor: Actor) -> None:
        """Takes a new actor of the record's origin to where the record is, without the policy."""
        assert self.record is not None
        origin, saved, state, info_layout, _ = self.record
        same = {
            "number of environments": len(saved) == actor.envs.num_envs,
            "stream": list(origin[2:]) == (self.streams or []),
            "state_shape": map_leaves(np.shape, state) == map_leaves(np.shape, actor.state),
        }
        if changed := [name for name, is_same in same.items() if not is_same]:
            raise CheckpointError(
                f"The collector's unfinished episodes had another {changed[0]}. For an exact "
                f"resume, keep that as it was. {_OR_BEGIN_ANEW}"
            )
        for key in info_layout.keys() & actor.envs.infos.keys:
            actor.envs.infos.defaults.setdefault(key, np.zeros(*info_layout[key]))
        try:
            self._repeat(actor, saved)
        except Exception as error:  # where an episode takes another course, actions can be illegal
            raise CheckpointError(
                f"The collector cannot resume its unfinished episodes: {error}. An episode must "
                "depend only on the seed that reset() is given and on its actions, in wrappers "
                f"too. {_OR_BEGIN_ANEW}"
            ) from error
        self._episodes = [own._replace(actions=bytearray(own.actions)) for own in saved]
        actor.state = state

    def _repeat(self, actor: Actor, saved: tuple[Episode, ...]) -> None:
        def begin(numbers: Sequence[Any]) -> None:
            due = np.array([number is not None for number in numbers])
            if not due.any():
                return
            statistics = actor.envs.normalizers.read()
            for at in np.flatnonzero(due).tolist():
                actor.numbers[at] = numbers[at]
                for name in statistics.keys() & saved[at].statistics.keys():
                    statistics[name][at] = saved[at].statistics[name]
            actor.envs.normalizers.write(statistics)
            actor.reset(due)
            for at in np.flatnonzero(due).tolist():
                self._episodes[at] = _opened(actor, at, bytearray())

        self._episodes, space = list(saved), actor.envs.action_space
        for numbers, actions in _moves(space, saved):
            begin(numbers)
            self.follow(actor, actor.advance(actions))
        begin([None if episode.size else episode.number for episode in saved])
        for at, (then, now) in enumerate(zip(saved, self._episodes, strict=True)):
            if (then.number, then.size, then.checksum) != (now.number, now.size, now.checksum):
                raise ValueError(f"environment {at} did not repeat its observations and rewards")

    def state(self, is_attached: bool) -> dict[str, Any] | None:
        """``is_attached`` says that the collector would go on writing its buffer with no cut."""
        if self.record is None:
            return None
        written = self.record.written
        if self._buffer is not None and written is not None:
            now = _written(self._buffer)  # other actors may have written their streams
            is_continued = len(self._buffer) > 0 if is_attached else now == written
            written = now if is_continued else None
        saved = map_leaves(to_saved, self.record._replace(written=written)._asdict())
        saved["episodes"] = [map_leaves(to_saved, own._asdict()) for own in self.record.episodes]
        return saved

    def load(self, saved: Mapping[str, Any] | None) -> None:
        self.record = self._buffer = None
        if saved is not None:
            episodes = tuple(Episode(**map_leaves(from_saved, own)) for own in saved["episodes"])
            self.record = Record(**map_leaves(from_saved, saved))._replace(episodes=episodes)


def _opened(actor: Actor, at: int, earlier_actions: Packed) -> Episode:
    [seen] = _pack(map_leaves(lambda leaf: leaf[at : at + 1], actor.envs.observation))
    statistics = {name: values[at] for name, values in actor.statistics_at_reset.items()}
    number = int(actor.numbers[at])
    return Episode(number, zlib.crc32(seen), bytearray(), 0, earlier_actions, statistics)


def _moves(space: spaces.Space, episodes: Sequence[Episode]) -> Iterator[tuple[Any, Any]]:
    """For each step, the number of an episode that each environment begins first, and the actions.

    Environments step together, so one with a short episode has to pass the time first. It repeats
    steps that it has taken before, since any other action might be illegal.
    """

    def played(number: int, actions: Packed) -> Iterator[tuple[int | None, Any]]:
        packed = io.BytesIO(actions)
        while packed.tell() < len(actions):
            yield None if packed.tell() else number, _unpack(space, packed)

    moves = [list(played(each.number, each.actions[: each.size])) for each in episodes]
    steps = max(map(len, moves))
    for own, each in zip(moves, episodes, strict=True):
        pastime = itertools.cycle([*played(each.number - 1, each.earlier_actions), *own])
        own[:0] = itertools.islice(pastime, steps - len(own))
    for step in zip(*moves, strict=True):
        numbers, actions = zip(*step, strict=True)
        batch: Any = create_empty_array(space, len(actions))
        yield numbers, concatenate(space, actions, batch)


def _written(buffer: Any) -> int:
    return int(buffer.stats()["written"])


def _pack(fields: Fields) -> list[bytes]:
    """Each environment's entries, one after the other."""
    if isinstance(fields, dict):
        parts = [_pack(part) for part in fields.values()]
        return list(map(b"".join, zip(*filter(None, parts), strict=True)))
    if isinstance(fields, list):
        texts = [text.encode() for text in fields]
        return [len(text).to_bytes(_TEXT_SIZE_BYTES) + text for text in texts]
    return [entry.tobytes() for entry in fields]


def _unpack(space: spaces.Space, packed: io.BytesIO) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _unpack(part, packed) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_unpack(part, packed) for part in space)
    if space.shape is None:
        return packed.read(int.from_bytes(packed.read(_TEXT_SIZE_BYTES))).decode()
    dtype = np.dtype(space.dtype)
    values = packed.read(math.prod(space.shape) * dtype.itemsize)
    return np.frombuffer(values, dtype).reshape(space.shape)
