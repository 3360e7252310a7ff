"""Reads a list file, which names a scan, and optionally its labels, on each line."""

import re
from pathlib import Path
from typing import NamedTuple

from dpengine.errors import UsageError

MAX_LIST_BYTES = 50_000_000
"""About 500,000 lines with paths as long as RELLIS-3D's."""

_PADDING = " \t\u00a0\ufeff,;\"'\u2018\u2019\u201c\u201d"
# Only a suffix can tell a separator from a space or a comma inside a path.
_SEPARATOR = re.compile(rf"(?:(?<=\.bin)|(?<=\.label))[{_PADDING}]+", re.IGNORECASE)
_PATH = re.compile(r"/|\.bin|\.label", re.IGNORECASE)


class Line(NamedTuple):
    number: int
    scan: str
    labels: str | None


class ScanList(NamedTuple):
    lines: list[Line]
    headings: list[str]
    """The lines above the first scan that hold no path, such as a table's header."""


def read_list(path: Path) -> ScanList:
    """The lines of a list file, with forward slashes in their paths.

    Columns after the paths, such as a scan's weather, are passed over unless they hold a path.

    Raises:
        UsageError: The file is absent, too large or not UTF-8, or a line names no scan.
    """
    lines: list[Line] = []
    headings = {}
    for number, typed in enumerate(_text(path).split("\n"), 1):
        text = typed.strip(_PADDING).replace("\\", "/")
        if not text or text.startswith("#"):
            continue
        fields = [field for field in _SEPARATOR.split(text) if _PATH.search(field)]
        scans, labels = (
            [x for x in fields if x.lower().endswith(end)] for end in (".bin", ".label")
        )
        if not lines and not fields:
            headings[number] = text
        elif len(scans) == 1 and len(labels) == len(fields) - 1 <= 1:
            lines.append(Line(number, scans[0], labels[0] if labels else None))
        else:
            raise _bad_line(path, number, typed)
    if headings and not lines:
        raise _bad_line(path, *min(headings.items()))
    return ScanList(lines, list(headings.values()))


def _text(path: Path) -> str:
    if not path.is_file():
        raise UsageError(
            f"The label map names the list {path}, which is not a file. Put the list beside the "
            "label map, or in the data folder."
        )
    if path.stat().st_size > MAX_LIST_BYTES:
        raise UsageError(f"{path} is past the limit of {MAX_LIST_BYTES:,} bytes for a list.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"{path} can't be read ({error.strerror}).") from None


def _bad_line(path: Path, number: int, text: str) -> UsageError:
    return UsageError(
        f"{path}, line {number}: expected the path of a .bin file, and optionally of its .label "
        f"file after it, not {text[:200]!r}."
    )
