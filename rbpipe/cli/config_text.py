"""Reads configs and options as people write them."""

import re
from decimal import Decimal
from typing import Any

import jsonargparse
import yaml

_EXPONENT_FORM = re.compile(r"\d+(\.\d*)?[eE]\+?0?[1-9]\d?")
_MISPLACED_NO_BREAK_SPACE = re.compile(r"^[ -]*([\w.]+:)?\N{NO-BREAK SPACE}", re.MULTILINE)


def load_config(text: str) -> Any:
    """YAML in which `1e6` is an integer and a repeated key is an error."""
    # From the end, so that the positions of earlier values stay right.
    for node in reversed(_checked_scalars(_compose(text), set())):
        if node.style is None and _spell_out(node.value) != node.value:
            end = node.end_mark.index
            text = text[: end - len(node.value)] + _spell_out(node.value) + text[end:]
    return jsonargparse.get_loader("yaml")(text)


def spell_out_option(argument: str) -> str:
    """Turns `--size=1e6` into `--size=1000000`, and a lone `1e6` likewise."""
    if not argument.startswith("--"):  # a value, which may be a path such as runs/steps=1e6
        return _spell_out(argument)
    name, equals, value = argument.partition("=")
    return name + equals + _spell_out(value)


def _compose(text: str) -> yaml.Node | None:
    try:
        return yaml.compose(text)
    except yaml.YAMLError as error:
        # YAML takes this invisible character for a letter, and then blames another line.
        if found := _MISPLACED_NO_BREAK_SPACE.search(text):
            line = text.count("\n", 0, found.end()) + 1
            raise yaml.YAMLError(
                f"Line {line} has a no-break space, as text copied from a web page may. "
                "Replace it with a plain space."
            ) from error
        raise


def _spell_out(text: str) -> str:
    # An integer is accepted wherever a float is, but not the other way round.
    if _EXPONENT_FORM.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text


def _checked_scalars(node: yaml.Node | None, visited: set[int]) -> list[yaml.ScalarNode]:
    if node is None or id(node) in visited:  # An alias leads to a node a second time.
        return []
    visited.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        return [node]
    children = node.value
    if isinstance(node, yaml.MappingNode):
        _check_keys(node)
        children = [value for _, value in node.value]
    return [scalar for child in children for scalar in _checked_scalars(child, visited)]


def _check_keys(mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, value in mapping.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines:
            raise yaml.YAMLError(
                f"The key {name!r} is on line {lines[name]} and again on line {line}. Keep one."
            )
        if name == "class_path" and value.tag.endswith(":null"):
            raise yaml.YAMLError(f"The class_path on line {line} is empty. Name a class there.")
        lines[name] = line
