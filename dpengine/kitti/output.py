"""Writing results so that none is left half done, and no earlier one is lost."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dpengine.errors import UsageError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is complete."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give the name of a file.")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("wb")
    except OSError as error:
        raise UsageError(f"{path} can't be written ({error}). Choose another place.") from None
    try:
        with file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_new(path: Path) -> None:
    if path.exists():
        raise UsageError(f"{path} already exists. Choose another place, or add --overwrite.")


def write_beside(path: Path, contents: bytes) -> Path:
    """Write to `path`, or if that holds something else, to the next free name after it."""
    for number in itertools.count(1):
        own = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
        if not own.is_file():
            with replacing(own) as file:
                file.write(contents)
        if own.stat().st_size == len(contents) and own.read_bytes() == contents:
            break
    return own
