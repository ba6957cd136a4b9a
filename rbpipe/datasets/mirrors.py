"""A local copy of a dataset at a URL. Only files that have changed are fetched again.

fsspec's ``filecache`` keeps no folders, which the readers need, and its recursive ``get`` skips a
folder that it fails to list. So it is asked for one file at a time.
"""

import glob
import re
from pathlib import Path
from typing import Any

import xxhash
from fsspec.callbacks import TqdmCallback
from fsspec.utils import glob_translate

from rbpipe.bars import Bar
from rbpipe.datasets.cache import PRIVATE_FILE, PRIVATE_FOLDER, digest, locked, make_cache
from rbpipe.datasets.faults import printable
from rbpipe.datasets.folders import Folder
from rbpipe.paths import place
from rbpipe.urls import Url, stamp_of


def local_copy(url: Any, cache: Path, download: bool) -> Path:
    """Of a file or a folder. For a glob, the same pattern over copies of what it matches."""
    source = place("source", url)
    if isinstance(source, Path):
        return source
    root, is_pattern = source, glob.has_magic(source.path)
    if is_pattern:  # unless something has that very name
        is_pattern = not (source.exists() if download else _home(cache, url, root).exists())
    while is_pattern and glob.has_magic(root.path):
        root = root.parent
    home = _home(cache, url, root)
    copy = Folder(home / "files").file(root.name or "root")
    if download:
        make_cache(cache)
        _make_folder(home)
        with locked(home / "lock"):
            _update(home, copy, _listed(source, root, is_pattern), root)
    elif not (home / "whole").exists():
        raise FileNotFoundError(f"{source} has no whole copy in {home}. Pass download=True.")
    if not is_pattern:
        return copy
    return Path(glob.escape(str(copy)) + source.path.removeprefix(root.path))


def _home(cache: Path, url: str, root: Url) -> Path:
    """Named like the source, since a list of files is read in the order of their paths."""
    name = re.sub(r"[^\w/.-]", "_", root.path.lstrip("/"))
    return Folder(cache / "downloads").file(f"{name}.{xxhash.xxh3_64_hexdigest(url.encode())}")


def _listed(source: Url, root: Url, is_pattern: bool) -> dict[Url, dict[str, Any]]:
    files = {root: root.info()} if root.is_file() else dict(root.files_within())
    if is_pattern:
        pattern = re.compile(glob_translate(source.path))
        files = {file: info for file, info in files.items() if pattern.match(file.path)}
    if not files:
        raise FileNotFoundError(f"There is no file at {source}.")
    return files


def _update(home: Path, copy: Path, files: dict[Url, dict[str, Any]], root: Url) -> None:
    """Each version of a file gets a receipt once it is in place, so a retry goes on from there."""
    folder = Folder(copy.parent)
    paths = {file: folder.file(copy.name + file.path.removeprefix(root.path)) for file in files}
    stamps = {file: stamp_of(info) for file, info in files.items()}
    receipts = {file: home / f"{digest([file.path, stamps[file]])}.receipt" for file in files}
    held = {*home.glob("*.receipt"), *filter(Path.is_file, folder.path.rglob("*"))}
    outdated = [f for f in files if not (stamps[f] and {paths[f], receipts[f]} <= held)]
    gone = held - {*paths.values(), *receipts.values()}
    if outdated or gone:
        (home / "whole").unlink(missing_ok=True)
    for path in gone:
        path.unlink()
    for file in Bar(outdated, desc=f"Fetching {printable(root.name)}", unit=" files", delay=2):
        _fetch(file, files[file]["size"], home / "partial")
        _make_folder(paths[file].parent)
        (home / "partial").replace(paths[file])
        receipts[file].touch(PRIVATE_FILE)
    (home / "whole").touch(PRIVATE_FILE)


def _fetch(file: Url, size: int | None, path: Path) -> None:
    path.touch(PRIVATE_FILE)
    bar = {"unit": "B", "unit_scale": True, "delay": 2, "leave": False}
    with TqdmCallback(bar, tqdm_cls=Bar) as progress:
        file.filesystem.get_file(file.path, str(path), callback=progress)
    path.chmod(PRIVATE_FILE)  # some stores make the file anew
    if size not in (None, path.stat().st_size):
        raise OSError(f"{file} was cut off or changed while it was fetched. Try again.")


def _make_folder(path: Path) -> None:
    """``mkdir(parents=True)`` gives its mode to the last folder only."""
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(PRIVATE_FOLDER, exist_ok=True)
