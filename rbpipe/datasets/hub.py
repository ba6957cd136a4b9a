"""Datasets on the Hugging Face Hub, of which only the files that are needed are fetched."""

import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rbpipe.arguments import clipped
from rbpipe.datasets.extras import require
from rbpipe.datasets.folders import Folder
from rbpipe.paths import local_path

_PREFIX = "hf://datasets/"
_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")
_LOCAL_SUFFIXES = (".npz", ".h5", ".hdf5", ".zarr", ".zip")
_AT_ONCE = 8


def is_id(text: str, root: object) -> bool:
    """A mistyped path, whose folder exists or that ends like a file's, asks no server."""
    match = _ID.fullmatch(text.removeprefix(_PREFIX))
    if match is None or text.startswith(_PREFIX):
        return match is not None
    is_local = root is None and os.path.isdir(match["owner"])
    return not (is_local or text.lower().endswith(_LOCAL_SUFFIXES))


class HubFolder(Folder):
    """One revision of a dataset in Hugging Face's cache. Every such dataset has ``marker``."""

    def __init__(
        self, name: str, root: str | os.PathLike[str] | None, download: bool, marker: str
    ) -> None:
        match = _ID.fullmatch(name.removeprefix(_PREFIX))
        assert match is not None
        self._repository, self._revision = match["repository"], match["revision"]
        self._cache, self._download = root and local_path("root", root), download
        self._hub = require("huggingface_hub", "huggingface_hub", f"Fetching {name!r}")
        try:
            found = self._fetched(marker)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{name} does not exist as a path. {error}") from error
        super().__init__(found.parents[marker.count("/")].resolve())
        self._revision = self.path.name  # the commit, so that all files are of the same

    def fetch(self, names: Iterable[str]) -> None:
        absent = [name for name in dict.fromkeys(names) if not self.file(name).exists()]
        if absent and self._download:
            with ThreadPoolExecutor(_AT_ONCE, "rbpipe-download") as threads:
                list(threads.map(self._fetched, absent))

    def _fetched(self, name: str) -> Path:
        try:
            path = self._hub.hf_hub_download(
                self._repository,
                name,
                repo_type="dataset",
                revision=self._revision,
                cache_dir=self._cache,
                local_files_only=not self._download,
            )
        except Exception as error:
            mend = "Check the id and the connection" if self._download else "Pass download=True"
            raise FileNotFoundError(
                f"Could not get {name} of the LeRobot dataset {self._repository!r} "
                f"({type(error).__name__}: {clipped(str(error))}). {mend}. If the dataset lacks "
                "an episode's file, leave it out with episodes= or fields=."
            ) from error
        return Path(path)
