"""A transform with its two halves swapped. Importing this needs TorchRL."""

from typing import Any

from torchrl.envs import Transform


class Inverted(Transform):
    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, rows: Any) -> Any:
        return self.inner.inv(rows) if isinstance(self.inner, Transform) else rows

    def _inv_call(self, rows: Any) -> Any:
        return self.inner(rows)
