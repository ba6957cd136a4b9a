"""The rows beside checkpoints, in ``<checkpoint>.replay/<token>/rank<N>``.

A checkpoint names its token, so one that is being overwritten is never paired with the other's
rows. Rows are written before their checkpoint, under a lock that lasts until it is seen on disk.
They are deleted only if they are not locked and no checkpoint in their folder names them.
"""

import contextlib
import functools
import re
import shutil
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from rbpipe.checkpoint import CheckpointError, folder
from rbpipe.loader import from_all_ranks, rank_and_world

_SUFFIX = ".replay"
_TOKEN = re.compile(r"[0-9a-f]{32}")
_RANK = re.compile(r"rank\d+")


def new_token() -> str:
    return uuid.uuid4().hex


def is_local(checkpoint: str | Path) -> bool:
    return not re.match(r"\w{2,}://", str(checkpoint))


def checkpoint_path(checkpoint: str | Path) -> Path:
    if not is_local(checkpoint):
        raise ValueError(f"A live buffer's rows need a local checkpoint path, not {checkpoint}.")
    path = Path(checkpoint).expanduser()
    return path.parent.resolve() / path.name


def own_part(rows: Path) -> Path:
    return rows / f"rank{rank_and_world()[0]}"


def find_rows(checkpoint: str | Path, token: str) -> Path:
    """Beside the checkpoint or what it links to; or beside the one of which it is a copy."""
    if not _TOKEN.fullmatch(token):
        raise CheckpointError(f"{checkpoint} is damaged: {token!r} names no rows.")
    path = checkpoint_path(checkpoint)
    usual = _beside(path.resolve()) / token
    for rows in (usual, *path.parent.glob(f"*{_SUFFIX}/{token}")):
        if rows.is_dir():
            return rows
    raise CheckpointError(
        f"The buffer's rows are missing from {usual}. Keep a checkpoint's '{_SUFFIX}' folder "
        "beside it, under the same name."
    )


def copy_own_part(rows: Path, to: Path) -> None:
    if own_part(rows) != to:
        shutil.copytree(own_part(rows), to, dirs_exist_ok=True)


class SavedRows:
    """One trainer's saves. Every rank calls ``write``, and only the first the other methods."""

    def __init__(self) -> None:
        self._awaited: dict[Path, dict[str, BaseFileLock]] = {}  # by checkpoint, oldest first
        self._written: dict[Path, str | None] = {}  # what the plugin says that each one holds
        self._swept: set[Path] = set()

    def write(self, checkpoint: Path, token: str, write_part: Callable[[Path], None]) -> Path:
        rows, failure = _beside(checkpoint) / token, None
        try:
            if rank_and_world()[0] == 0:
                rows.parent.mkdir(parents=True, exist_ok=True)
                lock = self._awaited.setdefault(checkpoint, {})[token] = _lock_of(rows)
                lock.acquire()
            write_part(own_part(rows))
        except Exception as error:
            failure = error
        if any(from_all_ranks(failure is not None)):
            if failed := self._awaited.get(checkpoint, {}).pop(token, None):
                failed.release()
                self._clear(checkpoint)
            raise failure or RuntimeError("Another rank could not save its buffer.")
        folder.sync_folder(rows.parent)
        return rows

    def checkpoint_written(self, checkpoint: Path, token: str | None) -> None:
        """The plugin has finished. That decides for a file whose token cannot be read."""
        self._written[checkpoint] = token

    def give_up(self, checkpoint: Path) -> None:
        """No save to there is under way, so only what is on disk now counts."""
        for lock in self._awaited.pop(checkpoint, {}).values():
            lock.release()
        self._clear(checkpoint)

    def tidy(self, *checkpoints: Path) -> None:
        """Delete the rows that these, and those awaited, have stopped needing."""
        for checkpoint in {*checkpoints, *self._awaited}:
            self._clear(checkpoint)
            # Until a save has appeared here, the plugin may be keeping the checkpoints elsewhere.
            if checkpoint.exists() and checkpoint.parent not in self._swept:
                self._swept.add(checkpoint.parent)
                for beside in list(checkpoint.parent.glob(f"?*{_SUFFIX}")):
                    with contextlib.suppress(OSError):  # another user's, or another job's to clear
                        self._clear(beside.with_suffix(""))

    def awaited(self) -> list[Path]:
        return list(self._awaited)

    def _clear(self, checkpoint: Path) -> None:
        beside = _beside(checkpoint)
        if not beside.is_dir():
            return
        tokens = {entry.stem for entry in beside.iterdir() if _is_ours(entry)}
        self._stop_awaiting(checkpoint, self._held_by(checkpoint, tokens) or set())
        # Locks are looked at first: another job's checkpoint is on disk before its lock opens.
        unlocked = {token for token in tokens if not _is_locked(beside / token)}
        held = self._held_by(checkpoint, tokens)
        if held is not None and (spare := unlocked - held):
            for other in checkpoint.parent.iterdir():
                if other.suffix in (checkpoint.suffix, ".ckpt"):  # it may be a copy, or renamed
                    spare -= _remembered_tokens_in(other)
            for token in spare:
                if (beside / token).exists():
                    shutil.rmtree(beside / token)
        for token in unlocked:
            Path(_lock_of(beside / token).lock_file).unlink(missing_ok=True)
        if (tokens or checkpoint.suffix == ".ckpt") and not any(beside.iterdir()):
            beside.rmdir()

    def _held_by(self, checkpoint: Path, tokens: set[str]) -> set[str] | None:
        """Which of the tokens the checkpoint on disk needs, or None if there is no telling."""
        if not checkpoint.exists():
            return set()
        if named := tokens & _tokens_in(checkpoint):
            return named
        if checkpoint in self._written:
            return tokens & {self._written[checkpoint]}
        return None

    def _stop_awaiting(self, checkpoint: Path, arrived: set[str]) -> None:
        """Saves arrive in order, so those before one that has are over too."""
        locks = self._awaited.get(checkpoint, {})
        while arrived & locks.keys():
            locks.pop(next(iter(locks))).release()
        if not locks:
            self._awaited.pop(checkpoint, None)


def _beside(checkpoint: Path) -> Path:
    return checkpoint.with_name(checkpoint.name + _SUFFIX)


def _lock_of(rows: Path) -> BaseFileLock:
    return FileLock(rows.with_suffix(".lock"), thread_local=False)


def _is_locked(rows: Path) -> bool:
    lock = _lock_of(rows)
    if not Path(lock.lock_file).exists():
        return False
    try:
        with lock.acquire(blocking=False):
            return False
    except Timeout:
        return True


def _is_ours(entry: Path) -> bool:
    """Whether this entry of a ``.replay`` folder is a token's rows, or the lock of those."""
    if entry.is_symlink() or not _TOKEN.fullmatch(entry.stem):
        return False
    if entry.suffix == ".lock":
        rows = entry.with_suffix("")
        return entry.is_file() and (not rows.exists() or _is_ours(rows))
    is_folder = not entry.suffix and entry.is_dir()
    return is_folder and all(_RANK.fullmatch(part.name) for part in entry.iterdir())


def _tokens_in(checkpoint: Path) -> frozenset[str]:
    """All that look like tokens in a file of ``torch.save``; none for anything else.

    It searches the pickle's bytes: loading it would run its code, and read every weight.
    """
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            pickled = b"".join(map(archive.read, names))
    except (OSError, zipfile.BadZipFile):
        return frozenset()
    return frozenset(_TOKEN.findall(pickled.decode("latin-1")))


def _remembered_tokens_in(checkpoint: Path) -> frozenset[str]:
    """For a folder's other checkpoints, which may be many and seldom change."""
    try:
        status = checkpoint.stat()
    except OSError:  # a link to a checkpoint that is gone
        return frozenset()
    return _tokens_in_version(checkpoint, status.st_ino, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=1024)
def _tokens_in_version(checkpoint: Path, *version: int) -> frozenset[str]:
    return _tokens_in(checkpoint)
