"""A buffer's episodes as a Minari dataset."""

import inspect
import os
import string
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rbpipe import ReplayBuffer
from rbpipe.arguments import Key, listed, spell
from rbpipe.datasets.minari_ids import is_minari_id, minari_root, root_folder
from rbpipe.datasets.readers.common import Notes, progress
from rbpipe.datasets.readers.options import OBSERVED, REWARD_KEYS
from rbpipe.datasets.stored import StoredRows
from rbpipe.internals import NUMPY_DTYPES, Field, nested, on_host

_LONGEST_TEXT = 1 << 16
_NO_LAST = "Rows have no next observation at an episode's end, so it repeats its last."


def export_minari(
    buffer: ReplayBuffer,
    dataset_id: str,
    *,
    root: str | os.PathLike[str] | None = None,
    **metadata: Any,
) -> Path:
    """Write the rows held as a new Minari dataset, whole or not at all, and return its folder.

    Fields that Minari has no place for become infos. Images are kept without loss.

    Example:
        >>> import minari
        >>> from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer, export_minari
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100))
        >>> steps = GymCollector("CartPole-v1", warmup_steps=100).collect(buffer, 100)
        >>> folder = export_minari(buffer, "mine/random-v0", root="datasets")
        >>> minari.MinariDataset(folder / "data").total_steps
        100

    Args:
        buffer: A dataset, or a buffer with ``observation`` and ``action``.
        dataset_id: Such as ``"mine/pendulum-v0"``.
        root: Where Minari keeps its datasets, if not in its usual place.
        **metadata: For Minari's ``create_dataset_from_buffers``: ``env``, ``author`` and so on.
            Without ``env``, the spaces follow from the fields.
    """
    import minari

    if not (isinstance(dataset_id, str) and is_minari_id(dataset_id)):
        raise ValueError(f"A Minari id looks like 'mine/pendulum-v0', and not like {dataset_id!r}.")
    folder, notes = (root := root_folder(root)) / dataset_id, Notes()
    if folder.exists():
        raise FileExistsError(f"{folder} exists. Raise the id's version, or delete that dataset.")
    episodes = _Episodes(StoredRows(buffer, "export_minari"), notes)
    if metadata.get("data_format") in ("arrow", "parquet"):
        episodes.check_for_arrow()
    options: dict[str, Any] = ({} if "env" in metadata else episodes.spaces()) | metadata
    # Minari 0.5.3 is the last for NumPy 1.
    if "jpeg_encoding" in inspect.signature(minari.create_dataset_from_buffers).parameters:
        options.setdefault("jpeg_encoding", False)
    else:
        episodes.check_for_forced_jpeg()
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=root) as staging:
        each = (minari.data_collector.EpisodeBuffer(**own) for own in episodes.each(folder))
        with minari_root(staging), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`\w+` is set to None|env_spec is None")
            minari.create_dataset_from_buffers(dataset_id, each, **options)
        # The outermost folder that is new, since a new namespace has files of its own.
        new = next(part for part in [*reversed(folder.parents), folder] if not part.exists())
        Path(staging, new.relative_to(root)).rename(new)
    for sentence in notes.sentences():
        warnings.warn(f"{dataset_id}: {sentence}", stacklevel=2)
    return folder


class _Episodes:
    def __init__(self, rows: StoredRows, notes: Notes) -> None:
        self._rows, self._notes, fields = rows, notes, rows.schema.fields
        if lacking := [name for name in ("observation", "action") if not self._under(name)]:
            raise ValueError(f"Minari needs {' and '.join(map(repr, lacking))} in each row.")
        if unfit := [spell(key) for key, field in fields.items() if field.binary]:
            raise TypeError(f"Minari has no place for bytes, as in {listed(unfit)}.")
        if unfit := [spell(key) for key, field in fields.items() if field.ragged]:
            raise TypeError(f"Minari has no place for ragged rows, as in {listed(unfit)}.")
        self._reward = next((key for key in REWARD_KEYS if key in fields), None)
        # A twin is exported as its field's last entry. Minari has no such entry for actions.
        paired = fields.keys() - {*rows.rule.ends, *self._under("action")}
        twins = {("next", *key) for key in paired}
        known = {self._reward, ("episode",), *rows.rule.ends, *twins}
        self._infos = [
            k for k in fields if k not in known and k[0] not in ("observation", "action")
        ]
        if self._reward is None:
            notes.add("The rows have no rewards, so each is 0.")

    def _under(self, name: str) -> list[Key]:
        return [key for key in self._rows.schema.fields if key[:1] == (name,)]

    def check_for_arrow(self) -> None:
        fields = self._rows.schema.fields
        unfit = [key for key in self._infos if fields[key].text or ("next", *key) not in fields]
        if unfit:
            raise ValueError(
                "In arrow and parquet, Minari's infos are numbers with an entry for each "
                f"observation, unlike {listed(list(map(spell, unfit)))}. Leave out data_format."
            )

    def check_for_forced_jpeg(self) -> None:
        arrays = (field for field in self._rows.schema.fields.values() if field.shape)
        if unfit := [spell(field.key) for field in arrays if field.dtype is torch.uint8]:
            raise ValueError(
                f"This Minari saves uint8 as JPEG, which would change {listed(unfit)}. Install "
                "minari 0.5.4 or later, or store a wider type with dtypes=."
            )

    def spaces(self) -> dict[str, spaces.Space[Any]]:
        fields = self._rows.schema.fields
        return {
            f"{name}_space": _space(nested({key[1:]: fields[key] for key in self._under(name)}))
            for name in ("observation", "action")
        }

    def each(self, folder: Path) -> Iterator[dict[str, Any]]:
        for ids in progress(np.split(self._rows.ids, self._rows.starts[1:]), folder, " episodes"):
            terminated, truncated = self._flags(ids)
            if OBSERVED in self._rows.schema.fields and not self._read(OBSERVED, ids[-1:]).all():
                self._notes.add(_NO_LAST)
            rewards = self._read(self._reward, ids) if self._reward else np.zeros(len(ids))
            yield {
                "observations": nested(
                    {key[1:]: self._with_last(key, ids) for key in self._under("observation")}
                ),
                "actions": nested({key[1:]: self._read(key, ids) for key in self._under("action")}),
                "rewards": rewards[:, 0] if rewards.shape[1:] == (1,) else rewards,
                "terminations": terminated,
                "truncations": truncated,
                "infos": nested({_info_name(key): self._info(key, ids) for key in self._infos}),
            }

    def _read(self, key: Key, ids: np.ndarray) -> Any:
        return on_host(self._rows.read(key, ids))

    def _info(self, key: Key, ids: np.ndarray) -> np.ndarray:
        has_twin = ("next", *key) in self._rows.schema.fields
        return self._with_last(key, ids) if has_twin else self._read(key, ids)

    def _with_last(self, key: Key, ids: np.ndarray) -> np.ndarray:
        """Minari has one more observation than it has steps, and none twice."""
        values = self._read(key, ids)
        if ("next", *key) not in self._rows.schema.fields:
            self._notes.add(_NO_LAST)
            return np.concatenate([values, values[-1:]])
        following = self._read(("next", *key), ids)
        if not np.array_equal(values[1:], following[:-1], equal_nan=values.dtype.kind == "f"):
            raise ValueError(
                f"In the episode of row {ids[0]}, {spell(('next', *key))} is not always the "
                f"following row's {spell(key)}, so Minari cannot hold both. If several "
                "environments wrote these rows, use ndim=2; after a reset, call end_episodes()."
            )
        return np.concatenate([values, following[-1:]])

    def _flags(self, ids: np.ndarray) -> list[np.ndarray]:
        """An end whose cause the rows do not give counts as a truncation."""
        flags = {k[-1].removeprefix("next."): self._read(k, ids) != 0 for k in self._rows.rule.ends}
        flags = {name: own.reshape(len(ids), -1) for name, own in flags.items()}
        unset = np.zeros((len(ids), 1), bool)
        terminated, truncated = flags.pop("terminated", unset), flags.pop("truncated", unset)
        for other in flags.values():
            truncated = truncated | (other & ~terminated)
        return [own[:, 0] if own.shape[1] == 1 else own for own in (terminated, truncated)]


def _info_name(key: Key) -> Key:
    return key[1:] if key[0] == "info" and len(key) > 1 else key


def _space(node: Any) -> spaces.Space[Any]:
    if not isinstance(node, Field):
        return spaces.Dict({name: _space(member) for name, member in node.items()})
    if node.text:
        return spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    dtype = NUMPY_DTYPES.get(node.dtype, np.dtype(np.float32))
    limits = np.iinfo(dtype) if dtype.kind in "iu" else None
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(
        limits.min if limits else low, limits.max if limits else high, node.shape, dtype
    )
