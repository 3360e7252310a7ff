"""What the built-in hooks need of a fit and of each other, beyond the public `State`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from dpengine.parallel.threads.rendezvous import Rendezvous
from dpengine.training.run import Run


class Saved(NamedTuple):
    """A checkpoint that is safely on disk."""

    folder: Path
    step: int
    copies: list[str]
    """The names that it has besides its step's and the last's."""
    keep: int


class Backstage:
    def __init__(self, run: Run) -> None:
        self.run, self.world = run, run.world
        self._workers = run.runner.replicas.pool
        self.stopping = False
        self.batches_taken = 0
        """By all processes, in the present step."""
        self.once_started: list[Callable[[Any], None]] = []
        self.while_evaluating: list[Callable[[], AbstractContextManager[Any]]] = []
        self.when_saved: list[Callable[[Saved], None]] = []

    @property
    def seconds(self) -> Mapping[str, float]:
        """The calling thread's time so far, by what it waited for."""
        return self.run.runner.stopwatch.seconds

    @property
    def replica_seconds(self) -> list[float]:
        """How long each replica's thread has worked so far."""
        replicas = range(len(self.run.runner.replicas.devices))
        return [self._workers.seconds.get(index, 0.0) for index in replicas]

    @property
    def stalled_seconds(self) -> float:
        """How much of that a thread spent waiting, such as for the interpreter lock."""
        return self._workers.stalled_seconds

    @property
    def progress(self) -> object:
        """Changes at each part of a step, and at each pass of the replicas."""
        return self.run.runner.stopwatch.last_lap, self._workers.passes

    @property
    def rendezvous(self) -> Rendezvous | None:
        """Of the forward or backward that is under way."""
        return self._workers.rendezvous
