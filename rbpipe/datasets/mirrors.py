"""A local copy of a dataset at a URL. Only files that have changed are fetched again."""

import glob
import json
import re
from pathlib import Path
from typing import Any

import xxhash
from fsspec.utils import glob_translate

from rbpipe.bars import Bar
from rbpipe.datasets.folders import Folder
from rbpipe.paths import place
from rbpipe.system import locked_file
from rbpipe.urls import Url, stamp_of

_PIECE = 1 << 22


def local_copy(url: Any, cache_dir: Path, download: bool) -> Path:
    """Of a file or a folder. For a glob, the same pattern over copies of what it matches."""
    source = place("source", url)
    if isinstance(source, Path):
        return source
    root, is_pattern = source, glob.has_magic(source.path)
    if is_pattern:  # unless something has that very name
        is_pattern = not (source.exists() if download else _home(cache_dir, url, root).exists())
    while is_pattern and glob.has_magic(root.path):
        root = root.parent
    home = _home(cache_dir, url, root)
    copy = Folder(home / "files").file(root.name or "root")
    if download:
        home.mkdir(parents=True, exist_ok=True)
        with locked_file(home / "lock"):
            _update(home, copy, _listed(source, root, is_pattern), root)
    elif not (home / "whole").exists():
        raise FileNotFoundError(f"{source} has no whole copy in {home}. Pass download=True.")
    if not is_pattern:
        return copy
    return Path(glob.escape(str(copy)) + source.path.removeprefix(root.path))


def _home(cache_dir: Path, url: str, root: Url) -> Path:
    """Named like the source, since a list of files is read in the order of their paths."""
    name = re.sub(r"[^\w/.-]", "_", root.path.lstrip("/"))
    return Folder(cache_dir / "downloads").file(f"{name}.{xxhash.xxh3_64_hexdigest(url.encode())}")


def _listed(source: Url, root: Url, is_pattern: bool) -> dict[Url, dict[str, Any]]:
    files = {root: root.info()} if root.is_file() else dict(root.files_within())
    if is_pattern:
        pattern = re.compile(glob_translate(source.path))
        files = {file: info for file, info in files.items() if pattern.match(file.path)}
    if not files:
        raise FileNotFoundError(f"There is no file at {source}.")
    return files


def _update(home: Path, copy: Path, files: dict[Url, dict[str, Any]], root: Url) -> None:
    """The log gets a line for each file once it is in place, so a retry goes on from there."""
    log, folder = home / "fetched.jsonl", Folder(copy.parent)
    lines = log.read_text().splitlines(keepends=True) if log.exists() else []
    stamps = dict(json.loads(line) for line in lines if line.endswith("]\n"))
    names = {file: copy.name + file.path.removeprefix(root.path) for file in files}
    paths = {file: folder.file(name) for file, name in names.items()}

    def is_current(file: Url) -> bool:
        stamp = stamp_of(files[file])
        return bool(stamp) and stamps.get(names[file]) == stamp and paths[file].is_file()

    outdated = [file for file in files if not is_current(file)]
    gone = {path for path in folder.path.rglob("*") if path.is_file()} - set(paths.values())
    if outdated or gone:
        (home / "whole").unlink(missing_ok=True)
        current = ([names[file], stamps[names[file]]] for file in files.keys() - set(outdated))
        log.write_text("".join(f"{json.dumps(entry)}\n" for entry in current))
    for path in gone:
        path.unlink()
    total = sum(files[file]["size"] or 0 for file in outdated)
    with Bar(desc=f"Fetching {root.name}", total=total, unit="B", unit_scale=True, delay=2) as bar:
        for file in outdated:
            _fetch(file, files[file]["size"], home / "partial", bar)
            paths[file].parent.mkdir(parents=True, exist_ok=True)
            (home / "partial").replace(paths[file])
            with log.open("a") as ending:
                ending.write(f"{json.dumps([names[file], stamp_of(files[file])])}\n")
    (home / "whole").touch()


def _fetch(file: Url, size: int | None, path: Path, bar: Bar) -> None:
    with file.open("rb") as source, path.open("wb") as target:
        while piece := source.read(_PIECE):
            bar.update(target.write(piece))
    if size not in (None, path.stat().st_size):
        raise OSError(f"{file} was cut off or changed while it was fetched. Try again.")
