"""How one save puts its files in place: on a disk by renaming, and at a URL without that.

A lock keeps it from deleting parts that another save or a load is using.
"""

import contextlib
import itertools
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from rbpipe.checkpoint import manifest
from rbpipe.checkpoint.manifest import MANIFEST, PARTS, SPARE, Manifest
from rbpipe.lock import signals_deferred
from rbpipe.paths import Place
from rbpipe.system import HAS_FILE_LOCKS, if_offered, locked_file, sync_folder
from rbpipe.urls import Url

_OUR_FILE = re.compile(r"[0-9a-f]{32}\.safetensors(\.\d+\.tmp)?")
_drafts = itertools.count()


class Disk:
    def __init__(self, folder: Path, earlier: Place | None) -> None:
        self._folder, self._earlier = folder, earlier
        self._before = self._our_files()

    def _our_files(self) -> set[str]:
        return set(filter(_OUR_FILE.fullmatch, os.listdir(self._folder / PARTS)))

    def _write_whole(self, path: Path, content: bytes) -> None:
        draft = self._folder / PARTS / f"{manifest.file_name('0' * 32)}.{next(_drafts)}.tmp"
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def put(self, name: str, content: bytes) -> None:
        file = self._folder / PARTS / name
        if isinstance(self._earlier, Path) and not file.exists():
            with contextlib.suppress(OSError):  # not there, or on another file system
                os.link(self._earlier / PARTS / name, file)
        # Compared in full, so that a damaged file is never carried into the next checkpoint.
        is_alike = file.is_file() and file.stat().st_size == len(content)
        if not (is_alike and file.read_bytes() == content):
            self._write_whole(file, content)

    def commit(self, new: Manifest) -> None:
        sync_folder(self._folder / PARTS)
        self._write_whole(self._folder / MANIFEST, new.text())
        sync_folder(self._folder)
        sync_folder(self._folder.resolve().parent)

    def undo(self) -> None:
        """Only the manifest on the disk can tell whether it was replaced."""
        listed = manifest.read_if_whole(self._folder)
        self.keep_only(self._before | (listed.file_names() if listed else set()))

    def keep_only(self, names: set[str]) -> None:
        for name in self._our_files() - names:
            (self._folder / PARTS / name).unlink()


class Remote:
    """A write may stop half way here, so only a part that a manifest lists counts as whole."""

    def __init__(self, folder: Url, earlier: Place | None) -> None:
        self._folder = folder
        self._sizes = _whole_parts(folder)
        self._earlier = earlier if isinstance(earlier, Url) else None
        self._earlier_sizes = _whole_parts(self._earlier) if self._earlier else {}

    def put(self, name: str, content: bytes) -> None:
        if self._sizes.get(name) == len(content):
            return
        file = self._folder / PARTS / name
        if self._earlier is not None and self._earlier_sizes.get(name) == len(content):
            with contextlib.suppress(OSError, NotImplementedError):  # then it is sent from here
                file.filesystem.cp_file((self._earlier / PARTS / name).path, file.path)
                return
        file.write_bytes(content)

    def commit(self, new: Manifest) -> None:
        """At every moment, one of the two manifests is whole."""
        main, spare = self._folder / MANIFEST, self._folder / SPARE
        old = manifest.read_if_whole(self._folder) if spare.exists() else None
        if old is not None and not (main.exists() and main.read_bytes() == old.text()):
            main.write_bytes(old.text())
        spare.write_bytes(new.text())
        main.write_bytes(new.text())
        with contextlib.suppress(OSError):
            spare.unlink()

    def undo(self) -> None:
        """The next save deletes what this one has left."""

    def keep_only(self, names: set[str]) -> None:
        with contextlib.suppress(OSError):  # the checkpoint is whole, and the next save tries again
            for file in (self._folder / PARTS).iterdir():
                if _OUR_FILE.fullmatch(file.name) and file.name not in names:
                    file.unlink()


def _whole_parts(folder: Url) -> dict[str, int]:
    """Their sizes, by file name."""
    listed = manifest.read_if_whole(folder)
    names = listed.file_names() if listed else set()
    entries = (folder / PARTS).entries().items()
    return {file.name: info["size"] for file, info in entries if file.name in names}


def target(folder: Place, earlier: Place | None) -> Disk | Remote:
    if isinstance(folder, Url):
        return Remote(folder, earlier)
    return Disk(folder, earlier)


if HAS_FILE_LOCKS:
    import fcntl

_descriptors: set[int] = set()
_mutexes: dict[Place, threading.RLock] = {}


def _forget_in_child() -> None:
    """A child that kept a descriptor would keep its lock, even once its parent was killed."""
    while _descriptors:
        os.close(_descriptors.pop())
    _mutexes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


@contextlib.contextmanager
def locked(folder: Place, writing: bool) -> Iterator[None]:
    """A lock on the folder itself lets loads run side by side, and needs no right to write.

    A URL has none, and there only this process's threads are kept apart. Signal handlers wait, as
    one that saved here would wait for ever for the call that it interrupted.
    """
    with signals_deferred, contextlib.ExitStack() as held:
        if HAS_FILE_LOCKS and isinstance(folder, Path):
            _descriptors.add(descriptor := os.open(folder, os.O_RDONLY))
            held.callback(_close, descriptor)
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        else:
            held.enter_context(_mutexes.setdefault(folder.resolve(), threading.RLock()))
            if isinstance(folder, Path) and writing:
                held.enter_context(locked_file(folder / "rbpipe.lock"))
        yield


def _close(descriptor: int) -> None:
    if descriptor in _descriptors:
        _descriptors.remove(descriptor)
        with if_offered():
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child may have been forked just now
        os.close(descriptor)
