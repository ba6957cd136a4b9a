"""A buffer's saves: rbpipe's own, with what the layer keeps beside the rows."""

import io
from collections.abc import Mapping
from typing import Any

import torch

from rbpipe import CheckpointError
from rbpipe.paths import Place, place
from rbpipe.torchrl import core

_SIDE_FILE = "torchrl.pt"  # an older folder has the layer's part there, outside its manifest


class Saving:
    _counts: torch.Tensor
    _storage: Any
    _has_transforms: bool
    transform: Any

    def _own_state(self) -> dict[str, Any]:
        return {
            "counts": self._counts.clone(),
            "streams": self._storage.streams.clone(),
            "compress": list(self._storage.native.storage.compress),
            "transforms": self.transform.state_dict() if self._has_transforms else {},
        }

    def _before_rows_load(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self._storage.initialized:
            self._storage.lay_out(int(state["streams"]), state["compress"])
        return state

    def _after_rows_load(self, state: Mapping[str, Any]) -> None:
        self._counts.copy_(state["counts"])
        self._storage.is_marked = None
        if state["transforms"]:
            self.transform.load_state_dict(state["transforms"])

    def state_dict(self) -> dict[str, Any]:
        return {"rbpipe": self._storage.native.state_dict(), **self._own_state()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "rbpipe" not in state_dict:
            raise CheckpointError("This state is not one of rbpipe.torchrl's buffers.")
        self._before_rows_load(state_dict)
        self._storage.native.load_state_dict(state_dict["rbpipe"])
        self._after_rows_load(state_dict)

    def dumps(self, path: Any) -> None:
        torch.save(self._own_state(), content := io.BytesIO())
        core.dump(self._storage.native, folder := place("path", path), content.getvalue())
        if (folder / _SIDE_FILE).is_file():
            (folder / _SIDE_FILE).unlink()

    def loads(self, path: Any) -> None:
        folder = place("path", path)
        try:
            state = core.load(
                self._storage.native, folder, lambda own: self._before_rows_load(_read(folder, own))
            )
        except CheckpointError as error:
            error.add_note(
                "For a folder of TorchRL's or of rbpipe's own classes, write "
                "buffer.extend(rbpipe.load_dataset(path)[:])."
            )
            raise
        self._after_rows_load(state)

    def save(self, path: Any) -> None:
        self.dumps(path)

    dump = save

    def load(self, path: Any) -> None:
        self.loads(path)


def _read(folder: Place, own: bytes | None) -> Any:
    if not isinstance(own, bytes):
        if not (folder / _SIDE_FILE).is_file():
            raise CheckpointError(f"{folder} was not saved by one of rbpipe.torchrl's buffers.")
        own = (folder / _SIDE_FILE).read_bytes()
    return torch.load(io.BytesIO(own), weights_only=True)
