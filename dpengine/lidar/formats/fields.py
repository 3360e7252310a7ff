"""The names that other programs give to a point's fields, and the names that outputs use."""

import re
from collections.abc import Collection, Iterable

from dpengine.lidar.formats.source import Columns

AXES = ("x", "y", "z")
COLORS = ("red", "green", "blue")
# Where a file has several, the first of these is used.
INTENSITIES = ("intensity", "intensities", "remission", "reflectance", "reflectivity", "i")
LABELS = ("label", "labels", "semantic", "semantic_label", "sem_class", "class", "classification")

FLOAT32_RANGE = 2048.0
"""Metres from the origin within which float32 is exact to a tenth of a millimetre."""

_COLOR_NAMES = (COLORS, ("r", "g", "b"), tuple(f"diffuse_{color}" for color in COLORS))
_MAX_NAME = 32  # LAS's limit


def find(names: Collection[str], wanted: Iterable[str]) -> list[str]:
    """The names that mean one of `wanted`, in that order. CloudCompare adds `scalar_` to names."""
    return [name for each in wanted for name in names if name.lower() in (each, f"scalar_{each}")]


def find_all(names: Collection[str], wanted: Iterable[str]) -> list[str]:
    """One name for each of `wanted`, or nothing if any is missing."""
    found = [find(names, [each]) for each in wanted]
    return [matches[0] for matches in found] if all(found) else []


def find_colors(names: Collection[str]) -> list[str]:
    return next(filter(None, (find_all(names, colors) for colors in _COLOR_NAMES)), [])


def free_name(name: str, taken: Collection[str]) -> str:
    """A name like this one that every format accepts, and that is not taken."""
    name = re.sub(r"[^!-~]", "_", name)[:_MAX_NAME] or "_"
    free, number = name, 1
    while free in taken:
        number += 1
        free = f"{name[: _MAX_NAME - 1 - len(str(number))]}_{number}"
    return free


def flatten(columns: Columns) -> Columns:
    """Give each value of a field that has several for each point a field of its own."""
    flat: Columns = {}
    for name, values in columns.items():
        if values.ndim == 1:
            flat[name] = values
        else:
            for index, part in enumerate(values.T):
                flat[free_name(f"{name}_{index}", {*columns, *flat})] = part
    return flat
