"""Messages for the person at the terminal, and for the run's log."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import distributed as dist
from tqdm import tqdm


class _Transcript:
    """Holds lines until there is somewhere to write them."""

    def __init__(self) -> None:
        self.early: list[str] = []
        self.write: Callable[[str], object] = self.early.append


_transcript: ContextVar[_Transcript | None] = ContextVar("transcript", default=None)


def is_speaker() -> bool:
    """Of several processes, the first speaks for all."""
    return not (dist.is_available() and dist.is_initialized() and dist.get_rank())


def say(message: str) -> None:
    """Print above any progress bar, on standard error, which leaves the output to the program."""
    if is_speaker():
        tqdm.write(message, file=sys.stderr)
    note(message)


def caution(message: str, category: type[Warning] = RuntimeWarning) -> None:
    note(f"Warning: {message}")
    warnings.warn(message, category, stacklevel=3)


def note(message: str) -> None:
    """For the log alone."""
    if transcript := _transcript.get():
        transcript.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {message}\n")


@contextmanager
def transcribed() -> Iterator[None]:
    token = _transcript.set(_Transcript())
    try:
        yield
    finally:
        _transcript.reset(token)


def transcribe_to(write: Callable[[str], object]) -> None:
    """Inside `transcribed`: send its lines here, starting with those so far."""
    if transcript := _transcript.get():
        transcript.write = write
        while transcript.early:
            write(transcript.early.pop(0))


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else ending}"
