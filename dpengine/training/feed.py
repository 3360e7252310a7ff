"""The run's place in its training data."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from dpengine.parallel.generators import Generators, States
from dpengine.training.loaders import is_one_shot, length_of, set_epoch


class Feed:
    """Hands out an epoch's batches in groups, and keeps its place from one `fit` to the next."""

    def __init__(self, generators: Generators) -> None:
        self.position = 0
        """Batches taken in this epoch."""
        self._generators = generators
        self._loader: Iterable[Any] = ()
        self._batches: Iterator[Any] | None = None
        self._at_epoch_start: States | None = None

    def use(self, loader: Iterable[Any]) -> None:
        if loader is not self._loader:
            self._loader, self._batches = loader, None

    def take(self, count: int, epoch: int) -> tuple[list[Any], bool]:
        """Up to `count` batches, and whether they end the epoch."""
        if self._batches is None:
            self._batches = self._open(epoch)
        group = list(islice(self._batches, count))
        ended = len(group) < count
        if not ended and self.position + count == length_of(self._loader):
            # A length is only a promise, and a streaming data set's may be wrong.
            more = list(islice(self._batches, 1))
            self._batches, ended = chain(more, self._batches), not more
        return group, ended

    def advance(self, batches: int) -> None:
        """Count batches as used, once their step is complete."""
        self.position += batches

    def drop_iterator(self) -> None:
        """After a failed step, so that the next `fit` comes back to that step's batches."""
        self._batches = None

    def end_epoch(self) -> None:
        self.position, self._batches, self._at_epoch_start = 0, None, None

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "generators": self._at_epoch_start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self._at_epoch_start = state["position"], state["generators"]
        self._batches = None

    def _open(self, epoch: int) -> Iterator[Any]:
        set_epoch(self._loader, epoch)
        if not self.position or self._at_epoch_start is None or is_one_shot(self._loader):
            self._at_epoch_start = self._generators.capture()
            return iter(self._loader)
        # In mid-epoch: shuffle as the epoch did, and pass over what it has used.
        with self._generators.borrowed():
            self._generators.restore(self._at_epoch_start)
            batches = iter(self._loader)
            deque(islice(batches, self.position), maxlen=0)
        return batches
