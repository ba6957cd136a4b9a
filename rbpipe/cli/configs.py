"""The YAML of a config: `1e6` is an integer, and a repeated key is an error."""

import re
from decimal import Decimal
from typing import Any

import jsonargparse
import yaml

_FLOAT, _TIMESTAMP = "tag:yaml.org,2002:float", "tag:yaml.org,2002:timestamp"
_EXPONENT_FORM = re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$")
# Not 1e0, since to Lightning 1 is one batch and 1.0 is all of them.
_COUNT = re.compile(r"\d+(\.\d*)?[eE]\+?0?[1-9]\d?")


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """The keys are checked as written, before `<<` merges others in."""
        mapping = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in mapping.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise yaml.YAMLError(
                    f"The key {name!r} is on line {lines[name]} and again on line {line}. Keep one."
                )
            lines[name] = line
        return mapping

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        return _as_count(node.value) or self.construct_yaml_float(node)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(node.value)


# As jsonargparse reads them, 3e-4 is a number and a date is text.
_Loader.add_implicit_resolver(_FLOAT, _EXPONENT_FORM, list("-+0123456789"))
_Loader.add_constructor(_FLOAT, _Loader.construct_number)
_Loader.add_constructor(_TIMESTAMP, _Loader.construct_text)


def load_config(text: str) -> Any:
    # jsonargparse's loader knows that a value such as "{epoch}" is text, and limits aliases.
    if isinstance(jsonargparse.get_loader("yaml")(text), str):
        return text
    return yaml.load(text, _Loader)


def spell_out_count(argument: str) -> str:
    """`--size=1e6` or a lone `1e6` in digits. jsonargparse shows no loader an option's number."""
    value = argument.partition("=")[2] if argument.startswith("--") else argument
    count = _as_count(value)
    return f"{argument.removesuffix(value)}{count}" if count else argument


def _as_count(text: str) -> int | None:
    # An integer is accepted wherever a float is, but not the other way round.
    if _COUNT.fullmatch(text) and (number := Decimal(text)) == int(number):
        return int(number)
    return None
