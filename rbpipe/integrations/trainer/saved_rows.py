"""The rows beside checkpoints, in ``<checkpoint>.replay/<token>/rank<N>``.

A checkpoint names its token, so one that is being overwritten is never paired with the other's
rows. Rows are written before their checkpoint, under a lock that lasts until it is seen on disk.
They are deleted only if they are not locked and no checkpoint in their folder names them.

A URL has no locks. There, a trainer deletes rows only beside the checkpoints that it writes itself.
"""

import contextlib
import functools
import re
import shutil
import threading
import uuid
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rbpipe import CheckpointError
from rbpipe.internals import folder, from_all_ranks, rank_and_world
from rbpipe.paths import Place, place
from rbpipe.system import if_offered
from rbpipe.urls import Url, stamp_of

_SUFFIX = ".replay"
_TOKEN = re.compile(r"[0-9a-f]{32}")
_RANK = re.compile(r"rank\d+")


def new_token() -> str:
    return uuid.uuid4().hex


def checkpoint_path(checkpoint: str | Path) -> Place:
    path = place("The checkpoint's path", checkpoint)
    return path.parent.resolve() / path.name


def own_part(rows: Place) -> Place:
    return rows / f"rank{rank_and_world().rank}"


def find_rows(checkpoint: str | Path, token: str) -> Place:
    """Beside the checkpoint or what it links to; or beside the one of which it is a copy."""
    if not _TOKEN.fullmatch(token):
        raise CheckpointError(f"{checkpoint} is damaged: {token!r} names no rows.")
    path = checkpoint_path(checkpoint)
    if (usual := _beside(path.resolve()) / token).is_dir():
        return usual
    for beside in _row_folders(path.parent):
        if (beside / token).is_dir():
            return beside / token
    raise CheckpointError(
        f"The buffer's rows are missing from {usual}. Keep a checkpoint's '{_SUFFIX}' folder "
        "beside it, under the same name."
    )


def copy_own_part(rows: Place, to: Place) -> None:
    if own_part(rows) != to:
        folder.copy(own_part(rows), to)


class SavedRows:
    """One trainer's saves. Every rank calls ``write``, and only the first the other methods."""

    def __init__(self) -> None:
        # The locks of saves that are not yet seen on disk, by checkpoint and token, oldest first.
        self._awaited: dict[Place, dict[str, Any]] = {}
        self._written: dict[Place, str | None] = {}  # what the plugin says that each one holds
        self._swept: set[Place] = set()

    def write(self, checkpoint: Place, token: str, write_part: Callable[[Place], None]) -> Place:
        rows, failure = _beside(checkpoint) / token, None
        try:
            if rank_and_world().rank == 0:
                rows.parent.mkdir(parents=True, exist_ok=True)
                lock = _lock_of(rows) if isinstance(rows, Path) else threading.Lock()
                self._awaited.setdefault(checkpoint, {})[token] = lock
                with if_offered():
                    lock.acquire()
            write_part(own_part(rows))
        except Exception as error:
            failure = error
        if any(from_all_ranks(failure is not None)):
            if failed := self._awaited.get(checkpoint, {}).pop(token, None):
                failed.release()
                self._clear(checkpoint)
            raise failure or RuntimeError("Another rank could not save its buffer.")
        return rows

    def checkpoint_written(self, checkpoint: Place, token: str | None) -> None:
        """The plugin has finished. That decides for a file whose token cannot be read."""
        self._written[checkpoint] = token

    def give_up(self, checkpoint: Place) -> None:
        """No save to there is under way, so only what is on disk now counts."""
        for lock in self._awaited.pop(checkpoint, {}).values():
            lock.release()
        self._clear(checkpoint)

    def tidy(self, *checkpoints: Place) -> None:
        """Delete the rows that these, and those awaited, have stopped needing."""
        for checkpoint in {*checkpoints, *self._awaited}:
            self._clear(checkpoint)
            # Until a save has appeared here, the plugin may be keeping the checkpoints elsewhere.
            is_here = isinstance(checkpoint, Path) and checkpoint.exists()
            if is_here and checkpoint.parent not in self._swept:
                self._swept.add(checkpoint.parent)
                for beside in _row_folders(checkpoint.parent):
                    with contextlib.suppress(OSError):  # another user's, or another job's to clear
                        self._clear(beside.with_name(beside.stem))

    def awaited(self) -> list[Place]:
        return list(self._awaited)

    def _clear(self, checkpoint: Place) -> None:
        try:
            self._delete_spare_rows(checkpoint)
        except OSError as error:
            if isinstance(checkpoint, Path):
                raise
            message = f"Rows that no checkpoint needs may be left in {_beside(checkpoint)}: {error}"
            warnings.warn(message, stacklevel=2)

    def _delete_spare_rows(self, checkpoint: Place) -> None:
        beside = _beside(checkpoint)
        if not beside.is_dir():
            return
        tokens = {entry.stem for entry in beside.iterdir() if _is_ours(entry)}
        self._stop_awaiting(checkpoint, self._held_by(checkpoint, tokens) or set())
        # Locks are looked at first: another job's checkpoint is on disk before its lock opens.
        unawaited = tokens - self._awaited.get(checkpoint, {}).keys()
        unlocked = {token for token in unawaited if not _is_locked(beside / token)}
        held = self._held_by(checkpoint, tokens)
        if held is not None and (spare := unlocked - held):
            for other in checkpoint.parent.iterdir():
                if other.suffix in (checkpoint.suffix, ".ckpt"):  # it may be a copy, or renamed
                    spare -= _remembered_tokens_in(other)
            for rows in (beside / token for token in spare):
                if isinstance(rows, Url):
                    rows.remove_tree()
                elif rows.exists():
                    shutil.rmtree(rows)
        if isinstance(beside, Path):
            for token in unlocked:
                (beside / f"{token}.lock").unlink(missing_ok=True)
        is_done = checkpoint not in self._awaited and not any(beside.iterdir())
        if (tokens or checkpoint.suffix == ".ckpt") and is_done:
            beside.rmdir()

    def _held_by(self, checkpoint: Place, tokens: set[str]) -> set[str] | None:
        """Which of the tokens the checkpoint on disk needs, or None if there is no telling."""
        if not checkpoint.exists():
            return set()
        if named := tokens & _tokens_in(checkpoint):
            return named
        if checkpoint in self._written:
            return tokens & {self._written[checkpoint]}
        return None

    def _stop_awaiting(self, checkpoint: Place, arrived: set[str]) -> None:
        """Saves arrive in order, so those before one that has are over too."""
        locks = self._awaited.get(checkpoint, {})
        while arrived & locks.keys():
            locks.pop(next(iter(locks))).release()
        if not locks:
            self._awaited.pop(checkpoint, None)


def _beside(checkpoint: Place) -> Place:
    return checkpoint.with_name(checkpoint.name + _SUFFIX)


def _row_folders(parent: Place) -> list[Place]:
    return [entry for entry in parent.iterdir() if entry.suffix == _SUFFIX]


def _lock_of(rows: Path) -> FileLock:
    return FileLock(rows.with_suffix(".lock"), thread_local=False)


def _is_locked(rows: Place) -> bool:
    if isinstance(rows, Url) or not rows.with_suffix(".lock").exists():
        return False
    try:
        with if_offered(), _lock_of(rows).acquire(blocking=False):
            pass
    except Timeout:
        return True
    return False


def _is_ours(entry: Place) -> bool:
    """Whether this entry of a ``.replay`` folder is a token's rows, or the lock of those."""
    if entry.is_symlink() or not _TOKEN.fullmatch(entry.stem):
        return False
    if entry.suffix == ".lock":
        rows = entry.with_name(entry.stem)
        return entry.is_file() and (not rows.exists() or _is_ours(rows))
    is_folder = not entry.suffix and entry.is_dir()
    return is_folder and all(_RANK.fullmatch(part.name) for part in entry.iterdir())


def _tokens_in(checkpoint: Place) -> frozenset[str]:
    """All that look like tokens in a file of ``torch.save``; none for anything else.

    It searches the pickle's bytes: loading it would run its code, and read every weight. At a URL
    a fault may pass, so it must not be taken for an answer.
    """
    try:
        if not checkpoint.is_file():
            return frozenset()
        with checkpoint.open("rb") as file, zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            pickled = b"".join(map(archive.read, names))
    except (OSError, zipfile.BadZipFile) as error:
        fault = error.__context__ if isinstance(error, zipfile.BadZipFile) else error
        if isinstance(checkpoint, Url) and isinstance(fault, OSError):
            raise fault from None
        return frozenset()
    return frozenset(_TOKEN.findall(pickled.decode("latin-1")))


def _remembered_tokens_in(checkpoint: Place) -> frozenset[str]:
    """For a folder's other checkpoints, which may be many and seldom change."""
    if isinstance(checkpoint, Url):
        stamp = stamp_of(checkpoint.info())
        return _tokens_in_version(checkpoint, stamp) if stamp else _tokens_in(checkpoint)
    try:
        status = checkpoint.stat()
    except OSError:  # a link to a checkpoint that is gone
        return frozenset()
    return _tokens_in_version(checkpoint, status.st_ino, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=1024)
def _tokens_in_version(checkpoint: Place, *version: object) -> frozenset[str]:
    return _tokens_in(checkpoint)
