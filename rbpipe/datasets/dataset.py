"""A source together with its place in the cache."""

import json
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from rbpipe import ReplayBuffer, Sampler
from rbpipe.arguments import KeyLike, flag
from rbpipe.datasets.cache import cache_folder, cached
from rbpipe.datasets.images import Images
from rbpipe.datasets.importing import import_rows
from rbpipe.datasets.readers.common import Notes, Run
from rbpipe.datasets.readers.options import Options, episode_ids, missing_episodes
from rbpipe.datasets.sources import SourceName, find_source, with_local_copies
from rbpipe.datasets.storage import DatasetStorage
from rbpipe.datasets.stored import StoredRows
from rbpipe.datasets.summary import Episodes, list_episodes
from rbpipe.internals import declared_dtypes


class Dataset:
    """Imports the source unless the cache has it. ``storage`` has the chosen rows."""

    def __init__(
        self,
        source: SourceName,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        root: str | os.PathLike[str] | None = None,
        download: bool = True,
        dtypes: Mapping[Any, Any] | None = None,
        fields: Sequence[KeyLike] | None = None,
        episodes: Sequence[int] | Callable[..., Any] | None = None,
        split: str | None = None,
        images: str | None = None,
        resize: Sequence[int] | None = None,
        keys: Mapping[str, str] | None = None,
        alignment: str | None = None,
        max_episode_steps: int | None = None,
        drop_unobserved: bool = False,
        ignore_jumps: bool = False,
        ignore_terminals: bool = False,
    ) -> None:
        options = Options.checked(
            fields=fields,
            split=split,
            keys=keys,
            alignment=alignment,
            max_episode_steps=max_episode_steps,
            drop_unobserved=drop_unobserved,
            ignore_jumps=ignore_jumps,
            ignore_terminals=ignore_terminals,
        )
        wanted = episodes if episodes is None or callable(episodes) else episode_ids(episodes)
        self._images, self._dtypes = Images.checked(images, resize), declared_dtypes(dtypes)
        self._cache = cache_folder(cache_dir)
        source = with_local_copies(source, self._cache, flag("download", download))
        self._source = find_source(source, root, download, options)
        self.storage = self._open(options) if wanted is None else self._open_some(options, wanted)

    def _open(self, options: Options, is_survey: bool = False) -> DatasetStorage:
        source = self._source
        images, dtypes = (None, {}) if is_survey else (self._images, self._dtypes)

        def read(notes: Notes) -> Generator[Run, None, None]:
            return source.read(options, images, notes)

        def build(entry: Path) -> None:
            notes = import_rows(read, source.path, entry / "rows", dtypes)
            (entry / "about.json").write_text(json.dumps([source.format.name, notes]))

        types = sorted((key, str(to)) for key, to in dtypes.items())
        recipe = [source.name, options.given(), types, images and vars(images)]
        entry = cached(self._cache, source.path, source.home, recipe, build, source.files(options))
        self.format, self.notes = json.loads((entry.path / "about.json").read_bytes())
        return DatasetStorage(entry.path / "rows", source.path, entry=entry)

    def _open_some(self, options: Options, wanted: Any) -> DatasetStorage:
        """A source that keeps its episodes apart is asked for these alone."""
        by_episodes = self._source.format.by_episodes
        if by_episodes and not callable(wanted):
            return self._open(replace(options, episodes=wanted))
        if callable(wanted) and (by_episodes or options.fields is not None):
            known = _episodes_of(self._open(options.for_a_survey(), is_survey=True))
        else:
            known = _episodes_of(self._open(options))
        if callable(wanted):
            is_chosen = known.matching(wanted)
        elif absent := sorted(set(wanted) - set(known.ids.tolist())):
            raise missing_episodes(self._source.path, absent, known.ids.tolist())
        else:
            is_chosen = np.isin(known.ids, wanted)
        is_imported = np.ones_like(is_chosen)
        if by_episodes:
            options = replace(options, episodes=episode_ids(known.ids[is_chosen]))
            is_imported = np.isin(known.ids, known.ids[is_chosen])
        rows = is_chosen[is_imported].repeat(known.lengths[is_imported])
        storage = self._open(options)
        return storage if rows.all() else storage.part(np.flatnonzero(rows))

    def split(
        self, val_fraction: float, seed: int, slices: Sampler | None
    ) -> tuple[DatasetStorage, DatasetStorage]:
        """The training and the validation episodes.

        ``slices`` is a slice sampler, whose keys may end the episodes elsewhere than the flags do.
        """
        with ReplayBuffer(storage=self.storage, sampler=slices, seed=0) as whole:
            lengths = StoredRows(whole, "split_dataset").lengths
        if len(lengths) < 2:
            raise ValueError(
                f"{self._source.path} holds one episode, and splitting by episodes needs two. "
                "Leave val_fraction out, or validate on another dataset."
            )
        size = min(max(round(len(lengths) * val_fraction), 1), len(lengths) - 1)
        # A hash gives the same order everywhere, which no library's generator promises.
        order = sorted(range(len(lengths)), key=lambda n: xxhash.xxh3_64_intdigest(b"%d" % n, seed))
        held_out = np.isin(np.arange(len(lengths)), order[:size]).repeat(lengths)
        train, val = (self.storage.part(np.flatnonzero(rows)) for rows in (~held_out, held_out))
        return train, val


def _episodes_of(storage: DatasetStorage) -> Episodes:
    with ReplayBuffer(storage=storage, seed=0) as buffer:
        return list_episodes(StoredRows(buffer, "episodes="))
