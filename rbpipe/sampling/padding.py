"""A batch's ragged fields: padded, with a mask beside each, or jagged."""

from collections.abc import Mapping
from typing import Any

from rbpipe.arguments import Key, spell
from rbpipe.ragged import JAGGED, PADDED, as_jagged, pad_key
from rbpipe.sampling.taps import Tap
from rbpipe.schema import Schema


class RaggedOutputs:
    def __init__(self, schema: Schema, taps: Mapping[Key, Tap], has_lines: bool) -> None:
        keys, forms = list(taps), [tap.like.ragged if tap.like else "" for tap in taps.values()]
        self._padded = [number for number, form in enumerate(forms) if form == PADDED]
        self._jagged = [number for number, form in enumerate(forms) if form == JAGGED]
        self.added = [pad_key(keys[number]) for number in self._padded]
        for key in (keys[number] for number in self._padded + self._jagged):
            if schema.batch_dims(key[:-1]) or pad_key(key) in taps:
                raise ValueError(
                    f"{spell(key)} is ragged, so its node can have neither batch dimensions of its "
                    f"own nor a field {pad_key(key)[-1]!r}."
                )
        if self._jagged and has_lines:
            raise ValueError(
                "A jagged tensor has one axis of rows, and a batch of groups or of slices by time "
                "has two. Leave out Jagged, and use the mask."
            )

    def apply(self, fields: list[Any]) -> None:
        for number in self._padded:
            fields[number], is_pad = fields[number].padded()
            fields.append(is_pad)
        if self._jagged:
            tensors = as_jagged([fields[number] for number in self._jagged], {})
            for number, tensor in zip(self._jagged, tensors, strict=True):
                fields[number] = tensor
