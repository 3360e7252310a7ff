"""One vocabulary for "how often": "500 steps", "1 epoch", "15 min"."""

import re
import time

from dpengine.errors import UsageError

_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_INTERVAL = re.compile(rf"(\d+(?:\.\d+)?)\s*(step|epoch|{'|'.join(_SECONDS)})s?")


def seconds_in(duration: str) -> float:
    match = _INTERVAL.fullmatch(str(duration).strip().lower())
    if not match or match[2] not in _SECONDS or not float(match[1]):
        raise UsageError(f'{duration!r} is not a duration. Write it like "30 s" or "5 min".')
    return float(match[1]) * _SECONDS[match[2]]


class Trigger:
    def __init__(self, every: str) -> None:
        match = _INTERVAL.fullmatch(str(every).strip().lower())
        amount, unit = (float(match[1]), match[2]) if match else (0.0, "")
        if not amount or not (unit in _SECONDS or amount.is_integer()):
            raise UsageError(
                f'every={every!r} is not an interval. Write it like "500 steps", "1 epoch", '
                '"15 min" or "2 hours".'
            )
        self._amount, self._unit = amount, unit
        self.start()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._since

    @property
    def is_timed(self) -> bool:
        return self._unit in _SECONDS

    def start(self, elapsed: float = 0) -> None:
        """Count wall time from now, or as if some had passed."""
        self._since = time.monotonic() - elapsed

    def after_step(self, step: int) -> bool:
        if self._unit not in _SECONDS:
            return self._unit == "step" and step % self._amount == 0
        due = self.elapsed >= self._amount * _SECONDS[self._unit]
        if due:
            self.start()
        return due

    def after_epoch(self, epoch: int) -> bool:
        return self._unit == "epoch" and epoch % self._amount == 0
