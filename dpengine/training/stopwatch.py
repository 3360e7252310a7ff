"""Where the time of a run goes."""

import time
from collections import defaultdict
from typing import NamedTuple


class Timings(NamedTuple):
    """Running totals, which only grow. Take the difference of two readings."""

    phases: dict[str, float]
    """Seconds of the thread that called `fit`, by the part of the step, as in `wall_ms/`."""
    replicas: list[float]
    """Seconds that each replica's thread has worked."""
    stalled: float
    """How many of those a thread spent waiting, on average, such as for the interpreter lock."""
    batches: int
    """The loader's batches that all processes have trained on."""


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.last_lap = time.perf_counter()

    def lap(self, activity: str) -> None:
        """Add the time since the last lap to this activity."""
        now = time.perf_counter()
        self.seconds[activity] += now - self.last_lap
        self.last_lap = now
