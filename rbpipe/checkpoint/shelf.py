"""The scratch file where what a running save has yet to read waits, if it is about to change.

A *piece* is a chunk of rows, or the priorities of a range of slots. The file has a head, an entry
for each piece, a description of them all, and then whatever was set aside.
"""

import mmap
import os
from typing import IO, NamedTuple

import numpy as np

from rbpipe.checkpoint.chunks import Chunks, LooseChunks, RingChunks
from rbpipe.checkpoint.codec import pack, unpack
from rbpipe.sampling.planner import Planner
from rbpipe.system import claim_blocks

SLOTS_PER_PIECE = 1 << 18
_PIECES, _BARE_SIZE, _NOTE_AT, _NOTE_SIZE = range(_HEAD := 4)
# An entry is where its piece lies in the file, and its size or one of these.
_AT, _SIZE = range(2)
_UNREAD, _READ, _LOST = 0, -1, -2


class Contents(NamedTuple):
    chunks: Chunks
    slots: int  # how many have priorities to save


class Shelf:
    """Only ``set_aside_content`` and ``restore_priorities`` may be called without the lock."""

    def __init__(self, file: IO[bytes], save: int) -> None:
        self._file, self.save = file, save
        pieces = int(np.frombuffer(self._read(0, 8), np.int64)[0])
        numbers = np.frombuffer(mmap.mmap(file.fileno(), 8 * (_HEAD + 2 * pieces)), np.int64)
        self._head, self._entries = numbers[:_HEAD], numbers[_HEAD:].reshape(pieces, 2)
        described = self._read(numbers.nbytes, self._head.item(_BARE_SIZE) - numbers.nbytes)
        is_ring, fields, slots = unpack(described)
        self.chunks: Chunks = (RingChunks if is_ring else LooseChunks)(*fields)
        self._slots, self.of_priorities = slots, range(pieces - _pieces_for(slots), pieces)
        self._fault: Exception | None = None

    @classmethod
    def new(cls, file: IO[bytes], save: int, contents: Contents) -> "Shelf":
        chunks, slots = contents
        pieces = chunks.number + _pieces_for(slots)
        described = pack([type(chunks) is RingChunks, list(chunks), slots])
        file.truncate(0)
        _append(file, np.array([pieces, 8 * (_HEAD + 2 * pieces) + len(described), 0, 0]).tobytes())
        claim_blocks(file, 8 * _HEAD, 16 * pieces)
        _append(file, described)
        return cls(file, save)

    def clear(self) -> None:
        self._file.truncate(self._head.item(_BARE_SIZE))

    def _read(self, at: int, size: int) -> bytes:
        """By a mapping, since other threads and processes move the file's position."""
        skip = at % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(self._file.fileno(), skip + size, offset=at - skip) as region:
            return region[skip:]

    def unread(self, pieces: np.ndarray | None) -> np.ndarray:
        pieces = np.arange(len(self._entries)) if pieces is None else pieces
        return pieces[self._entries[pieces, _SIZE] == _UNREAD]

    def _content(self, planner: Planner, piece: int) -> bytes:
        if piece not in self.of_priorities:
            return pack(self.chunks.export(planner.table, piece), "rows")
        assert planner.tree is not None
        start = (piece - self.of_priorities.start) * SLOTS_PER_PIECE
        return planner.tree.by_slot[start : min(start + SLOTS_PER_PIECE, self._slots)].tobytes()

    def take(self, planner: Planner, piece: int) -> bytes | None:
        """Straight from the buffer, unless it was set aside."""
        if self._entries[piece, _SIZE] != _UNREAD:
            return None
        content = self._content(planner, piece)
        self._entries[piece, _SIZE] = _READ
        return content

    def set_aside(self, planner: Planner, pieces: np.ndarray) -> None:
        try:
            for piece in pieces.tolist():
                if self._entries[piece, _SIZE] == _UNREAD:
                    content = self._content(planner, piece)
                    self._entries[piece] = _append(self._file, content), len(content)
        except (OSError, TypeError) as error:
            self._lose(error)

    def set_aside_content(self, piece: int) -> bytes | None:
        """None if it is still in the buffer."""
        size = self._entries.item(piece, _SIZE)
        if size != _LOST:
            return None if size == _UNREAD else self._read(self._entries.item(piece, _AT), size)
        if isinstance(self._fault, TypeError):
            raise self._fault
        raise RuntimeError(
            "The rows that were overwritten during this save found no room in a scratch file. Any "
            "earlier checkpoint is intact. Free some space, or set TMPDIR to a larger disk."
        ) from self._fault

    def _lose(self, error: Exception) -> None:
        """It is the save that fails, and not the change."""
        self._fault, self._entries[:, _SIZE] = error, _LOST

    @property
    def wants_priorities(self) -> bool:
        return bool(self._slots) and self._entries.item(-1, _SIZE) == _UNREAD

    def note_priorities(self, slots: np.ndarray, values: np.ndarray) -> None:
        """An update touches every piece, so only its old values are kept, in a chain of notes."""
        note = b"".join(each.tobytes() for each in (self._head[_NOTE_AT:], slots, values))
        try:
            self._head[_NOTE_AT:] = _append(self._file, note), len(note)
        except OSError as error:
            self._lose(error)

    def restore_priorities(self, by_slot: np.ndarray) -> None:
        """Undo each update since the save began, newest first. All pieces have been read."""
        at, size = self._head[_NOTE_AT:].tolist()
        while size:
            note = np.frombuffer(self._read(at, size), np.int64)
            (at, size), (slots, values) = note[:2].tolist(), note[2:].reshape(2, -1)
            is_saved = slots < len(by_slot)
            by_slot[slots[is_saved]] = values.view(np.float64)[is_saved]


def _pieces_for(slots: int) -> int:
    return -(-slots // SLOTS_PER_PIECE)


def _append(file: IO[bytes], content: bytes) -> int:
    """Returns where."""
    at = file.seek(0, os.SEEK_END)
    if file.write(content) < len(content):
        raise OSError(0, "The disk is full")
    return int(at)
