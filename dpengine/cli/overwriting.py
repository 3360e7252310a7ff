"""Keeps a command from overwriting the results of an earlier one."""

import itertools
from pathlib import Path

from dpengine.errors import UsageError
from dpengine.lidar.output import open_output


def require_new(path: Path) -> None:
    if path.exists():
        raise UsageError(f"{path} already exists. Choose another place, or add --overwrite.")


def write_beside(path: Path, contents: bytes) -> Path:
    """Write to `path`, or if that holds something else, to the next free name after it."""
    for number in itertools.count(1):
        own = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
        if not own.is_file():
            with open_output(own) as file:
                file.write(contents)
        if own.stat().st_size == len(contents) and own.read_bytes() == contents:
            break
    return own
