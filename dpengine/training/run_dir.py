"""The folder that a run writes to, and who may write to it."""

import errno
import itertools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from dpengine.errors import UsageError

_TRACES_OF_A_RUN = ("checkpoints/*.pt", "events.out.tfevents.*")

_locked: dict[Path, object] = {}


def create_default() -> Path:
    """A new folder under runs/, named after the time."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    _create(Path("runs"))
    for attempt in itertools.count(1):
        path = Path("runs", stamp if attempt == 1 else f"{stamp}_{attempt}").absolute()
        try:
            path.mkdir()
            break
        except FileExistsError:
            continue
    return path


def holds_a_run(path: Path) -> bool:
    return any(any(path.glob(pattern)) for pattern in _TRACES_OF_A_RUN)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Create the folder, and keep other runs out. However the process ends, the lock goes too."""
    _create(path)
    in_use = UsageError(f"Another run is writing to {path}. Stop it, or choose another run_dir.")
    # The system's lock belongs to the process, so it can't tell this one's threads apart.
    key, ticket = path.resolve(), object()
    if _locked.setdefault(key, ticket) is not ticket:
        raise in_use
    try:
        with _opened(path / ".lock") as file:
            if not _try_lock(file.fileno()):
                raise in_use
            yield
    finally:
        del _locked[key]


def _opened(lock: Path) -> BinaryIO:
    try:
        TemporaryFile(dir=lock.parent).close()  # an old lock file proves nothing
        return lock.open("ab")
    except OSError as error:
        raise UsageError(
            f"The run folder {lock.parent} can't be written ({error.strerror}). Choose another, "
            "and pass this one as resume= to continue its run."
        ) from error


def _try_lock(descriptor: int) -> bool:
    if sys.platform != "win32":
        try:
            # Unlike flock, this is not inherited by loader workers, which outlive a killed run.
            os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError as error:  # other errors mean that the file system has no locks
            return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


def _create(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"The run folder {path} can't be created ({error.strerror}). Choose another."
        ) from error
