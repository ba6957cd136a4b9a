"""A source together with its place in the cache."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from rbpipe.arguments import count, flag
from rbpipe.buffer import ReplayBuffer
from rbpipe.datasets.cache import cache_folder, cached
from rbpipe.datasets.importing import import_rows
from rbpipe.datasets.readers.buffers import episode_runs
from rbpipe.datasets.readers.common import Notes, Run
from rbpipe.datasets.sources import find_source
from rbpipe.sampling.samplers import Sampler
from rbpipe.schema import declared_dtypes
from rbpipe.storage.frozen import FrozenStorage


class Dataset:
    """Imports the source unless the cache has it. ``rows`` is a folder for ``FrozenStorage``."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        root: str | os.PathLike[str] | None = None,
        download: bool = True,
        keys: Mapping[str, str] | None = None,
        max_episode_steps: int | None = None,
        drop_unobserved: bool = False,
        ignore_jumps: bool = False,
        ignore_terminals: bool = False,
        dtypes: Mapping[Any, Any] | None = None,
    ) -> None:
        table_options: dict[str, Any] = {}
        if keys:
            table_options["keys"] = dict(keys)
        if max_episode_steps is not None:
            table_options["max_episode_steps"] = count("max_episode_steps", max_episode_steps)
        switches = {
            "drop_unobserved": drop_unobserved,
            "ignore_jumps": ignore_jumps,
            "ignore_terminals": ignore_terminals,
        }
        table_options |= {name: True for name, value in switches.items() if flag(name, value)}
        self._dtypes = declared_dtypes(dtypes)
        self._cache_dir = cache_folder(cache_dir)
        self.source = find_source(source, root, flag("download", download), table_options)
        self._recipe = [table_options, sorted((key, str(to)) for key, to in self._dtypes.items())]
        entry = cached(self._cache_dir, self.source.path, self._recipe, self._import)
        self.rows = entry / "rows"
        self.notes: list[str] = json.loads((entry / "notes.json").read_bytes())

    def _import(self, entry: Path) -> None:
        notes = import_rows(self.source.read, self.source.path, entry / "rows", self._dtypes)
        (entry / "notes.json").write_text(json.dumps(notes))

    def split(self, val_fraction: float, slices: Sampler | None) -> tuple[Path, Path]:
        """Folders like ``rows`` for the training and the validation episodes.

        ``slices`` is a slice sampler, whose keys may end the episodes elsewhere than the flags do.
        """
        recipe, episodes = [*self._recipe, val_fraction], None
        if slices is not None:
            with ReplayBuffer(storage=FrozenStorage(self.rows), sampler=slices) as whole:
                episodes = whole.episodes()
            recipe.append([len(slots) for slots in episodes])

        def build(entry: Path) -> None:
            with ReplayBuffer(storage=FrozenStorage(self.rows)) as whole:
                self._divide(whole, episodes or whole.episodes(), val_fraction, entry)

        entry = cached(self._cache_dir, self.source.path, recipe, build)
        return entry / "train", entry / "val"

    def _divide(
        self, whole: ReplayBuffer, episodes: list[torch.Tensor], val_fraction: float, entry: Path
    ) -> None:
        held_out = self._held_out(len(episodes), val_fraction)
        for name, wanted in (("train", False), ("val", True)):
            part = [slots for n, slots in enumerate(episodes) if (n in held_out) == wanted]
            self._copy(whole, part, entry / name)

    def _copy(self, whole: ReplayBuffer, episodes: list[torch.Tensor], folder: Path) -> None:
        def read(notes: Notes) -> Iterator[Run]:
            return episode_runs(whole, episodes)

        import_rows(read, self.source.path, folder, {})

    def _held_out(self, episodes: int, val_fraction: float) -> set[int]:
        if episodes < 2:
            raise ValueError(
                f"{self.source.path} holds one episode, and splitting by episodes needs two. "
                "Leave val_fraction out, or validate on another dataset."
            )
        size = min(max(round(episodes * val_fraction), 1), episodes - 1)
        # A hash gives the same order everywhere, which no library's generator promises.
        order = sorted(range(episodes), key=lambda n: xxhash.xxh3_64_intdigest(b"%d" % n))
        return set(order[:size])
