"""The types of a recipe's settings. Each parses a value from text, and says if it is valid."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dpengine.errors import UsageError
from dpengine.training.trigger import Trigger


@dataclass(frozen=True)
class SettingType:
    placeholder: str
    expected: str
    parse: Callable[[str], Any]
    accepts: Callable[[Any], bool]

    def or_none(self, word: str) -> "SettingType":
        """The same, or None, which is typed as `word`."""
        return SettingType(
            f"{self.placeholder}|{word}",
            f"{self.expected}, or {word}",
            lambda text: None if text == word else self.parse(text),
            lambda value: value is None or self.accepts(value),
        )


def whole(least: int, most: int | None = None) -> SettingType:
    def accepts(value: Any) -> bool:
        return type(value) is int and least <= value <= (most or 2**63 - 1)

    limits = f"from {least} to {most}" if most else f"of {least} or more"
    return SettingType("N", f"a whole number {limits}", int, accepts)


def number(least: float, most: float = math.inf) -> SettingType:
    def accepts(value: Any) -> bool:
        return type(value) in (int, float) and least <= value <= most and value < math.inf

    limits = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
    return SettingType("X", f"a number {limits}", float, accepts)


def choice(options: Iterable[str]) -> SettingType:
    names = list(options)
    return SettingType(
        "|".join(names), f"one of {', '.join(names)}", str, lambda value: value in names
    )


def _is_interval(value: Any) -> bool:
    try:
        Trigger(value)
    except UsageError:
        return False
    return True


SWITCH = SettingType("", "true or false", bool, lambda value: isinstance(value, bool))
POSITIVE = SettingType("X", "a number above 0", float, lambda x: number(0).accepts(x) and x > 0)
INTERVAL = SettingType("INTERVAL", 'such as "500 steps", "1 epoch" or "15 min"', str, _is_interval)
NAME = SettingType("NAME", "a name", str.strip, lambda x: isinstance(x, str) and bool(x))
ANGLES = SettingType(
    "LOW,HIGH",
    "two rising angles from -90 to 90, with a comma between them",
    lambda text: tuple(map(float, text.split(","))),
    lambda x: isinstance(x, tuple) and len(x) == 2 and -90 <= x[0] < x[1] <= 90,
)
NAMES = SettingType(
    "A,B",
    "names with commas between them",
    lambda text: tuple(name.strip() for name in text.split(",") if name.strip()),
    lambda value: isinstance(value, tuple) and all(isinstance(name, str) for name in value),
)
