"""Writing a file so that a failure or a kill leaves the earlier one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, durable: bool = False, concurrent: bool = False) -> Iterator[Path]:
    """Yield a temporary path to fill. That file then takes the place of `path` in one move.

    A `durable` file is on the disk before the move, so that it also survives a power cut.
    Set `concurrent` where no lock keeps other processes from writing the same path. Each then has
    a temporary name of its own, so the next write no longer removes a file that a kill left.
    """
    owner = f".{os.getpid()}" if concurrent else ""
    partial = path.with_name(f".{path.name}{owner}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # one that a kill left may be a link to a good file
        yield partial
        if durable:
            _sync(partial, os.O_RDWR)
        partial.replace(path)
        if durable:
            with suppress(OSError):  # not every system can sync a folder
                _sync(path.parent, os.O_RDONLY)
    except OSError as error:
        raise OSError(
            error.errno,
            f"{path} could not be saved ({error.strerror or error}). Earlier files are unharmed. "
            "Make room, or save elsewhere.",
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
