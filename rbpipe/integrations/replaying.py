"""Brings unfinished episodes back by taking their actions again."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.integrations.infos import InfoLayout
from rbpipe.integrations.player import Player
from rbpipe.integrations.seeded import Episode, Origin, SeededEnvironments


class Record(NamedTuple):
    """Replaced as a whole, so that an interrupt never finds half of a step."""

    origin: Origin
    episodes: tuple[Episode, ...]
    recurrent_state: np.ndarray | None
    info_layout: InfoLayout
    written: int | None  # the buffer's count of rows, if it has the episodes' latest steps


class Recorder:
    """Follows a collector's episodes up to the last step that it handed over.

    It outlives the environments. ``streams`` are those that the collector writes, or None for all.
    """

    def __init__(self, streams: list[int] | None) -> None:
        self.streams = streams
        self.record: Record | None = None
        self._buffer: Any = None  # the one that ``written`` counts, unless the record was loaded

    def note(self, player: Player, rows_written: int | None = None) -> None:
        """The player's steps so far were handed over, and the latest in so many rows or none."""
        envs, written = _seeded(player), None
        if rows_written is not None:
            assert self.record is not None
            assert self.record.written is not None
            written = self.record.written + rows_written
        layout = envs.info_reader.layout()
        origin = Origin.of(envs.seeds)
        self.record = Record(origin, envs.episodes, player.recurrent_state, layout, written)

    def continues(self, buffer: Any) -> bool:
        """Whether it is certain that the newest rows of the buffer are the latest steps."""
        expected = None if self.record is None else self.record.written
        if expected is None or not (self._buffer is None or self._buffer is buffer):
            return False
        written = _written(buffer)
        if written != expected and self._buffer is None:
            warnings.warn(
                f"The collector's state goes with a buffer that has had {expected:,} rows written, "
                f"and this one has had {written:,}, so its episodes are cut here. For an exact "
                "resume, save both at the same moment, and load both before collecting.",
                stacklevel=4,
            )
        return written == expected

    def write_to(self, buffer: Any) -> None:
        """Call this once the buffer's episodes are either ended or the recorded ones."""
        assert self.record is not None
        # In this order, no interrupt leaves one buffer's count beside another buffer.
        self.record = self.record._replace(written=None)
        self._buffer = buffer
        self.record = self.record._replace(written=_written(buffer))

    def replay(self, player: Player) -> Player | None:
        """Takes a new player of the record's origin to where the record is, if it can."""
        record = self.record
        assert record is not None
        try:
            failure = _misfit(player, record, self.streams) or _replay(player, record)
        except Exception as error:  # where an episode takes another course, actions can be illegal
            failure = f"replaying them raised {error!r}. {_MEND}"
        if failure is None:
            return player
        warnings.warn(
            f"The collector starts new episodes, and cannot resume the unfinished ones: {failure}",
            stacklevel=5,
        )
        self.record = None
        return None

    def state(self, buffer: Any) -> dict[str, Any] | None:
        """``buffer`` is the one that the collector would go on writing with no cut, if any."""
        record = self.record
        if record is None:
            return None
        episodes, recurrent = record.episodes, record.recurrent_state
        # Other actors may have written their streams since the collector's last step.
        is_open = buffer is not None and record.written is not None
        return {
            "origin": record.origin._asdict(),
            "numbers": [episode.number for episode in episodes],
            "checksums": [episode.checksum for episode in episodes],
            "actions": _join([episode.actions for episode in episodes]),
            "spare_actions": _join([episode.spare for episode in episodes]),
            "recurrent_state": None if recurrent is None else torch.tensor(recurrent),
            "info_layout": record.info_layout,
            "written": _written(buffer) if is_open else record.written,
        }

    def load(self, state: Mapping[str, Any] | None) -> None:
        self.record = self._buffer = None
        if state is None:
            return
        logs, recurrent = _split(state["actions"]), state["recurrent_state"]
        columns = state["numbers"], map(len, logs), state["checksums"], logs
        self.record = Record(
            Origin(**state["origin"]),
            tuple(map(Episode, *columns, _split(state["spare_actions"]))),
            None if recurrent is None else recurrent.numpy(force=True).copy(),
            state["info_layout"],
            state["written"],
        )


_MEND = (
    "For an exact resume, an episode must depend only on the seed that reset() is given and on "
    "its actions, in wrappers too."
)


def _misfit(player: Player, record: Record, streams: list[int] | None) -> str | None:
    shapes = {getattr(each.recurrent_state, "shape", None) for each in (record, player)}
    same = {
        "number of environments": len(record.episodes) == player.envs.num_envs,
        "stream": list(record.origin.streams) == (streams or []),
        "state_shape": len(shapes) == 1,
    }
    if changed := [name for name, is_same in same.items() if not is_same]:
        return f"they had another {changed[0]}. For an exact resume, keep that as it was."
    return None


def _replay(player: Player, record: Record) -> str | None:
    """Says what went wrong, if anything. The policy is not asked, so it draws no random numbers."""
    envs, saved = _seeded(player), record.episodes
    envs.info_reader.assume(record.info_layout)

    def begin(numbers: Sequence[int | None]) -> None:
        due = {
            at: number
            for at, (number, now) in enumerate(zip(numbers, envs.episodes, strict=True))
            if number is not None and (now.number, now.length) != (number, 0)
        }
        if due:
            player.restart(envs.begin(due))

    steps = max(episode.length for episode in saved)
    for moves in zip(*(_moves(episode, steps) for episode in saved), strict=True):
        numbers, actions = zip(*moves, strict=True)
        begin(numbers)
        player.repeat(envs.unpack(actions))
    begin([None if episode.length else episode.number for episode in saved])
    for at, (then, now) in enumerate(zip(saved, envs.episodes, strict=True)):
        if (then.number, then.length, then.checksum) != (now.number, now.length, now.checksum):
            return f"environment {at} did not repeat its observations and rewards. {_MEND}"
    envs.episodes = tuple(episode._replace(log=episode.actions) for episode in saved)
    player.recurrent_state = record.recurrent_state
    return None


def _moves(episode: Episode, steps: int) -> Iterator[tuple[int | None, bytes]]:
    """For each step, the number of an episode to begin before it, if any, and the action.

    Environments step together, so one with a short episode has to pass the time first. It repeats
    steps that it has taken before, since any other action might be illegal.
    """

    def played(number: int, actions: list[bytes]) -> list[tuple[int | None, bytes]]:
        return [(None if time else number, action) for time, action in enumerate(actions)]

    own = played(episode.number, episode.actions)
    pastime = max(own, played(episode.number - 1, episode.spare), key=len)
    return itertools.chain(itertools.islice(itertools.cycle(pastime), steps - len(own)), own)


def _seeded(player: Player) -> SeededEnvironments:
    assert isinstance(player.envs, SeededEnvironments)
    return player.envs


def _written(buffer: Any) -> int:
    return int(buffer.stats()["written"])


def _join(logs: list[list[bytes]]) -> dict[str, Any]:
    actions = list(itertools.chain.from_iterable(logs))
    return {
        "counts": list(map(len, logs)),
        "sizes": torch.tensor(list(map(len, actions)), dtype=torch.int32),
        "bytes": torch.tensor(np.frombuffer(b"".join(actions), np.uint8)),
    }


def _split(joined: Mapping[str, Any]) -> list[list[bytes]]:
    whole = joined["bytes"].numpy(force=True).tobytes()
    edges = itertools.accumulate(joined["sizes"].tolist(), initial=0)
    actions = (whole[start:end] for start, end in itertools.pairwise(edges))
    return [list(itertools.islice(actions, count)) for count in joined["counts"]]
