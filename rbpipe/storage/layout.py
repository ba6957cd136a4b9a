"""A table's description: which fields its records hold, where, and which by a handle."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from rbpipe.arguments import Key, spell
from rbpipe.rows.episodes import EpisodeRule
from rbpipe.rows.schema import Schema
from rbpipe.storage.columns.column import Kept
from rbpipe.storage.timeline import Geometry

COMPRESSED, BYTES, RAGGED = "compressed", "bytes", "ragged"


def describe(
    geometry: Geometry,
    schema: Schema,
    twins: list[Key],
    rule: EpisodeRule,
    apart: Sequence[Kept] | None = None,
    is_unordered: bool = False,
) -> Any:
    """The plain data that a table is opened from."""
    apart = kept_apart(schema, [], rule) if apart is None else apart
    return {
        "geometry": list(geometry),
        "schema": schema.to_json(),
        "twins": [list(key) for key in twins],
        "rule": rule.to_json(),
        "apart": [kept.to_json() for kept in apart],
        "loose": is_unordered,
    }


def kept_apart(schema: Schema, compress: Sequence[Key], rule: EpisodeRule) -> list[Kept]:
    """A column for each field to compress, together with its twin; and for each of bytes."""
    fields, groups = schema.fields, {}
    for node in compress:
        found = [key for key in schema.fields_under(node, "compress") if not fields[key].text]
        if not any(fields[key].nbytes for key in found):
            raise ValueError(
                f"compress names {spell(node)}, which holds no numbers. Strings are stored once "
                "each, and bytes as they are: leave them out."
            )
        if ragged := [key for key in found if fields[key].ragged]:
            raise ValueError(f"{spell(ragged[0])} is ragged, so it cannot also be compressed.")
        for key in found:
            own = key[1:] if key[0] == "next" else key
            pair = [each for each in (own, ("next", *own)) if each in fields]
            group = [each for each in pair if fields[each].describe() == fields[key].describe()]
            groups[group[0]] = group
    apart = [Kept(COMPRESSED, group) for key, group in groups.items() if fields[key].nbytes]
    apart += [Kept(BYTES, [key]) for key, field in fields.items() if field.binary]
    apart += [Kept(RAGGED, [key]) for key in schema.ragged]
    if empty := [key for key in schema.ragged if not fields[key].nbytes]:
        raise ValueError(f"{spell(empty[0])} is ragged, and its items are empty. Leave it out.")
    for key in rule.keys:
        if any(key in kept.keys for kept in apart):
            raise ValueError(
                f"{spell(key)} says where episodes end, so it can be neither compressed, ragged "
                "nor of bytes. Name only large fields in compress=, and give ids as numbers or "
                "strings."
            )
    return apart


def as_stored(schema: Schema, apart: Iterable[Kept]) -> Schema:
    """The fields as records hold them."""
    fields = dict(schema.fields)
    for key in (key for kept in apart for key in kept.keys if not fields[key].text):
        fields[key] = replace(fields[key], dtype=torch.int64, shape=(), ragged="")
    return Schema(fields.values(), schema.nodes, schema.names)


def record_layout(schema: Schema, left_out: Iterable[Key] = ()) -> tuple[dict[Key, int], int]:
    """Each stored field's offset, and a record's width. Small fields share the first lines."""
    offsets, width, left_out = {}, 0, set(left_out)
    for field in sorted(schema.fields.values(), key=lambda field: (field.nbytes, field.key)):
        if field.key not in left_out:
            offsets[field.key] = width
            width += field.nbytes
    return offsets, width


def under_next(keys: Iterable[Key]) -> list[Key]:
    return [("next", *key) for key in keys]
