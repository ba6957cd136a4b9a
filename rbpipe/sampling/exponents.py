"""A prioritized sampler's ``alpha`` and ``beta``, on which all of a buffer's processes agree."""

import functools
import struct
from typing import Any

from rbpipe.storage.arena import Arena
from rbpipe.storage.counters import ALPHA, BETA

_FLOAT, _BITS = struct.Struct("d"), struct.Struct("q")
_COUNTERS = {"alpha": ALPHA, "beta": BETA}


@functools.lru_cache(maxsize=16)
def _as_float(bits: int) -> float:
    return float(_FLOAT.unpack(_BITS.pack(bits))[0])


class Exponents:
    """Their bits lie among the counters of the arena that they are attached to."""

    def __init__(self) -> None:
        self._arena: Arena | None = None
        self._bits: Any = {}

    def get(self, name: str) -> float:
        return _as_float(self._bits[_COUNTERS[name]])

    def put(self, **values: float) -> None:
        for name, value in values.items():
            self._bits[_COUNTERS[name]] = _BITS.unpack(_FLOAT.pack(value))[0]

    def set(self, **values: float) -> None:
        arena = self._arena or Arena()

        def assign() -> None:
            arena.announce()
            self.put(**values)

        arena.lock.hold(assign)

    def attach(self, arena: Arena, fresh: bool) -> None:
        if fresh:
            if self._arena is not None:
                raise ValueError("This sampler serves another buffer. Create one for each.")
            arena.counters[ALPHA], arena.counters[BETA] = self._bits[ALPHA], self._bits[BETA]
        self._arena, self._bits = arena, arena.counters

    def detach(self) -> None:
        vars(self).update(self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        return {"_arena": None, "_bits": {at: self._bits[at] for at in _COUNTERS.values()}}
