"""A checkpoint's folder: files named by their hash, and a manifest that is replaced last."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import xxhash

from rbpipe.bars import Bar
from rbpipe.checkpoint import manifest, targets, upgrade
from rbpipe.checkpoint.codec import pack, unpack
from rbpipe.checkpoint.manifest import FORMAT, PARTS, VERSION, CheckpointError, Manifest
from rbpipe.checkpoint.targets import locked
from rbpipe.lock import signals_deferred
from rbpipe.paths import Place, place
from rbpipe.threads import Promise, in_background

Result = TypeVar("Result")
_WRITERS = 3
_BYTES_IN_A_SMALL_PART = 1 << 16


def _progress(verb: str, folder: Place, total: int | None = None) -> Bar:
    return Bar(desc=f"{verb} {folder.name}", total=total, unit="B", unit_scale=True, delay=2)


def save(
    folder: Place, parts: Iterable[tuple[str, Any]], nbytes: int, earlier: Place | None = None
) -> None:
    """Write the parts that the folder lacks. Those that ``earlier`` has are taken from there."""

    def write() -> None:
        manifest.refuse_newer(folder)
        target, running = targets.target(folder, earlier), deque[Promise]()
        try:
            with _progress("Saving", folder, nbytes) as progress:
                new = Manifest(_write_parts(target.put, parts, progress, running))
            target.commit(new)
        except BaseException:
            for writer in running:
                writer.wait()
            target.undo()
            raise
        target.keep_only(new.file_names())

    try:
        (folder / PARTS).mkdir(parents=True, exist_ok=True)
        with locked(folder, writing=True):
            write()
    except OSError as error:
        if error.errno is None:  # fsspec's, or a signal handler's
            error.add_note(f"It stopped a save to {folder}. Any checkpoint there is intact.")
            raise
        message = (
            f"Could not save to {folder}: {error.strerror}. Any checkpoint there is intact. A save "
            "needs a writable folder with room for the changed parts beside the old ones."
        )
        raise OSError(error.errno, message) from error


def _write_parts(
    put: Callable[[str, bytes], None],
    parts: Iterable[tuple[str, Any]],
    progress: Bar,
    running: deque[Promise],
) -> dict[str, str]:
    digests: dict[str, str] = {}

    def store(name: str, content: bytes) -> tuple[str, str, int]:
        digest = xxhash.xxh3_128_hexdigest(content)
        put(manifest.file_name(digest), content)
        return name, digest, len(content)

    def finish_oldest() -> None:
        name, digest, size = running[0].result()
        running.popleft()
        digests[name] = digest
        progress.update(size)

    for name, value in parts:
        signals_deferred.allow_interrupt()
        running.append(in_background(store, name, pack(value, name)))
        if len(running) > _WRITERS:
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
        return upgrade.part(name, unpack(self._read(self._sources[name])), self.version)

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def read(path: str | Place, action: Callable[[SavedParts], Result]) -> Result:
    """Call ``action`` with a checkpoint's parts, which no save deletes meanwhile."""
    folder = place("path", path)
    if not folder.is_dir():
        raise CheckpointError(f"There is no checkpoint folder at {folder}.")

    with locked(folder, writing=False):
        listed, sizes = manifest.read(folder), _sizes_in(folder / PARTS)
        if missing := listed.file_names() - sizes.keys():
            file = folder / PARTS / min(missing)
            raise CheckpointError(f"{file} is missing. Restore it, or load another checkpoint.")
        with _progress("Loading", folder, sum(sizes.values())) as progress:

            def read_one(digest: str) -> bytes:
                signals_deferred.allow_interrupt()
                content = (file := folder / PARTS / manifest.file_name(digest)).read_bytes()
                if xxhash.xxh3_128_hexdigest(content) != digest:
                    raise CheckpointError(
                        f"{file} is damaged. Restore it, or load another checkpoint."
                    )
                progress.update(len(content))
                return content

            return action(SavedParts(listed.digests, read_one, listed.version))


def copy(source: Place, folder: Place) -> None:
    """The same checkpoint, in the same format, to a new folder."""
    listed = manifest.read(source)
    (folder / PARTS).mkdir(parents=True, exist_ok=True)
    target = targets.target(folder, source)
    for name in listed.file_names():
        target.put(name, (source / PARTS / name).read_bytes())
    target.commit(listed)


def _sizes_in(parts: Place) -> dict[str, int]:
    if isinstance(parts, Path):
        return {
            file.name: file.stat().st_size for file in parts.glob("*.safetensors") if file.is_file()
        }
    return {file.name: info["size"] or 0 for file, info in parts.entries().items()}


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
    manifest.check_header(state, "The state")

    def read(part: dict[str, Any]) -> bytes:
        content = part["content"]
        content = content if isinstance(content, bytes) else content.cpu().numpy().tobytes()
        if xxhash.xxh3_128_hexdigest(content) != part["checksum"]:
            raise CheckpointError("The state is damaged: a part does not match its checksum.")
        return content

    return SavedParts(state["parts"], read, state["version"])
