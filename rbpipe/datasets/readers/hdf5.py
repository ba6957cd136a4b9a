"""The arrays in an hdf5 file."""

import os
from pathlib import Path
from typing import Any

from rbpipe.datasets.faults import reading


def opened(path: Path) -> Any:
    import h5py

    with reading(path, "the file"):
        return h5py.File(path, "r")


def member(group: Any, name: str) -> Any:
    """None if there is none. A link is not followed, since it may lead to any file."""
    import h5py

    path = group.file.filename
    with reading(path, repr(name)):
        link = group.get(name, getlink=True)
        if link is None or isinstance(link, h5py.HardLink):
            return group.get(name)
    raise ValueError(
        f"{path}: {name!r} is a link, and links are not followed. Pass the files that it leads "
        "to, as a list."
    )


def is_group(item: Any) -> bool:
    import h5py

    return isinstance(item, h5py.Group)


def arrays_in(path: Path, group: Any) -> dict[str, Any]:
    import h5py

    arrays = {}

    def collect(name: str, item: Any) -> None:
        # D4RL keeps policy weights under "metadata", where a length may match the rows by chance.
        if isinstance(item, h5py.Dataset) and not name.startswith("metadata/"):
            arrays[name] = item

    with reading(path, "the file"):
        group.visititems(collect)
    return {name: kept_inside(path, array) for name, array in arrays.items()}


def kept_inside(path: Path, array: Any) -> Any:
    """An array may take its bytes from other files, which must lie in the same folder."""
    others = [os.path.abspath(name) for name, _, _ in array.external or ()]
    if array.is_virtual:
        others += [path.parent / source.file_name for source in array.virtual_sources()]
    for other in others:
        if not Path(os.path.realpath(other)).is_relative_to(os.path.realpath(path.parent)):
            raise ValueError(
                f"{path}: {array.name!r} takes its values from {other}, which is outside that "
                "folder. Save it as a plain array."
            )
    return array
