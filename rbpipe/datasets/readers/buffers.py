"""Rows out of an rbpipe checkpoint."""

from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from rbpipe import ReplayBuffer
from rbpipe.datasets.readers.common import Notes, Run, progress, spans
from rbpipe.datasets.readers.options import Options
from rbpipe.internals import Table, storage_for, store_of


def read(path: Path, options: Options, notes: Notes) -> Generator[Run, None, None]:
    with ExitStack() as stack:
        try:
            buffer = stack.enter_context(ReplayBuffer(storage=storage_for(path), seed=0))
            buffer.loads(path)
        except (ValueError, TypeError) as error:
            message = f"{path} must be a whole checkpoint of one buffer with rows of one shape."
            raise ValueError(f"{message} {error}") from error
        if len(buffer):
            yield from progress(table_runs(store_of(buffer).laid_out().table), path, " blocks")


def table_runs(table: Table) -> Generator[Run, None, None]:
    """The episodes of a table that nobody writes to."""
    timeline, fields = table.timeline, table.schema.fields
    episodes, row_bytes = table.episodes.runs(), sum(field.nbytes for field in fields.values())
    for number, (first, length) in enumerate(zip(*episodes, strict=True)):
        ids = first + timeline.streams * np.arange(length)
        for span in spans(0, len(ids), row_bytes):
            values = {key: table.read_values(key, ids[span]) for key in fields}
            yield Run(values, f"episode {number}", span.stop == len(ids))
