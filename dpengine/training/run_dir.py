"""The folder that a run writes to."""

import itertools
import time
from pathlib import Path

from dpengine.errors import UsageError

_TRACES_OF_A_RUN = ("checkpoints/*.pt", "events.out.tfevents.*")


def create_default() -> Path:
    """A new folder under runs/, named after the time."""
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        path = Path("runs", stamp if attempt == 1 else f"{stamp}_{attempt}").absolute()
        if not path.exists():
            break
    create(path)
    return path


def create(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"The run folder {path} can't be created ({error.strerror}). Choose another."
        ) from error


def holds_a_run(path: Path) -> bool:
    return any(any(path.glob(pattern)) for pattern in _TRACES_OF_A_RUN)
