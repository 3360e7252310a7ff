"""Reads values from YAML nodes, with errors that give the line.

Nodes keep every value as it was typed. A loader would read sequence 010 as 8 and a class named
"no" as False, and would let a repeated key pass.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any, TypeVar

import yaml

from dpengine.errors import UsageError

MAX_VALUES = 100_000
MAX_DEPTH = 50

Key = TypeVar("Key")
Value = TypeVar("Value")

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Loader(yaml.SafeLoader):
    def peek(self, index: int = 0) -> str:
        """Reads tabs and no-break spaces as spaces. PyYAML refuses them, even after a colon."""
        character = str(self.buffer[self.pointer + index])
        return " " if character in "\t\xa0" else character


def compose(document: bytes) -> yaml.Node:
    try:
        root: yaml.Node | None = yaml.compose(document, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        reason = " ".join(str(error).split()).replace('in "<byte string>", ', "at ")
        hint = ". Some lines start with a tab: indent with spaces." * (b"\n\t" in document)
        raise UsageError(f"it is not valid YAML in UTF-8: {reason}{hint}") from None
    if root is None:
        raise UsageError("it is empty.")
    _check_size(root)
    return root


def mapping(
    node: yaml.Node, read_key: Callable[[Any], Key], read_value: Callable[[Any], Value]
) -> dict[Key, Value]:
    """A mapping's own entries win over those that its merge keys (`<<`) bring."""
    if not isinstance(node, yaml.MappingNode):
        raise expected("lines of `key: value`", node)
    own: dict[Key, Value] = {}
    merged: dict[Key, Value] = {}
    for key, value_node in node.value:
        if key.tag.endswith(":merge"):
            for part in items(value_node):
                for name, value in mapping(part, read_key, read_value).items():
                    merged.setdefault(name, value)
        elif own.setdefault(read_key(key), value := read_value(value_node)) != value:
            raise expected("each key only once", key)
    return merged | own


def items(node: yaml.Node) -> list[yaml.Node]:
    """The values of a list and of the lists in it. A single value counts as a list of one."""
    if isinstance(node, yaml.SequenceNode):
        return [item for child in node.value for item in items(child)]
    return [] if is_null(node) else [node]


def is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null") or node.value == "None"


def text(node: yaml.Node, longest: int = 1000) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise expected("a single value", node)
    value = re.sub(r"[\t\n]", " ", node.value.strip())
    if not 0 < len(value) <= longest or {"Cc", "Cs"} & set(map(unicodedata.category, value)):
        raise expected(f"1 to {longest} characters, without control codes", node)
    return value


def integer(node: yaml.Node) -> int:
    if not (match := re.fullmatch(r"([-+]?\d{1,9})(\.0*)?", text(node))):
        raise expected("a whole number", node)
    return int(match[1])


def truth(node: yaml.Node) -> bool:
    if (word := text(node).lower()) not in _TRUTHS:
        raise expected("True or False", node)
    return _TRUTHS[word]


def expected(what: str, node: yaml.Node) -> UsageError:
    found = f" ({node.value[:40]!r})" if isinstance(node, yaml.ScalarNode) else ""
    return UsageError(f"on line {node.start_mark.line + 1}{found}, expected {what}.")


def _check_size(root: yaml.Node) -> None:
    """Aliases let a small file hold loops and vast trees."""
    level, count = [root], 0
    for _ in range(MAX_DEPTH):
        level = list(islice(chain.from_iterable(map(_children, level)), MAX_VALUES + 1 - count))
        count += len(level)
    if level or count > MAX_VALUES:
        raise UsageError(
            f"with its aliases expanded, it has over {MAX_VALUES:,} values or {MAX_DEPTH} levels."
        )


def _children(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()
