"""Reads the sections of a label map in the YAML layout of the official SemanticKITTI tool."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import yaml

from dpengine.errors import UsageError
from dpengine.lidar import yaml_nodes as nodes

MAX_BYTES = 100_000

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_IGNORE_KEYS = (
    *("ignore", "ignore_label", "ignore_labels", "ignore_index", "ignore_idx", "ignore_id"),
    *("ignore_class", "ignore_classes", "ignored_labels", "ignored_classes", "ignored_label_inds"),
)

T = TypeVar("T")
Sections = dict[str, yaml.Node]


@dataclass(frozen=True)
class LabelFile:
    """What a file says, before any of it is interpreted. Classes have the file's own numbers."""

    labels: dict[int, str]
    colors: dict[int, tuple[int, ...]]
    learning_map: dict[int, int]
    learning_map_inv: dict[int, int]
    learning_ignore: dict[int, bool] | None
    ignore_keys: dict[int, str]
    """A class, and the key such as `ignore_label` that gives it."""
    class_names: dict[str, dict[int, str]]
    """The sections that may name classes."""
    named_ids: dict[str, int]
    """A class's name, and the raw id that it is written as."""
    splits: dict[str, tuple[int | str, ...]] | None


def read_label_yaml(path: Path) -> LabelFile:
    """Raises `OSError`, or a `UsageError` that completes "The label map can't be used: "."""
    with path.open("rb") as file:
        document = file.read(MAX_BYTES + 1)
    if len(document) > MAX_BYTES:
        raise UsageError(f"it is larger than the limit of {MAX_BYTES:,} bytes.")
    found = nodes.mapping(nodes.compose(document), nodes.text, lambda node: node)
    sections = {name: node for name, node in found.items() if not nodes.is_null(node)}

    def section(name: str, read: Callable[[yaml.Node], T]) -> dict[int, T]:
        return _numbered(sections[name], read) if name in sections else {}

    labels = section("labels", _name)
    learning_map = section("learning_map", nodes.integer) or _identity(labels, found)
    # nuScenes' maps have `labels_16`. The number may leave out the classes that are ignored.
    count = len(set(learning_map.values()))
    naming = ["class_names", "mapped_class_name", *(f"labels_{count - n}" for n in range(3))]
    named_ids = sections.get("reverse_label_name_mapping")
    splits = sections.get("split") or sections.get("splits")
    return LabelFile(
        labels=labels,
        colors=section("color_map", _color),
        learning_map=learning_map,
        learning_map_inv=section("learning_map_inv", nodes.integer),
        learning_ignore=_learning_ignore(sections.get("learning_ignore")),
        ignore_keys={
            nodes.integer(node): key
            for key in _IGNORE_KEYS
            if key in sections
            for node in nodes.items(sections[key])
        },
        class_names={name: section(name, _name) for name in naming if name in sections},
        named_ids=nodes.mapping(named_ids, _name, _raw_id) if named_ids else {},
        splits=_splits(splits) if splits else None,
    )


def _identity(labels: dict[int, str], sections: Sections) -> dict[int, int]:
    """Without a learning_map each raw id is a class, unless the file shows that one was meant."""
    if not labels:
        raise UsageError("it has no section `labels`, with lines such as `10: car`.")
    for name in sections:
        if re.search("map|learn", name, re.IGNORECASE) and not re.search("colou?r|ignore", name):
            raise UsageError(
                f"it has `{name}` but no section `learning_map` with a class for each raw id. Add "
                f"that, or remove `{name}` to make each of `labels` a class."
            )
    return {raw: raw for raw in labels}


def _learning_ignore(node: yaml.Node | None) -> dict[int, bool] | None:
    if node is None:
        return None
    if isinstance(node, yaml.MappingNode):
        return _numbered(node, nodes.truth)
    values = nodes.items(node)
    if all(value.tag.endswith(":bool") for value in values):
        return dict(enumerate(map(nodes.truth, values)))
    ignored = dict.fromkeys(map(nodes.integer, values), True)
    if len(ignored) < len(values):  # [1, 0, 0] may be a flag for each class
        raise nodes.expected("lines such as `0: True`, or a list without repeats", node)
    return ignored


def _splits(node: yaml.Node) -> dict[str, tuple[int | str, ...]]:
    splits: dict[str, tuple[int | str, ...]] = {}
    for name, entries in nodes.mapping(node, _name, _entries).items():
        split = _SPLITS.get(name.lower(), name)
        if splits.setdefault(split, entries) != entries:
            raise UsageError(
                f"`{name}` gives the {split} split a second time. Rename or remove it."
            )
    return dict.fromkeys(_SPLITS.values(), ()) | splits


def _entries(node: yaml.Node) -> tuple[int | str, ...]:
    numbers: set[int] = set()
    names: set[str] = set()
    for entry in map(nodes.text, nodes.items(node)):
        if re.fullmatch(r"\d[\d, ]*", entry):  # `0, 1, 2` without brackets is one value to YAML
            numbers.update(map(int, re.findall(r"\d+", entry)))
        else:
            names.add(entry)
    return (*sorted(numbers), *sorted(names))


def _numbered(node: yaml.Node, read: Callable[[yaml.Node], T]) -> dict[int, T]:
    """A list stands for the keys 0, 1, 2 and so on."""
    if isinstance(node, yaml.SequenceNode):
        return dict(enumerate(map(read, node.value)))
    return nodes.mapping(node, _raw_id, read)


def _raw_id(node: yaml.Node) -> int:
    if not -(2**15) <= (number := nodes.integer(node)) < 2**16:
        raise nodes.expected("an id from 0 to 65535, or a negative one from -32768", node)
    return number


def _name(node: yaml.Node) -> str:
    return " ".join(nodes.text(node, longest=100).split())


def _color(node: yaml.Node) -> tuple[int, ...]:
    """Read a colour from the file, and return it as RGB."""
    if isinstance(node, yaml.ScalarNode) and re.fullmatch("#[0-9a-fA-F]{6}", node.value):
        return tuple(bytes.fromhex(node.value[1:]))
    shades = list(map(nodes.integer, nodes.items(node)))
    if len(shades) != 3 or not all(0 <= shade <= 255 for shade in shades):
        raise nodes.expected("a colour as [blue, green, red], each from 0 to 255", node)
    return tuple(reversed(shades))
