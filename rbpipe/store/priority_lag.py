"""Priority updates that take effect some updates later, when their values have left the GPU."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.batch import ROW_ID, Batch, RowList
from rbpipe.cuda import Download
from rbpipe.store.indexing import ids_field


class LateUpdate(NamedTuple):
    by_id: bool
    rows: Download
    priorities: Download

    @classmethod
    def of(cls, target: Any, priority: Any) -> "LateUpdate":
        by_id = isinstance(target, Batch | RowList | Mapping)
        return cls(by_id, _download(ids_field(target) if by_id else target), _download(priority))

    def arguments(self) -> tuple[Any, torch.Tensor]:
        """As ``update_priority`` was given them."""
        return self._target(self.rows.values()), self.priorities.values()

    def blank_arguments(self) -> tuple[Any, torch.Tensor]:
        """Of the same shapes and types, which can be checked without waiting."""
        return self._target(self.rows.zeros()), self.priorities.zeros()

    def _target(self, rows: torch.Tensor) -> Any:
        return {ROW_ID: rows} if self.by_id else rows


def _download(values: Any) -> Download:
    return Download(values if torch.is_tensor(values) else torch.from_numpy(np.array(values)))
