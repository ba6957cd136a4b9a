"""From a dataset's name to a buffer."""

import copy
import inspect
import warnings
from typing import Any

from rbpipe import PrioritizedSliceSampler, ReplayBuffer, SamplerWithoutReplacement, SliceSampler
from rbpipe.arguments import amount, clipped, count
from rbpipe.datasets.dataset import Dataset
from rbpipe.datasets.faults import printable
from rbpipe.datasets.normalize import Normalize
from rbpipe.datasets.sources import SourceName
from rbpipe.datasets.storage import DatasetStorage
from rbpipe.internals import as_stages

_DATASET_OPTIONS = set(inspect.signature(Dataset).parameters) - {"source"}
_BUFFER_OPTIONS = set(inspect.signature(ReplayBuffer.__init__).parameters) - {"self", "storage"}


def load_dataset(source: SourceName, **options: Any) -> ReplayBuffer:
    """A read-only buffer over an offline dataset, which goes by epochs unless given a sampler.

    The first call imports the source into a memory-mapped cache, and later calls open that. Every
    call warns of whatever the import had to derive or leave out.

    Example:
        >>> import numpy as np
        >>> from rbpipe import load_dataset
        >>> x = np.arange(11.0)
        >>> np.savez("steps.npz", observations=x[:-1], next_observations=x[1:], actions=np.ones(10),
        ...          rewards=np.ones(10), terminals=np.zeros(10), timeouts=x[1:] % 5 == 0)
        >>> buffer = load_dataset("steps.npz", batch_size=4, cache_dir="cache")
        >>> [len(batch) for batch in buffer]
        [4, 4, 2]

    Args:
        source: A Minari or LeRobot id; a Minari, LeRobot, RLDS or zarr folder; an hdf5 or npz file,
            or a folder, glob or list of them; or what the ``dumps`` of rbpipe or TorchRL wrote.
            A path may be one of fsspec's URLs, whose files are then copied to the cache.
        **options: Any keyword of ``ReplayBuffer`` but ``storage``, and these:

            - ``fields``: import only these keys, with the episode and its end flags.
            - ``episodes``: a list of the source's ids, or a function of length and return.
            - ``split``: the name of a split that the source defines.
            - ``images``: ``"source"`` decodes images when a batch is read. ``"jpeg"`` and ``"raw"``
              decode them once, and bring them to the ``(height, width)`` of ``resize``.
            - ``dtypes``: the types of columns, by key, applied on import.
            - ``cache_dir``: where imports are kept; ``~/.cache/rbpipe`` by default.
            - ``root``, ``download``: where ids are kept, and whether to fetch one.
            - ``keys``: array names by role, as in ``{"action": "u"}``.
            - ``alignment``: ``"previous_action"`` if a row has the action and reward that led to
              its observation; ``"final_observation"`` if each episode's last row is only that.
            - ``max_episode_steps``: a time limit that the source does not mark.
            - ``drop_unobserved``: drop the rows that did not terminate and whose next
              observation the source lacks.
            - ``ignore_jumps``: for hdf5 and npz, end no episode where a row's next observation
              is not the following row's observation.
            - ``ignore_terminals``: for hdf5 and npz, end no episode at a termination, as AntMaze
              needs. The file's ``terminated`` and ``done`` arrays go under ``info``.
    """
    dataset, keywords = _open(source, options)
    return _by_epochs(dataset.storage, keywords)


def split_dataset(
    source: SourceName, val_fraction: float, *, split_seed: int = 0, **options: Any
) -> tuple[ReplayBuffer, ReplayBuffer]:
    """A training and a validation buffer, the second with ``val_fraction`` of the episodes.

    ``split_seed`` alone says which, and no row is copied. Each side gets at least one. A slice
    sampler's ``traj_key`` and ``end_key`` say where they end. ``source`` and ``options`` are as for
    ``load_dataset``.

    Example:
        >>> import numpy as np
        >>> from rbpipe import split_dataset
        >>> x = np.arange(51.0)
        >>> np.savez("steps.npz", observations=x[:-1], next_observations=x[1:], actions=np.ones(50),
        ...          rewards=np.ones(50), terminals=np.zeros(50), timeouts=x[1:] % 5 == 0)
        >>> train, val = split_dataset("steps.npz", val_fraction=0.2, cache_dir="cache")
        >>> len(train), len(val)
        (40, 10)
    """
    fraction = amount("val_fraction", val_fraction, most=1)
    if fraction in (0, 1):
        raise ValueError(f"val_fraction must lie between 0 and 1, not at {val_fraction!r}.")
    seed = count("split_seed", split_seed, 0, 2**63)
    dataset, keywords = _open(source, options)
    sampler = keywords.get("sampler")
    takes_slices = isinstance(sampler, SliceSampler | PrioritizedSliceSampler)
    train, val = dataset.split(fraction, seed, copy.deepcopy(sampler) if takes_slices else None)
    val_keywords = keywords | {"sampler": copy.deepcopy(sampler)}
    return _by_epochs(train, keywords), _by_epochs(val, val_keywords)


class MinariExperienceReplay(ReplayBuffer):
    """A Minari dataset under TorchRL's name. As there, it samples with replacement by default.

    ``options`` are as for ``load_dataset``.

    Example:
        >>> import rbpipe
        >>> played = rbpipe.ReplayBuffer(storage=rbpipe.LazyTensorStorage(100))
        >>> steps = rbpipe.GymCollector("CartPole-v1", warmup_steps=100).collect(played, 100)
        >>> folder = rbpipe.export_minari(played, "mine/random-v0", root=".")
        >>> buffer = rbpipe.MinariExperienceReplay("mine/random-v0", 32, root=".", cache_dir="tmp")
        >>> len(buffer), buffer.sample()["observation"].shape
        (100, torch.Size([32, 4]))
    """

    def __init__(self, dataset_id: str, batch_size: int | None = None, **options: Any) -> None:
        dataset, keywords = _open(dataset_id, options | {"batch_size": batch_size})
        super().__init__(storage=dataset.storage, **keywords)
        _fit_stages(self, keywords)


def _open(source: SourceName, options: dict[str, Any]) -> tuple[Dataset, dict[str, Any]]:
    """The dataset, and those of ``options`` that are left for its buffer."""
    known = _DATASET_OPTIONS | _BUFFER_OPTIONS
    if unknown := options.keys() - known:  # found now, and not after a long import
        raise TypeError(
            f"A dataset takes no {', '.join(sorted(unknown))}. "
            f"Its options are: {', '.join(sorted(known))}."
        )
    dataset = Dataset(source, **{name: options[name] for name in options.keys() & _DATASET_OPTIONS})
    for note in dataset.notes:
        warnings.warn(f"{printable(clipped(str(source)))}: {note}", stacklevel=3)
    return dataset, {name: options[name] for name in options.keys() - _DATASET_OPTIONS}


def _by_epochs(storage: DatasetStorage, keywords: dict[str, Any]) -> ReplayBuffer:
    if keywords.get("sampler") is None:
        keywords = keywords | {"sampler": SamplerWithoutReplacement()}
    buffer = ReplayBuffer(storage=storage, **keywords)
    _fit_stages(buffer, keywords)
    return buffer


def _fit_stages(buffer: ReplayBuffer, keywords: dict[str, Any]) -> None:
    for stage in as_stages(keywords.get("transform")):
        if isinstance(stage.fn, Normalize) and stage.fn.stats is None:
            stage.fn.fit(buffer)
