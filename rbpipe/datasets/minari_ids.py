"""From a Minari id to a folder. Minari is slow to import, so only a download loads it."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rbpipe.paths import local_path
from rbpipe.system import locked_file

_ROOT_VARIABLE = "MINARI_DATASETS_PATH"


def is_minari_id(text: str) -> bool:
    return re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", text) is not None


def root_folder(root: str | os.PathLike[str] | None) -> Path:
    """Absolute, since Minari joins a relative path to itself."""
    if root:
        return local_path("root", root).absolute()
    given = os.environ.get(_ROOT_VARIABLE) or "~/.minari/datasets"
    return local_path(_ROOT_VARIABLE, given).absolute()


def locate(dataset_id: str, root: str | os.PathLike[str] | None, download: bool) -> Path:
    """The dataset's folder under ``root``, downloaded first if need be."""
    root = root_folder(root)
    folder = root / dataset_id
    if folder.exists():
        return folder
    if not download:
        raise FileNotFoundError(
            f"There is no Minari dataset {dataset_id!r} in {root}. "
            "Check the id and root=, or pass download=True."
        )
    root.mkdir(parents=True, exist_ok=True)
    with locked_file(root / ".download.lock"):
        if not folder.exists():
            _download(dataset_id, root)
    return folder


def _download(dataset_id: str, root: Path) -> None:
    purpose = f"{dataset_id!r} is not in {root}, and downloading it"
    for abandoned in root.glob(".download-*"):  # by a process that was killed
        shutil.rmtree(abandoned)
    # Minari downloads in place, and would later take an interrupted download for a dataset.
    with tempfile.TemporaryDirectory(prefix=".download-", dir=root) as staging:
        try:
            import minari

            with minari_root(staging):
                minari.download_dataset(dataset_id)
        except ImportError as error:
            raise ImportError(f"{purpose} needs another package: {error}") from error
        except Exception as error:
            raise FileNotFoundError(
                f"{purpose} failed ({type(error).__name__}: {error}). Check the id and root=; "
                "`minari list local` and `minari list remote` show the ids that exist."
            ) from error
        (root / dataset_id).parent.mkdir(parents=True, exist_ok=True)
        Path(staging, dataset_id).rename(root / dataset_id)


@contextmanager
def minari_root(root: str) -> Iterator[None]:
    """Minari takes its root from the environment alone."""
    before = os.environ.get(_ROOT_VARIABLE)
    os.environ[_ROOT_VARIABLE] = root
    try:
        yield
    finally:
        if before is None:
            del os.environ[_ROOT_VARIABLE]
        else:
            os.environ[_ROOT_VARIABLE] = before
