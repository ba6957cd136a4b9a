"""The columns of one parquet file as arrays, each read when it is first wanted."""

from pathlib import Path
from typing import Any

import numpy as np

from rbpipe.datasets.faults import reading
from rbpipe.datasets.media.pictures import as_pictures


class Columns:
    def __init__(self, path: Path) -> None:
        from pyarrow import parquet

        self.path = path
        self._read: dict[str, Any] = {}
        with reading(path, "the file"):
            self._metadata = parquet.read_metadata(path)
        self.rows: int = self._metadata.num_rows

    def values(self, name: str, start: int, stop: int) -> np.ndarray:
        from pyarrow import parquet

        with reading(self.path, repr(name)):
            if name not in self._read:
                with parquet.ParquetFile(self.path, metadata=self._metadata) as file:
                    if name not in file.schema_arrow.names:
                        raise ValueError("there is no such column, so leave it out with fields=")
                    self._read[name] = file.read([name], use_threads=False).column(name)
            return _as_array(self._read[name].slice(start, stop - start).combine_chunks())


def _as_array(column: Any) -> np.ndarray:
    shape, column = [len(column)], getattr(column, "storage", column)
    while not column.null_count and hasattr(column, "value_lengths") and column.type.num_fields:
        lengths = column.value_lengths().to_numpy()
        if (lengths != lengths[0]).any():
            raise ValueError("its rows differ in length, so leave it out with fields=")
        shape.append(lengths[0])
        column = column.flatten()
    if column.type.num_fields and not column.null_count:
        column = column.field("bytes")  # a picture, which also has a path
        if not column.null_count:
            return as_pictures(column.to_pylist())
    if column.null_count:
        raise ValueError("it lacks some values, so leave it out with fields=")
    return column.to_numpy(zero_copy_only=False).reshape(shape)
