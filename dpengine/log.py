"""Messages for the terminal and for a run's log.txt, through the logger named "dpengine".

Messages of level INFO are printed and written to the file. Those of level DEBUG are only written.
"""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import distributed as dist
from tqdm import tqdm


@dataclass
class _LogFile:
    path: Path | None = None
    waiting: list[str] = field(default_factory=list)
    """Lines that were logged before the path was known."""

    def flush(self) -> None:
        if self.path:
            text, self.waiting = "".join(self.waiting), []
            # A full disk is reported by the checkpoints, which matter more.
            with (
                suppress(OSError),
                self.path.open("a", encoding="utf-8", errors="backslashreplace") as file,
            ):
                file.write(text)


# Two threads may each run a fit, and each fit has its own file.
_log_file: ContextVar[_LogFile | None] = ContextVar("log_file", default=None)
_is_quiet = ContextVar("is_quiet", default=False)


class _Terminal:
    """Standard error as it is at the moment. What it can't take is dropped."""

    def write(self, text: str) -> None:
        with suppress(*_LOST_OUTPUT):
            sys.stderr.write(text)

    def flush(self) -> None:
        with suppress(*_LOST_OUTPUT):
            sys.stderr.flush()

    def isatty(self) -> bool:
        with suppress(*_LOST_OUTPUT):
            return sys.stderr.isatty()
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


_LOST_OUTPUT = (OSError, ValueError, AttributeError)  # it is broken, closed, or None
terminal: Any = _Terminal()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO and is_printing():
            tqdm.write(record.getMessage(), file=terminal)  # above any progress bar
        if file := _log_file.get():
            file.waiting.append(self.format(record) + "\n")
            file.flush()


class _Logger(logging.LoggerAdapter[logging.Logger]):
    def isEnabledFor(self, level: int) -> bool:  # noqa: N802
        # By default, `logging.config` disables every logger that its configuration doesn't name.
        self.logger.disabled = False
        return super().isEnabledFor(level)


def _make_logger() -> _Logger:
    handler, named = _Handler(), logging.getLogger("dpengine")
    handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    named.addHandler(handler)
    named.setLevel(named.level or logging.DEBUG)
    named.propagate = False  # or the root logger's handlers would print each message again
    return _Logger(named)


logger = _make_logger()


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Issue a Python warning, and write it to log.txt too."""
    logger.debug(f"Warning: {message}")
    with suppress(*_LOST_OUTPUT):
        warnings.warn(message, category, stacklevel=3)


@contextmanager
def recording() -> Iterator[None]:
    """Keep the messages that are logged inside, for `record_to`."""
    token = _log_file.set(_LogFile())
    try:
        yield
    finally:
        _log_file.reset(token)


def record_to(path: Path) -> None:
    """Inside `recording`, append its messages to this file, starting with the earlier ones."""
    if file := _log_file.get():
        file.path = path
        file.flush()


@contextmanager
def silenced(is_quiet: bool) -> Iterator[None]:
    """If so, messages and progress bars are not printed inside. Warnings and log.txt remain."""
    token = _is_quiet.set(is_quiet)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def is_printing() -> bool:
    return is_main_process() and not _is_quiet.get()


def is_main_process() -> bool:
    """Under torchrun, only the first process prints."""
    return not (dist.is_available() and dist.is_initialized() and dist.get_rank())


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else ending}"
