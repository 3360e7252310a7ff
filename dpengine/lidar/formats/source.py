"""What the readers of all formats share: a file that is read in chunks, and their refusals."""

import importlib
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dpengine.errors import UsageError

MAX_POINTS = 1_000_000_000
"""In one file. The largest tiles of national surveys have about 300 million."""
CHUNK_BYTES = 2**24

Columns = dict[str, NDArray[Any]]
"""Some consecutive points, as an array for each field."""


class Source(ABC):
    """A point-cloud file whose header has been read and checked."""

    count: int
    left_out: tuple[str, ...] = ()
    """What the file holds that no output keeps, such as a mesh's faces."""
    only_in_own_format: tuple[str, ...] = ()
    """What only an output of the same format keeps, such as a coordinate system."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        self._status = path.stat()
        self.size = self._status.st_size
        if not stat.S_ISREG(self._status.st_mode):
            raise UsageError(f"{path} is not a file. Remove or rename it.")
        if not self.size:
            raise UsageError(f"{path} is empty. Download or export it again.")

    @abstractmethod
    def chunks(self) -> Iterator[Columns]:
        """All points, in order. It can be called many times."""

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Yield the file in binary mode. Errors inside are blamed on it."""
        with reading(self.path), self._absolute.open("rb") as file:
            now = self._absolute.stat()
            if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
                raise UsageError(f"{self.path} has changed since it was read. Read it again.")
            yield file

    def set_count(self, count: int) -> None:
        if count > MAX_POINTS:
            raise UsageError(
                f"{self.path} has {count:,} points by its header, which is past the limit of "
                f"{MAX_POINTS:,} a file. Split it up, unless the header is damaged."
            )
        if count < 1:
            raise UsageError(f"{self.path} has no points by its header. Export it again.")
        self.count = count


def wrong_count(stated: int, found: int | str) -> ValueError:
    """The error for data that doesn't match its header. `found` may be "more" or "fewer"."""
    found = found if isinstance(found, str) else f"{found:,}"
    return ValueError(f"its header promises {stated:,} points, but it holds {found}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a parser raises inside into a `UsageError` that names the file."""
    try:
        yield
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path} can't be read ({error.strerror or error}).") from error
    except MemoryError as error:
        raise UsageError(f"{path} doesn't fit in this machine's memory. Split it up.") from error
    except BaseException as error:
        # A panic in lazrs, which is written in Rust, is no Exception and can't be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UsageError(
            f"{path} is damaged, cut short or not a {path.suffix[1:].upper()} file: {cause}. "
            "Download or export it again."
        ) from error


def library(name: str, path: Path) -> Any:
    """Import a module of the extra `clouds`, which `path` needs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(
            f"{path} needs the package {error.name or name}, which can't be imported. In your "
            'clone of dpengine, run: pip install ".[clouds]"'
        ) from error
