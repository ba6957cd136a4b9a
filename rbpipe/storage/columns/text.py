"""The strings behind a buffer's text ids."""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xxhash

from rbpipe.arguments import Key
from rbpipe.batch import strings_for
from rbpipe.storage.arena import Directory
from rbpipe.storage.columns.column import Column

# The log opens with its end, its count of strings and the count at which to sweep; each entry is
# an id, a length and that many bytes of UTF-8.
_END, _COUNT, _LIMIT = range(3)
_HEADER = 24
_ENTRY = struct.Struct("<qq")


def _encode(string: str) -> bytes:
    return string.encode("utf-8", "surrogatepass")


def _entry(text_id: int, string: str) -> bytes:
    encoded = _encode(string)
    return _ENTRY.pack(text_id, len(encoded)) + encoded


class Text(Column):
    """An append-only log in the arena, read into a dict by each process that needs it.

    An id is the string's hash, so it means the same in every buffer, process and checkpoint.
    """

    def __init__(self, directory: Directory, keys: list[Key]) -> None:
        self._directory, self.keys = directory, keys
        self._strings: dict[int, str] = {}
        self._swept: dict[int, str] = {}  # a batch in flight may still refer to these
        self._read_to = 0
        directory.array("text", (1024,), np.uint8)

    @property
    def _log(self) -> np.ndarray:
        return self._directory.arrays["text"]

    @property
    def _header(self) -> np.ndarray:
        return self._log[:_HEADER].view(np.int64)

    def _catch_up(self) -> None:
        end = int(self._header[_END])
        fresh, at = self._log[_HEADER + self._read_to : _HEADER + end].tobytes(), 0
        while at < len(fresh):
            text_id, size = _ENTRY.unpack_from(fresh, at)
            at += _ENTRY.size + size
            self._strings[text_id] = fresh[at - size : at].decode("utf-8", "surrogatepass")
        self._read_to = end

    def encode(self, values: np.ndarray) -> torch.Tensor:
        self._catch_up()
        items = values.ravel().tolist()
        ids = {string: xxhash.xxh3_64_intdigest(_encode(string)) >> 1 for string in set(items)}
        fresh: dict[int, str] = {}
        for string, text_id in ids.items():
            known = self._strings.get(text_id)
            if known is None:
                known = fresh.setdefault(text_id, string)
            if known != string:
                raise ValueError(f"{string!r} has the same hash as {known!r}. Alter one of them.")
        if fresh:
            self._append(b"".join(map(_entry, fresh, fresh.values())), len(fresh))
        handles = np.array([ids[string] for string in items], np.int64)
        return torch.from_numpy(handles.reshape(values.shape))

    def _append(self, entries: bytes, count: int) -> None:
        start = _HEADER + int(self._header[_END])
        if start + len(entries) > len(self._log):
            self._directory.replace(text=self._new_log(self._log[:start], start + len(entries)))
        self._log[start : start + len(entries)] = np.frombuffer(entries, np.uint8)
        self._header[[_END, _COUNT]] += len(entries), count

    def _new_log(self, content: np.ndarray, needed: int) -> np.ndarray:
        log = self._directory.allocate((2 * needed,), np.uint8)
        log[: len(content)] = content
        return log

    def fetch(self, handles: np.ndarray) -> list[str]:
        self._catch_up()
        strings, swept = self._strings, self._swept
        try:
            return [strings[i] if i in strings else swept[i] for i in handles.tolist()]
        except KeyError as error:
            raise ValueError(
                f"{error} is not the id of a string in this buffer. An id can be decoded while a "
                "row holds it, so decode a batch before its rows are overwritten."
            ) from None

    def decode(self, fetched: list[str], leaves: list[torch.Tensor]) -> list[Any]:
        return strings_for(fetched, leaves)

    def export(self, handles: np.ndarray) -> dict[str, Any]:
        distinct = np.unique(handles)
        return {"text": dict(zip(distinct.tolist(), self.fetch(distinct), strict=True))}

    @property
    def is_overgrown(self) -> bool:  # type: ignore[override]
        return bool(self._header[_COUNT] > self._header[_LIMIT])

    def sweep(self, in_use: Iterable[np.ndarray], rows: int) -> None:
        """Drop unused strings. The next sweep waits for enough new ones to pay for its scan."""
        self._catch_up()
        kept = {i: self._strings[i] for ids in in_use for i in np.unique(ids).tolist()}
        limit = 2 * len(kept) + rows // 16 + 8
        if len(kept) == len(self._strings):
            self._header[_LIMIT] = limit
            return
        entries = b"".join(map(_entry, kept, kept.values()))
        content = struct.pack("<qqq", len(entries), len(kept), limit) + entries
        log = self._new_log(np.frombuffer(content, np.uint8), len(content))
        self._directory.replace(text=log)
        self._swept, self._strings, self._read_to = self._strings, kept, len(entries)

    def used(self) -> np.ndarray:
        return self._log[: _HEADER + self._header[_END]]
