"""The files that a dataset's metadata names. No name leads outside the dataset's folder."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# Not str.format, which would let a template reach into objects or ask for gigabytes of padding.
_FIELD = re.compile(r"\{(\w+)(?::0(\d)d)?\}")


def filled_in(template: str, **values: Any) -> str:
    def replacement(field: re.Match[str]) -> str:
        return str(values[field[1]]).zfill(int(field[2] or 0))

    return _FIELD.sub(replacement, template)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # In Hugging Face's cache, a dataset's files are links to a store beside it.
        is_snapshot = path.parent.name == "snapshots" and path.parents[1].name.startswith(
            "datasets--"
        )
        self._bounds = path.parents[2] if is_snapshot else path

    def file(self, name: str) -> Path:
        """Where it is, or would be once it is fetched."""
        path = self.path / name
        is_inside = Path(os.path.normpath(path)).is_relative_to(self.path)
        if not (is_inside and Path(os.path.realpath(path)).is_relative_to(self._bounds)):
            raise ValueError(
                f"The metadata of {self.path} names {name!r}, which leads outside that folder. "
                "Move the file inside, or leave its field out with fields=."
            )
        return path

    def fetch(self, names: Iterable[str]) -> None:
        """Make these files present, if they are to be had."""
