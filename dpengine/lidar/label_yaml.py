"""Reads and validates a label map in the YAML layout of the official SemanticKITTI tool."""

import colorsys
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import yaml

from dpengine.errors import UsageError

MAX_BYTES = 100_000
MAX_CLASSES = 256

_SPLITS = {"train": "train", "valid": "val", "val": "val", "test": "test"}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

T = TypeVar("T")


def read_label_yaml(path: Path) -> dict[str, Any]:
    """The fields of a `LabelMap`."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise UsageError(f"it is larger than the limit of {MAX_BYTES:,} bytes.")
        # Nodes keep every value as it was typed. A loader would read sequence 010 as 8 and a
        # class named "no" as False, and would let a repeated key pass.
        sections = _entries(yaml.compose(text, yaml.SafeLoader), _text)
        return _classes(sections) | {"splits": _splits(sections)}
    except OSError as error:
        raise UsageError(f"The label map {path} can't be read: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split()).replace('in "<byte string>", ', "at ")
        raise UsageError(f"The label map {path} is not valid YAML in UTF-8: {reason}") from None
    except UsageError as error:
        raise UsageError(f"The label map {path} can't be used: {error}") from None


def _classes(sections: dict[str, yaml.Node]) -> dict[str, Any]:
    def section(name: str, read: Callable[[Any], T]) -> dict[int, T]:
        if name in sections:
            return {key: read(node) for key, node in _entries(sections[name], _id).items()}
        if name in ("labels", "learning_map"):
            raise UsageError(f"it has no section `{name}`.")
        return {}

    names, learnt = section("labels", _name), section("learning_map", _id)
    written, colors = section("learning_map_inv", _id), section("color_map", _color)
    ignored = section("learning_ignore", _truth) if "learning_ignore" in sections else {0: True}

    members: dict[int, list[int]] = {}
    for raw, number in sorted(learnt.items()):
        members.setdefault(number, []).append(raw)
    for number, raw in written.items():
        if learnt.get(raw) != number:
            raise UsageError(
                f"learning_map_inv writes class {number} as {raw}, so learning_map needs "
                f"`{raw}: {number}`."
            )
        members[number].remove(raw)
        members[number].insert(0, raw)
    scored = [tuple(members[number]) for number in sorted(members) if not ignored.get(number)]
    if not 0 < len(scored) <= MAX_CLASSES:
        raise UsageError(f"it scores {len(scored)} classes, and must score 1 to {MAX_CLASSES}.")
    if nameless := [ids[0] for ids in scored if ids[0] not in names]:
        raise UsageError(f"`labels` needs a name for id {nameless[0]}.")
    classes = tuple(names[ids[0]] for ids in scored)
    if twins := [name for name in classes if classes.count(name) > 1]:
        raise UsageError(f"two classes are named {twins[0]!r}. Rename or merge them.")
    return {
        "classes": classes,
        "raw_ids": tuple(scored),
        "colors": tuple(colors.get(ids[0]) or _spare_color(n) for n, ids in enumerate(scored)),
        "ignored_ids": tuple(raw for n in sorted(members) if ignored.get(n) for raw in members[n]),
    }


def _splits(sections: dict[str, yaml.Node]) -> dict[str, tuple[int | str, ...]]:
    if "split" not in sections:
        return {}
    splits: dict[str, tuple[int | str, ...]] = dict.fromkeys(_SPLITS.values(), ())
    for name, node in _entries(sections["split"], _text).items():
        texts = list(map(_text, _items(node)))
        numbers = sorted({int(text) for text in texts if text.isdecimal()})
        splits[_SPLITS.get(name, name)] = (*numbers, *(x for x in texts if not x.isdecimal()))
    return splits


def _entries(node: Any, read_key: Callable[[Any], T]) -> dict[T, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise _expected("lines of `key: value`", node)
    entries: dict[T, yaml.Node] = {}
    for key_node, value in node.value:
        if (key := read_key(key_node)) in entries:
            raise _expected("each key only once", key_node)
        entries[key] = value
    return entries


def _items(node: Any) -> list[Any]:
    if isinstance(node, yaml.SequenceNode):
        return list(node.value)
    return [] if node.tag.endswith(":null") else [node]


def _text(node: Any) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _expected("a single value", node)
    return str(node.value).strip()


def _name(node: Any) -> str:
    name = " ".join(_text(node).split())
    if not 0 < len(name) <= 100 or {"Cc", "Cs"} & set(map(unicodedata.category, name)):
        raise _expected("a name of 1 to 100 characters, without control codes", node)
    return name


def _id(node: Any) -> int:
    text = _text(node)
    if not (text.isdecimal() and len(text) < 10 and int(text) < 2**16):
        raise _expected("a whole number from 0 to 65535", node)
    return int(text)


def _truth(node: Any) -> bool:
    if (text := _text(node).lower()) not in _TRUTHS:
        raise _expected("True or False", node)
    return _TRUTHS[text]


def _color(node: Any) -> tuple[int, ...]:
    shades = [_id(item) for item in _items(node)]
    if len(shades) != 3 or max(shades) > 255:
        raise _expected("a colour as [blue, green, red], each from 0 to 255", node)
    return tuple(reversed(shades))


def _spare_color(number: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep any number of hues apart."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.8, 0.95))


def _expected(what: str, node: Any) -> UsageError:
    if node is None:
        return UsageError("it is empty.")
    found = f" ({node.value[:40]!r})" if isinstance(node, yaml.ScalarNode) else ""
    return UsageError(f"on line {node.start_mark.line + 1}{found}, expected {what}.")
