"""A checkpoint on disk: files named by their hash, and a manifest that is replaced last."""

import contextlib
import itertools
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from rbpipe.atomic import Result
from rbpipe.bars import Bar
from rbpipe.checkpoint.codec import pack, unpack
from rbpipe.checkpoint.locking import Visit, locked
from rbpipe.paths import local_path
from rbpipe.threads import Promise, in_background

FORMAT, VERSION = "rbpipe checkpoint", 2
MANIFEST = "rbpipe.json"
_PARTS = "parts"
_DIGEST = re.compile(r"[0-9a-f]{32}")
_OUR_FILE = re.compile(r"[0-9a-f]{32}\.safetensors(\.\d+\.tmp)?")
_WRITERS = 3
_LARGEST_MANIFEST = 256 << 20
_BYTES_IN_A_SMALL_PART = 1 << 16
_drafts = itertools.count()


class CheckpointError(ValueError):
    """A checkpoint is damaged, foreign, too new, or does not fit the buffer."""


def _check_header(header: Any, where: object) -> None:
    if not isinstance(header, Mapping) or header.get("format") != FORMAT:
        raise CheckpointError(f"{where} is not an rbpipe checkpoint, or is damaged.")
    if header.get("version") not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{where} has format version {header.get('version')!r}, and this rbpipe reads up to "
            f"{VERSION}. Upgrade rbpipe, unless the file is damaged."
        )


def _manifest_text(parts: dict[str, str], version: int = VERSION) -> bytes:
    # From version 2 on, the checksum covers the version: one flipped bit must not give another.
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(parts).encode(), seed=version - 1)
    manifest = {"format": FORMAT, "version": version, "checksum": checksum, "parts": parts}
    return json.dumps(manifest, indent=1).encode()


def _part_path(folder: Path, digest: str) -> Path:
    return folder / _PARTS / f"{digest}.safetensors"


def _progress(verb: str, folder: Path, total: int | None = None) -> Bar:
    return Bar(desc=f"{verb} {folder.name}", total=total, unit="B", unit_scale=True, delay=2)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_whole(folder: Path, path: Path, content: bytes) -> None:
    draft = _part_path(folder, "0" * 32).with_suffix(f".safetensors.{next(_drafts)}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _holds(path: Path, content: bytes) -> bool:
    """Compared in full, so that a damaged file is never carried into the next checkpoint."""
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def save(
    path: str | Path, parts: Iterable[tuple[str, Any]], nbytes: int, earlier: Path | None = None
) -> None:
    """Write the parts that the folder lacks. Those that ``earlier`` has are linked from there."""
    folder = local_path("path", path)

    def write(visit: Visit, interrupting: bool) -> None:
        _refuse_newer(folder)
        before, running = _our_files(folder), deque[Promise]()
        try:
            digests = _write_parts(folder, parts, nbytes, earlier, running)
            wanted = {_part_path(folder, digest) for digest in digests.values()}
            if interrupting:
                visit.spared.update(map(str, wanted))
            sync_folder(folder / _PARTS)
            _write_whole(folder, folder / MANIFEST, _manifest_text(digests))
        except BaseException:
            for writer in running:
                writer.wait()
            if not interrupting:
                # Only the manifest on the disk can tell whether it was replaced.
                _delete_others(folder, visit, before | _listed_files(folder))
            raise
        sync_folder(folder)
        sync_folder(folder.resolve().parent)
        if not interrupting:
            _delete_others(folder, visit, wanted)

    try:
        (folder / _PARTS).mkdir(parents=True, exist_ok=True)
        locked(folder, True, write)
    except OSError as error:
        if error.errno is None:  # a signal handler's, such as a TimeoutError
            raise
        message = (
            f"Could not save to {folder}: {error.strerror}. Any checkpoint there is intact. A save "
            "needs a writable folder with room for the changed parts beside the old ones."
        )
        raise OSError(error.errno, message) from error


def _our_files(folder: Path) -> set[Path]:
    return {file for file in (folder / _PARTS).iterdir() if _OUR_FILE.fullmatch(file.name)}


def _listed_files(folder: Path) -> set[Path]:
    try:
        return {_part_path(folder, digest) for digest in _read_manifest(folder)[0].values()}
    except CheckpointError:
        return set()


def _delete_others(folder: Path, visit: Visit, kept: set[Path]) -> None:
    # One compiled loop, so that no signal handler can save between a check and its unlink.
    doomed = [str(file) for file in _our_files(folder) - kept]
    deque(map(os.unlink, itertools.filterfalse(visit.spared.__contains__, doomed)), 0)


def _refuse_newer(folder: Path) -> None:
    try:
        header = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return
    if isinstance(header, dict) and header.get("format") == FORMAT:
        _check_header(header, folder / MANIFEST)


def _write_parts(
    folder: Path,
    parts: Iterable[tuple[str, Any]],
    nbytes: int,
    earlier: Path | None,
    running: deque[Promise],
) -> dict[str, str]:
    def store(name: str, value: Any) -> tuple[str, str, int]:
        content = pack(value, name)
        digest = xxhash.xxh3_128_hexdigest(content)
        file = _part_path(folder, digest)
        if earlier is not None and not file.exists():
            with contextlib.suppress(OSError):  # not there, or on another file system
                os.link(_part_path(earlier, digest), file)
        if not _holds(file, content):
            _write_whole(folder, file, content)
        return name, digest, len(content)

    digests: dict[str, str] = {}
    with _progress("Saving", folder, nbytes) as progress:

        def finish_oldest() -> None:
            name, digest, size = running[0].result()
            running.popleft()
            digests[name] = digest
            progress.update(size)

        for name, value in parts:
            in_background(store, name, value, listed_in=running)
            if len(running) >= _WRITERS:
                finish_oldest()
        while running:
            finish_oldest()
    return digests


class SavedParts(Mapping[str, Any]):
    """Each part is read, checked and decoded when it is asked for."""

    def __init__(self, sources: Mapping[str, Any], read: Any, version: int) -> None:
        self._sources, self._read, self.version = sources, read, version

    def __getitem__(self, name: str) -> Any:
        if name not in self._sources:
            raise CheckpointError(
                f"The checkpoint has no part {name!r}. It comes from another kind of object: "
                "load it into the kind that saved it."
            )
        return unpack(self._read(self._sources[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def _read_manifest(folder: Path) -> tuple[dict[str, str], int]:
    """The hashes of the parts, by name; and the format's version."""
    path = folder / MANIFEST
    if not path.is_file() or path.stat().st_size > _LARGEST_MANIFEST:
        raise CheckpointError(f"{path} is missing, so {folder} is not a whole rbpipe checkpoint.")
    text = path.read_bytes()
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError):
        manifest = None
    _check_header(manifest, path)
    parts = manifest.get("parts")
    if isinstance(parts, dict):
        for digest in parts.values():
            if not (isinstance(digest, str) and _DIGEST.fullmatch(digest)):
                raise CheckpointError(f"{path} names {digest!r}, which is no part of its folder.")
        if text == _manifest_text(parts, version := int(manifest["version"])):
            return parts, version
    raise CheckpointError(f"{path} is damaged: it does not match its checksum.")


def read(path: str | Path, action: Callable[[SavedParts], Result]) -> Result:
    """Call ``action`` with a checkpoint's parts, which no save deletes meanwhile."""
    folder = local_path("path", path)
    if not folder.is_dir():
        raise CheckpointError(f"There is no checkpoint folder at {folder}.")

    def read_all(visit: Visit, interrupting: bool) -> Result:
        digests, version = _read_manifest(folder)
        files = [_part_path(folder, digest) for digest in digests.values()]
        for file in files:
            if not file.is_file():
                raise CheckpointError(f"{file} is missing. Restore it, or load another checkpoint.")
        with _progress("Loading", folder, sum(file.stat().st_size for file in files)) as progress:

            def read_one(digest: str) -> bytes:
                content = (file := _part_path(folder, digest)).read_bytes()
                if xxhash.xxh3_128_hexdigest(content) != digest:
                    raise CheckpointError(
                        f"{file} is damaged. Restore it, or load another checkpoint."
                    )
                progress.update(len(content))
                return content

            return action(SavedParts(digests, read_one, version))

    return locked(folder, False, read_all)


def to_state(parts: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The same parts in memory, in types that ``torch.load(weights_only=True)`` accepts."""
    packed = {}
    for name, value in parts:
        content: Any = pack(value, name)
        digest = xxhash.xxh3_128_hexdigest(content)
        if len(content) > _BYTES_IN_A_SMALL_PART:  # torch.save stores tensors far better than bytes
            content = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        packed[name] = {"checksum": digest, "content": content}
    return {"format": FORMAT, "version": VERSION, "parts": packed}


def from_state(state: Any) -> SavedParts:
    _check_header(state, "The state")

    def read(part: dict[str, Any]) -> bytes:
        content = part["content"]
        content = content if isinstance(content, bytes) else content.cpu().numpy().tobytes()
        if xxhash.xxh3_128_hexdigest(content) != part["checksum"]:
            raise CheckpointError("The state is damaged: a part does not match its checksum.")
        return content

    return SavedParts(state["parts"], read, state["version"])
