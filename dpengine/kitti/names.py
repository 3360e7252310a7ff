"""The names of sequences and scans: which of them pair, their order, and how they are printed."""

import re
from collections.abc import Collection, Iterable
from decimal import Decimal

Name = int | str
"""Of a sequence or a frame. A name of digits alone is its number, so that 8 pairs with 08."""

_MOST_LISTED = 25
_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")
_SYSTEM_FOLDERS = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found", "@eaDir"}
_COPY = re.compile(r"(.+?)(?: ?\((?:\d+|copy)\)|(?: -)? copy(?: \d+| \(\d+\))?)", re.IGNORECASE)


def name_of(text: Name) -> Name:
    is_number = isinstance(text, str) and text.isdecimal() and len(text) < 256  # as file names are
    return int(text) if is_number else text


def shown(sequence: Name) -> str:
    return sequence if isinstance(sequence, str) else f"{sequence:02}"


def natural_order(name: Name) -> tuple[object, ...]:
    """A key that sorts scan_9 before scan_10, and timestamps by their value."""
    if isinstance(name, int):
        return ("", name, ""), ""
    parts = _NUMBER.split(name)
    return tuple(Decimal(part) if n % 2 else part for n, part in enumerate(parts)), name


def in_order(names: Collection[Name]) -> list[Name]:
    are_numbers = all(isinstance(name, int) for name in names)  # which sort many times faster
    return sorted(names) if are_numbers else sorted(names, key=natural_order)


def listed(sequences: Iterable[Name]) -> str:
    names = [shown(name) for name in in_order(set(sequences))]
    more = f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    return f"sequence{'s' * (len(names) > 1)} {', '.join(names[:_MOST_LISTED])}{more}"


def and_more(first: object, count: int) -> str:
    """The first of `count` things, and the number of the others."""
    return f"{first}" + f" and {count - 1} more" * (count > 1)


def is_system_file(name: str) -> bool:
    """Whether an operating system left this in a folder, as macOS leaves ._000000.bin."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def original_of(name: str) -> Name | None:
    """The original's name, if this is what a file manager calls a copy, such as "000012 (1)"."""
    match = _COPY.fullmatch(name)
    return name_of(match[1]) if match else None
