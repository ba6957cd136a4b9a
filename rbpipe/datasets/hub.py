"""Datasets on the Hugging Face Hub, of which only the files that are needed are fetched."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from rbpipe.arguments import clipped, listed
from rbpipe.datasets.folders import Folder
from rbpipe.paths import local_path

_PREFIX = "hf://datasets/"
_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?")
_LOCAL_SUFFIXES = (".npz", ".h5", ".hdf5", ".zarr", ".zip")
_LAST_PLAIN_DIGIT = re.compile(r"(.*)(\d)(?!\d*\])(.*)")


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
        from huggingface_hub import snapshot_download

        self._snapshot_download = snapshot_download
        match = _ID.fullmatch(name.removeprefix(_PREFIX))
        assert match is not None
        self._repository, self._revision = match["repository"], match["revision"]
        self._root, self._download = local_path("root", root) if root else None, download
        try:
            super().__init__(self._snapshot([marker]))
        except Exception as error:
            fault = self._fault([marker], error)
            raise FileNotFoundError(f"{name} does not exist as a path. {fault}") from error
        self._revision = self.path.name  # the commit, so that all files are of the same
        self.cache = self.path.parents[2]
        if not self.file(marker).is_file():
            raise FileNotFoundError(
                f"{name} does not exist as a path, and the dataset of that id has no {marker}. "
                "Of those on Hugging Face, only LeRobot's are read by id. Download it yourself."
            )

    def fetch(self, names: Iterable[str]) -> None:
        absent = self._absent(names)
        if odd := [name for name in absent if not name.isprintable()]:  # its bar would show it
            raise ValueError(f"The metadata of {self._repository!r} names the file {odd[0]!r}.")
        if absent and self._download:
            try:
                self._snapshot(absent)
            except Exception as error:
                raise FileNotFoundError(self._fault(self._absent(absent), error)) from error

    def _absent(self, names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if not self.file(name).exists()]

    def _snapshot(self, names: list[str]) -> Path:
        folder = self._snapshot_download(
            self._repository,
            repo_type="dataset",
            revision=self._revision,
            cache_dir=self._root,
            local_files_only=not self._download,
            allow_patterns=_as_patterns(names),
        )
        return Path(folder).resolve()

    def _fault(self, names: list[str], error: Exception) -> str:
        mend = "Check the id and the connection" if self._download else "Pass download=True"
        return (
            f"Could not get {listed(names)} of the LeRobot dataset {self._repository!r} "
            f"({type(error).__name__}: {clipped(str(error))}). {mend}. If the dataset lacks "
            "an episode's file, leave it out with episodes= or fields=."
        )


def _as_patterns(names: list[str]) -> list[str]:
    """Few that match just these names, since each is tried on every file of the repository.

    Those that differ in one digit are joined, as in ``episode_1[012]``, digit after digit.
    """
    patterns, finished = list(map(glob.escape, names)), []
    while patterns:
        digits = defaultdict(list)
        for pattern in patterns:
            if match := _LAST_PLAIN_DIGIT.fullmatch(pattern):
                digits[match[1], match[3]].append(match[2])
            else:
                finished.append(pattern)
        patterns = [f"{head}[{''.join(sorted(own))}]{tail}" for (head, tail), own in digits.items()]
    return finished
