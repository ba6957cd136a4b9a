"""Records that live on an accelerator. The timeline stays on the host, so nothing waits for it."""

from typing import Any

import numpy as np
import torch

from rbpipe.arguments import spell_bytes
from rbpipe.schema import Columns
from rbpipe.storage.arena import Directory
from rbpipe.storage.table import Table, as_bytes
from rbpipe.timeline import CLOSED, CUT, HEAD, evict


class DeviceTable(Table):
    device: torch.device

    def __init__(self, directory: Directory, device: torch.device) -> None:
        self.device = device
        self._stream: Any = None
        super().__init__(directory)
        self.pack = None

    def _open_records(self, cells: int) -> Any:
        arrays = self.directory.arrays
        if "records" not in arrays:
            try:
                with torch.inference_mode(False):  # or only code in that mode could write here
                    arrays["records"] = torch.empty(
                        cells, self.width, dtype=torch.uint8, device=self.device
                    )
            except torch.OutOfMemoryError:
                raise MemoryError(
                    f"The storage needs {spell_bytes(cells * self.width)} on {self.device}, which "
                    "has less free. Lower max_size, or keep the rows in RAM and pass device= to "
                    "the buffer instead."
                ) from None
        self.device = arrays["records"].device  # "cuda" has now become one particular GPU
        return arrays["records"]

    def _take_turn(self) -> None:
        """Order this access after the last one, which may have run on another stream."""
        if self.device.type == "cuda":
            stream = torch.cuda.current_stream(self.device)
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream

    def upload(self, values: torch.Tensor | np.ndarray) -> torch.Tensor:
        tensor = torch.as_tensor(values)
        if tensor.is_cpu and self.device.type == "cuda":
            # Staged in a pinned copy of our own: the caller may reuse its memory at once.
            staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            return staged.to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def _place(self, columns: Columns) -> Columns:
        return {key: self.upload(column) for key, column in columns.items()}

    def _append(
        self, columns: Columns, streams: np.ndarray, sources: np.ndarray, count: int
    ) -> None:
        timeline, clock = self.timeline, self.timeline.clock
        heads = clock[streams, HEAD]
        ids = ((heads[:, None] + np.arange(count)) * timeline.streams + streams[:, None]).ravel()
        packed = torch.cat([as_bytes(columns[key]) for key in self.offsets], dim=1)
        if len(packed) != len(ids):
            rows = (sources[:, None] + np.arange(count)).ravel()
            packed = packed.index_select(0, self.upload(rows))
        cells = timeline.cells_of(ids)
        for stream in streams:
            evict(clock, stream, count, timeline.length, timeline.cells)
        self._take_turn()
        self.records.index_copy_(0, self.upload(cells), packed)
        timeline.edges[cells] = 0
        timeline.edges[cells[::count]] = clock[streams, CLOSED] * CUT
        clock[streams, HEAD], clock[streams, CLOSED] = heads + count, 0
        if self.rule.keys:
            self.mark_edges(ids)

    def _patch(self, cells: np.ndarray, columns: Columns) -> None:
        self._take_turn()
        where = self.upload(cells)
        for key, column in columns.items():
            offset, size = self.offsets[key], self.schema.fields[key].nbytes
            self.records[:, offset : offset + size].index_copy_(0, where, as_bytes(column))

    def read_records(self, ids: np.ndarray, span: slice = slice(None)) -> np.ndarray:
        self._take_turn()
        where = self.upload(self.timeline.cells_of(ids))
        return self.records[:, span].index_select(0, where).cpu().numpy()

    def gather(self, cells: np.ndarray, moves: np.ndarray, leaves: list[Any], nbytes: int) -> None:
        self._take_turn()
        where = self.upload(cells)
        for selector, offset, _, size, leaf, at, step in moves.tolist():
            source = self.records[:, offset : offset + size]
            target = leaves[leaf].view(-1).view(torch.uint8).view(cells.shape[1], step)
            if size == step:
                torch.index_select(source, 0, where[selector], out=target)
            else:
                target[:, at : at + size] = source.index_select(0, where[selector])
