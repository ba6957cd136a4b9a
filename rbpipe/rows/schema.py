"""What a row consists of, and the check that every write passes."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_non_tensor, is_tensorclass

from rbpipe.arguments import Key, KeyLike, as_key, listed, spell
from rbpipe.batch import BOOKKEEPING, Batch
from rbpipe.rows.convert import as_array, as_dtype, cast, dtype_name, take_rows
from rbpipe.rows.ragged import PADDED, UNTYPED, Ragged, as_ragged, pad_key

MAX_DEPTH = 32
MAX_FIELDS = 4096
_SUGGESTIONS = 8
_ARRAYS, _NODES = (torch.Tensor, np.ndarray), (dict, TensorDict, Batch)

Shape: TypeAlias = tuple[int, ...]
Names: TypeAlias = tuple[str | None, ...]
# One entry a field, with the rows along the first axis: a tensor, or an object array of strings.
Columns: TypeAlias = dict[Key, Any]
_ROWS_IN_A_PIECE = 128


@dataclass(frozen=True)
class Field:
    """One leaf of a row. Text is strings, or if ``binary`` bytes, and is stored as int64 ids."""

    key: Key
    dtype: torch.dtype
    shape: Shape
    text: bool = False
    declared: bool = False
    binary: bool = False
    ragged: str = ""  # how a batch shows a first axis that varies. `shape` is that after it

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def from_bytes(self, raw: np.ndarray) -> torch.Tensor:
        """A new column, from ``[rows, nbytes]`` bytes."""
        column = torch.empty((len(raw), *self.shape), dtype=self.dtype, device="cpu")
        if column.numel():
            column.view(-1).view(torch.uint8).numpy().reshape(raw.shape)[:] = raw
        return column

    def describe(self) -> str:
        kind = "bytes" if self.binary else "str" if self.text else dtype_name(self.dtype)
        return f"{kind}[{', '.join(['ragged'] * bool(self.ragged) + list(map(str, self.shape)))}]"


def is_record(value: Any) -> bool:
    """Whether it is a namedtuple or a dataclass."""
    if isinstance(value, tuple):
        return hasattr(value, "_fields")
    return dataclasses.is_dataclass(type(value)) and not is_tensorclass(value)


def is_one_array(value: Any) -> bool:
    """Whether it is a tuple of like items, which stack."""
    try:
        return isinstance(value, tuple) and bool(as_array((), value))
    except TypeError:
        return False


def _named(value: Any) -> dict[str, Any]:
    if not isinstance(value, tuple):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested


def _kind(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor | Ragged):
        return "numbers"
    return "bytes" if isinstance(leaf.flat[0], bytes) else "strings"


class Leaves:
    """A write taken apart: its leaves, and the batch size of each TensorDict in it."""

    def __init__(self, data: Any, ragged: Collection[Key] = (), dims: int = 0) -> None:
        """``ragged`` names fields or nodes, whose rows are counted along ``dims`` axes."""
        self._ragged = {each for key in ragged for each in spellings(key)} if ragged else ()
        self._dims = dims
        self.leaves: dict[Key, tuple[Any, torch.dtype | None]] = {}
        self.nodes: dict[Key, Shape | None] = {}
        self.names: dict[Key, Names] = {}
        if isinstance(data, tuple) and is_record(data):
            data = _named(data)
        if isinstance(data, tuple):
            raise TypeError(
                "A tuple could be several rows or the fields of one. Pass a list of rows, or a "
                "dict of fields."
            )
        self._walk((), data)
        if not self.leaves:
            raise ValueError("A row needs at least one field, and this write has none.")

    @classmethod
    def pick(cls, batch: Any, keys: list[Key], ragged: Collection[Key] = (), dims: int = 0) -> Self:
        """Only these fields of a batch, whatever else it carries."""
        picked: dict[str, Any] = {}
        for key in keys:
            source, target = batch, picked
            try:
                for name in key[:-1]:
                    source, target = source[name], target.setdefault(name, {})
                target[key[-1]] = source[key[-1]]
                if key in ragged and (mask := source.get(pad_key(key)[-1], None)) is not None:
                    target[pad_key(key)[-1]] = mask
                elif key in ragged and isinstance(batch, Batch) and _is_dense(source[key[-1]]):
                    raise ValueError(
                        f"The batch has lost {spell(pad_key(key))}, so the padding of {spell(key)} "
                        "would be stored as values. Keep that mask."
                    )
            except KeyError:
                raise ValueError(f"The batch has no {spell(key)} to write back.") from None
        return cls(picked, ragged, dims)

    def _walk(self, key: Key, value: Any) -> None:
        if len(key) > MAX_DEPTH:
            raise ValueError(f"Rows may be nested {MAX_DEPTH} deep, and {key[0]!r} goes deeper.")
        if len(self.leaves) >= MAX_FIELDS or len(self.nodes) > MAX_FIELDS * MAX_DEPTH:
            raise ValueError(f"A row may have {MAX_FIELDS} fields. Stack some into one tensor.")
        if isinstance(value, _ARRAYS) or (type(value) not in _NODES and is_non_tensor(value)):
            self.leaves[key] = as_array(key, value)
            return
        if not isinstance(value, Mapping):
            if is_tensorclass(value):
                value = value.to_tensordict(retain_none=False)
            elif (isinstance(value, tuple) or is_record(value)) and not is_one_array(value):
                value = _named(value)
            else:
                self.leaves[key] = as_array(key, value)
                return
        self.nodes[key] = None
        if isinstance(value, TensorDictBase):
            self.nodes[key] = tuple(value.batch_size)
            if value._has_names():  # noqa: SLF001
                self.names[key] = tuple(value.names)
        sampled = not key and isinstance(value, Batch)
        for name, child in value.items():
            if not isinstance(name, str):
                raise TypeError(f"Keys must be strings, and {spell(key)} has the key {name!r}.")
            if self._ragged and self._takes_as_ragged((*key, name), child, value):
                continue
            if not (sampled and name in BOOKKEEPING):
                self._walk((*key, name), child)

    def _takes_as_ragged(self, key: Key, value: Any, node: Any) -> bool:
        """A padded field's mask is no field. It says which items to keep."""
        masked = (*key[:-1], key[-1].removesuffix("_is_pad"))
        if not any(masked[:end] in self._ragged for end in range(1, len(key) + 1)):
            return False
        if masked != key and masked[-1] in node.keys():  # noqa: SIM118
            return True
        if isinstance(value, Mapping) and not is_non_tensor(value):
            return False
        self.leaves[key] = as_ragged(key, value, self._dims, node.get(pad_key(key)[-1], None))
        return True

    def leading(self, dims: int) -> Shape:
        """The first ``dims`` sizes, which count rows and so must be the same for every leaf."""
        first_key, (first, _) = next(iter(self.leaves.items()))
        sizes = tuple(first.shape[:dims])
        for key, (leaf, _) in self.leaves.items():
            if len(shape := tuple(leaf.shape)) < dims:
                axes = "[rows]" if dims == 1 else "[streams, time]"
                raise ValueError(
                    f"{spell(key)} has shape {list(leaf.shape)}, but in this write every field "
                    f"must begin with {axes}. Write one row with add(), and to one stream with "
                    "stream=."
                )
            if shape[:dims] != sizes:
                raise ValueError(
                    f"{spell(key)} begins with {list(leaf.shape[:dims])} but {spell(first_key)} "
                    f"with {list(sizes)}. Every field needs the same number of rows."
                )
        return sizes


class Schema:
    """The fields of a row, and the batch size within one row of each level of nesting."""

    def __init__(
        self,
        fields: Iterable[Field],
        nodes: Mapping[Key, Shape],
        names: Mapping[Key, Names] | None = None,
    ) -> None:
        self.fields = {field.key: field for field in fields}
        self.nodes = dict(nodes)
        self.names = dict(names or {})  # of those batch dimensions, where a level has any
        self.bare = () in self.fields
        self.ragged = [key for key, field in self.fields.items() if field.ragged]

    @classmethod
    def infer(cls, rows: Leaves, dims: int, dtypes: Mapping[Key, torch.dtype]) -> Self:
        for name in BOOKKEEPING:
            if (name,) in rows.leaves or (name,) in rows.nodes:
                raise ValueError(
                    f"The row has a field {name!r}, and batches use that name for their own "
                    f"bookkeeping. Rename yours, or leave it out: rows.exclude({name!r})."
                )
        declared = {find(key, rows.leaves, "dtypes"): dtype for key, dtype in dtypes.items()}
        fields = []
        for key, (leaf, dtype) in rows.leaves.items():
            if dtype is None and key in declared:
                raise ValueError(f"{spell(key)} holds strings. Leave it out of dtypes.")
            column = declared.get(key, dtype or torch.int64)
            if column is UNTYPED:
                raise ValueError(
                    f"The first write has only empty lists for {spell(key)}, which do not show its "
                    f"type. Give the buffer dtypes={{{spell(key)}: ...}}, or write empty tensors."
                )
            shape, binary = tuple(leaf.shape[dims:]), _kind(leaf) == "bytes"
            field = Field(key, column, shape, not dtype, key in declared, binary)
            if isinstance(leaf, Ragged):
                field = dataclasses.replace(field, shape=tuple(leaf.items.shape[1:]), ragged=PADDED)
            fields.append(field)
        nodes: dict[Key, Shape] = {}
        for key, size in rows.nodes.items():
            nodes[key] = nodes.get(key[:-1], ()) if size is None else size[dims:]
        names = {key: each[dims:] for key, each in rows.names.items() if any(each[dims:])}
        return cls(fields, nodes, names)

    def conform(self, rows: Leaves, lead: Shape, keys: Iterable[Key] | None = None) -> Columns:
        """The write's leaves in their columns' types, contiguous, with ``lead`` flattened."""
        if keys is None:
            keys = self.fields
            if rows.leaves.keys() != self.fields.keys():
                raise self._mismatch(rows)
        size, columns = math.prod(lead), {}
        for key in keys:
            field, (leaf, dtype) = self.fields[key], rows.leaves[key]
            if field.ragged:
                columns[key] = _ragged_column(field, leaf, lead)
                continue
            if leaf.shape != lead + field.shape:
                raise ValueError(
                    f"{spell(key)} has shape {list(leaf.shape)}, but this write needs "
                    f"{list(lead + field.shape)}: a row of it is {field.describe()}. Reshape it, "
                    "or write several rows with extend(). If its first axis varies, name it in "
                    "the storage's ragged=; for rows of any shape, use ListStorage."
                )
            if field.text != (dtype is None) or (
                field.text and field.binary != (_kind(leaf) == "bytes")
            ):
                raise TypeError(
                    f"{spell(key)} holds {_kind(leaf)}, but its column is "
                    f"{field.describe()}. Write the same kind of value as in the first row."
                )
            if not field.text:
                leaf = cast(key, leaf, field.dtype, field.declared).contiguous()
            columns[key] = leaf if len(lead) == 1 else leaf.reshape((size, *field.shape))
        return columns

    def stack(self, rows: Iterable[Any]) -> Columns:
        """Like ``conform``, for rows that come one by one."""
        # In pieces, or so many live objects would set off the collector, which stops all threads.
        each, pieces = (self.conform(Leaves(row, self.ragged), ()) for row in rows), []
        while piece := list(itertools.islice(each, _ROWS_IN_A_PIECE)):
            pieces.append(self._joined(piece))
        return pieces[0] if len(pieces) == 1 else self._joined(pieces)

    def _joined(self, each: list[Columns]) -> Columns:
        columns = {}
        for key, field in self.fields.items():
            join: Any = (
                Ragged.joined if field.ragged else np.concatenate if field.text else torch.cat
            )
            columns[key] = join([row[key] for row in each])
        return columns

    def _mismatch(self, rows: Leaves) -> ValueError:
        missing = [spell(key) for key in self.fields if key not in rows.leaves]
        extra = [spell(key) for key in rows.leaves if key not in self.fields]
        faults = [f"lacks {listed(missing)}"] if missing else []
        faults += [f"has the extra {listed(extra)}"] if extra else []
        return ValueError(
            f"This write {' and '.join(faults)}. The first write fixed the buffer's fields: "
            "give every row the same keys."
        )

    def batch_dims(self, node: Key) -> Shape:
        """Within a row. A level that is not stored has those of the one above it."""
        while node and node not in self.nodes:
            node = node[:-1]
        return self.nodes.get(node, ())

    def field(self, key: KeyLike, wanted_by: str) -> Field:
        return self.fields[find(as_key(key), self.fields, wanted_by)]

    def fields_under(self, keys: KeyLike | Sequence[KeyLike], wanted_by: str) -> list[Key]:
        """The fields at or below one key, or a list of keys."""
        names = [keys] if isinstance(keys, str | tuple) else keys
        known = self.fields | self.nodes
        wanted = {find(as_key(name), known, wanted_by) for name in names}
        return [key for key in self.fields if any(key[:n] in wanted for n in range(len(key) + 1))]

    def differences(self, other: "Schema") -> list[str]:
        def describe(schema: Schema, key: Key) -> str:
            return schema.fields[key].describe() if key in schema.fields else "absent"

        return [
            f"{spell(key)} is {describe(self, key)} here and {describe(other, key)} there"
            for key in self.fields | other.fields
            if describe(self, key) != describe(other, key)
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "fields": [
                {
                    "key": list(field.key),
                    "dtype": dtype_name(field.dtype),
                    "shape": list(field.shape),
                    "text": field.text,
                    "declared": field.declared,
                    "binary": field.binary,
                    "ragged": field.ragged,
                }
                for field in self.fields.values()
            ],
            "nodes": [[list(key), list(size)] for key, size in self.nodes.items()],
            "names": [[list(key), list(names)] for key, names in self.names.items()],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        fields = (
            Field(
                tuple(f["key"]),
                as_dtype(f["dtype"]),
                tuple(f["shape"]),
                *(f["text"], f["declared"], f["binary"], f["ragged"]),
            )
            for f in data["fields"]
        )
        nodes = {tuple(key): tuple(size) for key, size in data["nodes"]}
        return cls(fields, nodes, {tuple(key): tuple(each) for key, each in data["names"]})


def some_rows(columns: Columns, rows: np.ndarray) -> Columns:
    def picked(column: Any) -> Any:
        if isinstance(column, torch.Tensor):
            return take_rows(column, rows)
        return [column[row] for row in rows.tolist()] if isinstance(column, list) else column[rows]

    return {key: picked(column) for key, column in columns.items()}


def _ragged_column(field: Field, leaf: Ragged, lead: Shape) -> Ragged:
    if not len(leaf.items):
        leaf = dataclasses.replace(leaf, items=torch.empty((0, *field.shape), dtype=field.dtype))
    if leaf.shape != lead or leaf.items.shape[1:] != field.shape:
        raise ValueError(
            f"{spell(field.key)} has {list(leaf.shape)} rows of items shaped "
            f"{list(leaf.items.shape[1:])}, but this write needs {list(lead)} rows of "
            f"{field.describe()}."
        )
    return leaf.cast(field.key, field.dtype, field.declared)


def spellings(key: Key) -> tuple[Key, Key]:
    """``key`` itself, and its reading as a dotted path, the way YAML spells keys."""
    return key, tuple(".".join(key).split("."))


def lookup(key: Key, known: Mapping[Key, Any]) -> Key | None:
    return next((spelling for spelling in spellings(key) if spelling in known), None)


def find(key: Key, known: Mapping[Key, Any], wanted_by: str) -> Key:
    found = lookup(key, known)
    if found is not None:
        return found
    fault = f"{wanted_by} names the field {spell(key)}, which the rows do not have."
    if len(key) > 1 and all((name,) in known for name in key):
        raise ValueError(f"{fault} A tuple is one nested key; for several keys, pass a list.")
    namesakes = [spell(other) for other in known if other[-1:] == key[-1:]]
    alike = difflib.get_close_matches(spell(key), list(map(spell, known)), _SUGGESTIONS, cutoff=0)
    closest = list(dict.fromkeys(namesakes + alike))[:_SUGGESTIONS]
    others = f" and {len(known) - len(closest)} more" * (len(known) > len(closest))
    raise ValueError(
        f"{fault} Write it with every row, or name one of: {', '.join(closest)}{others}."
    )


def nested(leaves: Mapping[Key, Any]) -> Any:
    """Leaves by key as nested dicts; or, for a bare row, the leaf itself."""
    if () in leaves:
        return leaves[()]
    tree: dict[str, Any] = {}
    for key, leaf in leaves.items():
        branch = tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = leaf
    return tree


def declared_dtypes(dtypes: Mapping[Any, Any] | None) -> dict[Key, torch.dtype]:
    return {(as_key(key) if key != () else ()): as_dtype(to) for key, to in (dtypes or {}).items()}
