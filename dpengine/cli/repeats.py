"""Keeps a command on thousands of files from printing the same message for each."""

import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dpengine.log import logger, plural

MOST_ALIKE = 3


@contextmanager
def counting_repeats() -> Iterator[None]:
    """Inside, each line of code shows its first few messages. The rest are counted at the end."""
    counts: Counter[tuple[str, int]] = Counter()
    latest: dict[tuple[str, int], str] = {}
    show = warnings.showwarning

    def admit(text: str, file: str, line: int) -> bool:
        counts[file, line] += 1
        latest[file, line] = text
        return counts[file, line] <= MOST_ALIKE

    def admit_record(record: logging.LogRecord) -> bool:
        is_printed = record.levelno >= logging.INFO
        return not is_printed or admit(record.getMessage(), record.pathname, record.lineno)

    def show_first(message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
        if admit(str(message), file, line):
            show(message, category, file, line, *rest)

    logger.logger.addFilter(admit_record)
    warnings.showwarning = show_first  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show
        logger.logger.removeFilter(admit_record)
        for place, count in counts.items():
            if count > MOST_ALIKE:
                more = plural(count - MOST_ALIKE, "more message")
                logger.info(f"{more} of this kind: {latest[place]}")
