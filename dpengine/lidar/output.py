"""Opens a result file for writing, so that a failure never leaves it half written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dpengine.atomic import replacing
from dpengine.errors import UsageError


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the name `path` only once it is complete."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give the name of a file.")
    file = None
    try:
        with replacing(path, concurrent=True) as partial, partial.open("wb") as file:
            yield file
    except OSError as error:
        # The caller may read scans while the file is open, and their errors must not blame `path`.
        cause = error.__cause__ or error
        if file is not None:
            raise cause from None
        raise UsageError(f"{path} can't be written ({cause}). Choose another place.") from None
