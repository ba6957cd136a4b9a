"""Records that live on an accelerator. The timeline stays on the host, so nothing waits for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rbpipe import cuda
from rbpipe.arguments import Key, spell_bytes
from rbpipe.kernels.reading import KEEP_IT, Move
from rbpipe.pipeline.transfer import map_tensors
from rbpipe.rows.convert import as_bytes, take_rows
from rbpipe.rows.schema import Columns
from rbpipe.storage.arena import Directory
from rbpipe.storage.table import Table

BYTES_AT_ONCE = 32 << 20


class DeviceTable(Table):
    """The host keeps a copy of the fields that end episodes, and of no others."""

    device: torch.device

    def __init__(self, directory: Directory, device: torch.device) -> None:
        super().__init__(directory)
        if "device_records" not in directory.arrays:
            directory.replace(device_records=self._allocate(len(self.timeline.edges), device))
        self.records = directory.arrays["device_records"]
        self.device = self.records.device  # "cuda" has now become one particular GPU
        self.turns = cuda.Turns(self.device)

    def _elsewhere(self) -> list[Key]:
        return [key for key in self.offsets if key not in self.rule.keys]

    def _allocate(self, cells: int, device: torch.device) -> torch.Tensor:
        try:
            with torch.inference_mode(False):  # or only code in that mode could write here
                return torch.empty(cells, self.width, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            raise MemoryError(
                f"The storage needs {spell_bytes(cells * self.width)} on {device}, which has less "
                "free. Lower max_size, or keep the rows in RAM and pass device= to the buffer "
                "instead."
            ) from None

    def take_turn(self) -> None:
        self.turns.take()

    def copy_of(self, batch: Any) -> Any:
        return map_tensors(batch, self.turns.read)

    def upload(self, values: torch.Tensor | np.ndarray) -> torch.Tensor:
        return cuda.upload(torch.as_tensor(values), self.device)

    def _moved(self, columns: Columns) -> Columns:
        return columns

    def append(
        self, columns: Columns, streams: np.ndarray, steps: int, cuts: np.ndarray | None = None
    ) -> np.ndarray:
        cells = self.timeline.next_cells(streams, steps)
        fields = {key: as_bytes(columns[key]) for key in self.offsets}
        if steps > self.timeline.cells:
            kept = np.arange(len(streams) * steps).reshape(-1, steps)[:, -self.timeline.cells :]
            fields = {key: take_rows(own, kept.ravel()) for key, own in fields.items()}
        self.take_turn()
        if len(cells) * self.width > BYTES_AT_ONCE:
            self._write_in_pieces(cells, fields)
        else:
            packed = torch.cat([self.upload(field) for field in fields.values()], dim=1)
            self.records.index_copy_(0, self.upload(cells), packed)
        return super().append(columns, streams, steps, cuts)

    def _write_in_pieces(self, cells: np.ndarray, fields: Columns) -> None:
        """Through one small block on the device, and with nothing pinned. The host waits."""
        rows = max(BYTES_AT_ONCE // (self.width + 8), 1)
        block = torch.empty(rows, self.width, dtype=torch.uint8, device=self.device)
        places = torch.empty(rows, dtype=torch.int64, device=self.device)
        for start in range(0, len(cells), rows):
            own = slice(start, start + rows)
            where = places[: len(cells[own])].copy_(torch.from_numpy(cells[own]))
            self._put(where, block[: len(where)], fields, own)

    def _put(self, where: torch.Tensor, records: torch.Tensor, fields: Columns, own: slice) -> None:
        """Whole records: with deterministic algorithms, torch would copy a whole column."""
        for key, field in fields.items():
            records[:, self.offsets[key] :][:, : field.shape[1]].copy_(field[own])
        self.records.index_copy_(0, where, records)

    def update(self, ids: np.ndarray, columns: Columns) -> None:
        self.take_turn()
        where, rows = self.upload(self.timeline.cells_of(ids)), max(BYTES_AT_ONCE // self.width, 1)
        fields = {key: as_bytes(self.upload(column)) for key, column in columns.items()}
        for start in range(0, len(ids), rows):
            own = slice(start, start + rows)
            self._put(where[own], self.records.index_select(0, where[own]), fields, own)
        super().update(ids, columns)

    def read_records(self, ids: np.ndarray, span: slice = slice(None)) -> np.ndarray:
        self.take_turn()
        where = self.upload(self.timeline.cells_of(ids))
        return self.records[:, span].index_select(0, where).cpu().numpy()

    def kernel_for(self, moves: Sequence[Move]) -> None:
        return None

    def gather(
        self,
        moves: Sequence[Move],
        ids: np.ndarray,
        trail: np.ndarray | None,
        leaves: list[torch.Tensor],
        nbytes: int = 0,
        at: int = 0,
    ) -> None:
        self.take_turn()
        cells = self.timeline.cells_of(ids)[None] if trail is None else trail
        own = slice(at, at + len(ids))
        where = self.upload(
            np.concatenate([np.maximum(cells, 0), [self.timeline.slots_of(ids), ids]])
        )
        leaves[-2].view(-1)[own].copy_(where[-2])
        leaves[-1].view(-1)[own].copy_(where[-1])
        for move in moves:
            source = self.records[:, move.record_at : move.record_at + move.size]
            rows = leaves[move.target].view(-1).view(torch.uint8)
            rows = rows.view(leaves[-1].numel(), move.target_step)
            target = rows[own, move.target_at : move.target_at + move.size]
            no_row = self.upload(cells[move.line, :, None] < 0) if move.no_row else None
            if no_row is not None:
                values = source.index_select(0, where[move.line])
                target[:] = torch.where(no_row, target if move.no_row == KEEP_IT else 0, values)
            elif move.size == move.target_step:
                torch.index_select(source, 0, where[move.line], out=target)
            else:
                target[:] = source.index_select(0, where[move.line])
