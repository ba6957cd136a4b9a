"""The file that lists a checkpoint's parts. Once it is replaced, the new checkpoint counts."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from rbpipe.paths import Place

FORMAT, VERSION = "rbpipe checkpoint", 2
MANIFEST = "rbpipe.json"
SPARE = "rbpipe.spare.json"  # where there is no rename, this stands in while that is written
PARTS = "parts"
_DIGEST = re.compile(r"[0-9a-f]{32}")
_LARGEST = 256 << 20


class CheckpointError(ValueError):
    """A checkpoint is damaged, foreign, too new, or does not fit the buffer.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer
        >>> saved, other = (ReplayBuffer(storage=LazyTensorStorage(100)) for _ in range(2))
        >>> slots = saved.add({"x": 0}), other.add({"y": 0})
        >>> other.load_state_dict(saved.state_dict())
        Traceback (most recent call last):
        rbpipe.checkpoint.manifest.CheckpointError: The checkpoint's rows do not fit ...
    """


class Manifest(NamedTuple):
    digests: dict[str, str]  # of the parts, by name
    version: int = VERSION

    def text(self) -> bytes:
        parts, version = self
        # From version 2 on, the checksum covers the version: a flipped bit must not give another.
        checksum = xxhash.xxh3_128_hexdigest(json.dumps(parts).encode(), seed=version - 1)
        whole = {"format": FORMAT, "version": version, "checksum": checksum, "parts": parts}
        return json.dumps(whole, indent=1).encode()

    def file_names(self) -> set[str]:
        return set(map(file_name, self.digests.values()))


def file_name(digest: str) -> str:
    return f"{digest}.safetensors"


def check_header(header: Any, where: object) -> None:
    if not isinstance(header, Mapping) or header.get("format") != FORMAT:
        raise CheckpointError(f"{where} is not an rbpipe checkpoint, or is damaged.")
    if header.get("version") not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{where} has format version {header.get('version')!r}, and this rbpipe reads up to "
            f"{VERSION}. Upgrade rbpipe, unless the file is damaged."
        )


def read(folder: Place) -> Manifest:
    try:
        return _read_file(folder / MANIFEST)
    except CheckpointError:
        refuse_newer(folder)
        if not (folder / SPARE).is_file():
            raise
    return _read_file(folder / SPARE)


def read_if_whole(folder: Place) -> Manifest | None:
    try:
        return read(folder)
    except CheckpointError:
        return None


def _read_file(path: Place) -> Manifest:
    if not path.is_file() or (isinstance(path, Path) and path.stat().st_size > _LARGEST):
        raise CheckpointError(
            f"{path} is missing, so {path.parent} is not a whole rbpipe checkpoint."
        )
    text = path.read_bytes()
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    check_header(header, path)
    parts = header.get("parts")
    if isinstance(parts, dict):
        for digest in parts.values():
            if not (isinstance(digest, str) and _DIGEST.fullmatch(digest)):
                raise CheckpointError(f"{path} names {digest!r}, which is no part of its folder.")
        if (manifest := Manifest(parts, int(header["version"]))).text() == text:
            return manifest
    raise CheckpointError(f"{path} is damaged: it does not match its checksum.")


def refuse_newer(folder: Place) -> None:
    try:
        header = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError, RecursionError):
        return
    if isinstance(header, dict) and header.get("format") == FORMAT:
        check_header(header, folder / MANIFEST)
