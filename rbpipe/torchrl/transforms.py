"""A buffer's transforms, which are TorchRL's own and so need it installed."""

from typing import Any, Self

from tensordict import is_tensor_collection


class Transforming:
    def __init__(self, transform: Any, factory: Any) -> None:
        if transform is not None and factory is not None:
            raise TypeError("Give transform or transform_factory, not both.")
        self._composed, self._factory = None, factory
        self._has_transforms = factory is not None
        if transform is not None:
            self._compose(transform)

    def _compose(self, transform: Any) -> None:
        from torchrl.envs import Compose

        given = [] if transform is None else [transform]
        self._composed = (transform if isinstance(transform, Compose) else Compose(*given)).eval()
        self._has_transforms = True

    @property
    def transform(self) -> Any:
        """A factory is called at the first use, and so in each process that has yet to make one."""
        if self._composed is None:
            self._compose(self._factory and self._factory())
        return self._composed

    _transform = transform

    def append_transform(self, transform: Any, *, invert: bool = False) -> Self:
        return self.insert_transform(len(self.transform), transform, invert=invert)

    def insert_transform(self, index: int, transform: Any, *, invert: bool = False) -> Self:
        from rbpipe.torchrl.inverted import Inverted

        self.transform.insert(index, Inverted(transform) if invert else transform)
        self.transform.eval()
        return self

    def _on_write(self, rows: Any) -> Any:
        """The rows to store, or None if a transform holds them back."""
        if not (self._has_transforms and len(self.transform)):
            return rows
        if is_tensor_collection(rows):
            return self.transform.inv(rows)
        from rbpipe.torchrl.inverted import Inverted

        for each in reversed(list(self.transform)):
            rows = each.inner(rows) if isinstance(each, Inverted) else rows
        return rows
