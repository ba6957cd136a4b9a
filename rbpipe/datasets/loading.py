"""From a dataset's name to a buffer."""

import copy
import inspect
import os
import warnings
from pathlib import Path
from typing import Any

from rbpipe.arguments import amount
from rbpipe.buffer import ReplayBuffer
from rbpipe.datasets.dataset import Dataset
from rbpipe.sampling.samplers import (
    PrioritizedSliceSampler,
    SamplerWithoutReplacement,
    SliceSampler,
)
from rbpipe.storage.frozen import FrozenStorage

_DATASET_OPTIONS = set(inspect.signature(Dataset).parameters) - {"source"}
_BUFFER_OPTIONS = set(inspect.signature(ReplayBuffer.__init__).parameters) - {"self", "storage"}


def load_dataset(source: str | os.PathLike[str], **options: Any) -> ReplayBuffer:
    """A read-only buffer over an offline dataset, which goes by epochs unless given a sampler.

    The first call imports the source into a memory-mapped cache, and later calls open that. Every
    call warns of whatever the import had to derive or leave out.

    Args:
        source: A Minari id or folder, a D4RL-style hdf5 file, an ``.npz`` file, or a folder
            written by the ``dumps`` of rbpipe or TorchRL.
        **options: Any keyword of ``ReplayBuffer`` but ``storage``, and these:

            - ``cache_dir``: where imports are kept; ``~/.cache/rbpipe`` by default.
            - ``dtypes``: the types of columns, by key, applied on import.
            - ``root``, ``download``: where Minari ids are kept, and whether to fetch one.
            - ``keys``: for hdf5 and npz, array names by role, as in ``{"action": "u"}``.
            - ``max_episode_steps``: for hdf5 and npz, a time limit that the file does not mark.
            - ``drop_unobserved``: for hdf5 and npz, drop the rows that did not terminate and
              whose next observation the file lacks.
            - ``ignore_jumps``: for hdf5 and npz, end no episode where a row's next observation
              is not the following row's observation.
            - ``ignore_terminals``: for hdf5 and npz, end no episode at a termination, as AntMaze
              needs. The file's ``terminated`` and ``done`` arrays go under ``info``.
    """
    dataset, keywords = _open(source, options)
    return _by_epochs(dataset.rows, keywords)


def split_dataset(
    source: str | os.PathLike[str], val_fraction: float, **options: Any
) -> tuple[ReplayBuffer, ReplayBuffer]:
    """A training and a validation buffer, the second with ``val_fraction`` of the episodes.

    The choice of episodes looks random, but is the same in every run and on every rank. Each side
    gets at least one. A slice sampler's ``traj_key`` and ``end_key`` say where they end.
    ``source`` and ``options`` are as for ``load_dataset``.
    """
    fraction = amount("val_fraction", val_fraction, most=1)
    if fraction in (0, 1):
        raise ValueError(f"val_fraction must lie between 0 and 1, not at {val_fraction!r}.")
    dataset, keywords = _open(source, options)
    sampler = keywords.get("sampler")
    takes_slices = isinstance(sampler, SliceSampler | PrioritizedSliceSampler)
    train, val = dataset.split(fraction, copy.deepcopy(sampler) if takes_slices else None)
    val_keywords = keywords | {"sampler": copy.deepcopy(sampler)}
    return _by_epochs(train, keywords), _by_epochs(val, val_keywords)


class MinariExperienceReplay(ReplayBuffer):
    """A Minari dataset under TorchRL's name. As there, it samples with replacement by default.

    ``options`` are as for ``load_dataset``.
    """

    def __init__(self, dataset_id: str, batch_size: int | None = None, **options: Any) -> None:
        dataset, keywords = _open(dataset_id, options | {"batch_size": batch_size})
        super().__init__(storage=FrozenStorage(dataset.rows), **keywords)


def _open(
    source: str | os.PathLike[str], options: dict[str, Any]
) -> tuple[Dataset, dict[str, Any]]:
    """The dataset, and those of ``options`` that are left for its buffer."""
    known = _DATASET_OPTIONS | _BUFFER_OPTIONS
    if unknown := options.keys() - known:  # found now, and not after a long import
        raise TypeError(
            f"A dataset takes no {', '.join(sorted(unknown))}. "
            f"Its options are: {', '.join(sorted(known))}."
        )
    dataset = Dataset(source, **{name: options[name] for name in options.keys() & _DATASET_OPTIONS})
    for note in dataset.notes:
        warnings.warn(f"{source}: {note}", stacklevel=3)
    return dataset, {name: options[name] for name in options.keys() - _DATASET_OPTIONS}


def _by_epochs(rows: Path, keywords: dict[str, Any]) -> ReplayBuffer:
    if keywords.get("sampler") is None:
        keywords = keywords | {"sampler": SamplerWithoutReplacement()}
    return ReplayBuffer(storage=FrozenStorage(rows), **keywords)
