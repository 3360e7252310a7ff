"""The run's place in its training data."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.containers import leaves
from dpengine.parallel.generators import Generators, States
from dpengine.training import loaders
from dpengine.training.console import caution, plural, say


class Feed:
    """Hands out an epoch's batches in groups, and keeps its place from one `fit` to the next."""

    def __init__(self, generators: Generators) -> None:
        self.position = 0
        """Batches used in this epoch."""
        self._generators = generators
        self._loader: Any = ()
        self._batches: Iterator[Any] | None = None
        self._taken: tuple[list[Any], bool] | None = None
        self._before_taking: States = []
        self._last_used: list[Any] = []
        self._exhausted = False
        self._is_level = False  # whether the loader has given just the batches that were used
        self._at_epoch_start: dict[str, Any] | None = None
        self._resumed: dict[str, Any] | None = None

    @property
    def generators_before_step(self) -> States | None:
        """During a step: as they were before its batches were loaded, which a resume repeats."""
        return self._before_taking if self._taken else None

    def use(self, loader: Iterable[Any]) -> None:
        if loader is not self._loader:
            self._loader, self._batches, self._taken, self._is_level = loader, None, None, False

    def take(self, count: int, epoch: int) -> tuple[list[Any], bool]:
        """Up to `count` batches, and whether they end the epoch. The same again until `advance`."""
        if self._exhausted:
            return [], True
        if self._taken is None:
            self._is_level = False
            # An iterator that has raised is of no more use.
            batches, self._batches = self._batches or self._open(epoch), None
            self._before_taking = self._generators.capture()
            group = list(islice(batches, count))
            ended = len(group) < count
            if not ended and self.position + count == loaders.length_of(self._loader):
                # A length is only a promise, and a streaming data set's may be wrong.
                more = list(islice(batches, 1))
                batches, ended = chain(more, batches), not more
            self._batches, self._taken = batches, (group, ended)
        return self._taken

    def advance(self) -> None:
        """Count the batches last taken as used, once their step is complete."""
        assert self._taken is not None
        group, self._exhausted = self._taken
        self.position += len(group)
        self._last_used = group[-1:]
        self._taken = None
        self._is_level = self._exhausted or self.position != loaders.length_of(self._loader)

    def end_epoch(self) -> None:
        self._is_level |= self._taken is not None
        self.position, self._exhausted, self._last_used = 0, False, []
        self._batches = self._taken = self._at_epoch_start = None

    def state_dict(self) -> dict[str, Any]:
        has_state = self._is_level and loaders.is_stateful(self._loader)
        loader = self._resumed or {
            "state": self._loader.state_dict() if has_state else None,
            "shufflers": self._shufflers(),
            "length": loaders.length_of(self._loader),
            "last_used": _fingerprint(self._last_used),
        }
        place = {"position": self.position, "exhausted": self._exhausted}
        return {**place, "at_epoch_start": self._at_epoch_start, "loader": loader}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self._exhausted = state["position"], state["exhausted"]
        self._at_epoch_start, self._resumed = state["at_epoch_start"], state["loader"]
        self._batches = self._taken = None

    def _open(self, epoch: int) -> Iterator[Any]:
        loader, resumed, self._resumed = self._loader, self._resumed, None
        loaders.set_epoch(loader, epoch)
        has_state = bool(resumed and resumed["state"] is not None and loaders.is_stateful(loader))
        if resumed:
            self._pick_up(resumed, has_state, epoch)
        if self._at_epoch_start is None or loaders.is_one_shot(loader):
            self._at_epoch_start = self._random_state()
            return iter(loader)  # type: ignore[no-any-return]
        if not self.position:  # the epoch was opened, and no more
            return self._replay(self._at_epoch_start)
        with self._generators.borrowed():
            batches = iter(loader) if has_state else self._replay(self._at_epoch_start)
        if resumed and not has_state and resumed["last_used"] != _fingerprint(self._last_used):
            caution(
                "The run does not continue exactly as it would have: the loader gives other "
                "batches than it did. If it keeps random state of its own, give it a state_dict."
            )
        return batches

    def _pick_up(self, resumed: dict[str, Any], has_state: bool, epoch: int) -> None:
        """Bring a new loader to where the saved one was, apart from its place in the epoch."""
        if reason := loaders.obstacle_to_resuming(self._loader, has_state, self.position):
            caution(f"The run may not continue exactly as it would have: {reason}")
        length = loaders.length_of(self._loader)
        if length != resumed["length"]:
            caution(
                f"The loader has {length} batches, where the checkpoint's had {resumed['length']}."
            )
        with self._generators.borrowed():
            if has_state:
                self._loader.load_state_dict(resumed["state"])
                if not self.position:
                    self._loader.state_dict()  # torchdata's only now applies it, and draws
            elif epoch:
                loaders.start_persistent_workers(self._loader)
        if not has_state:
            self._set_shufflers(resumed["shufflers"])

    def _replay(self, start: dict[str, Any]) -> Iterator[Any]:
        """Shuffle as the epoch did, and load what it has used, since that draws numbers too."""
        if self.position > 100:
            say(f"Passing over the {plural(self.position, 'batch', 'es')} that this epoch has used")
        self._generators.restore(start["generators"])
        self._set_shufflers(start["shufflers"])
        batches: Iterator[Any] = iter(self._loader)
        self._last_used = list(deque(islice(batches, self.position), maxlen=1))
        return batches

    def _random_state(self) -> dict[str, Any]:
        return {"generators": self._generators.capture(), "shufflers": self._shufflers()}

    def _shufflers(self) -> list[Any]:
        return [generator.get_state() for generator in loaders.own_generators(self._loader)]

    def _set_shufflers(self, states: list[Any]) -> None:
        for generator, state in zip(loaders.own_generators(self._loader), states, strict=False):
            generator.set_state(state)


def _fingerprint(batches: list[Any]) -> int:
    """Of the first few values of each tensor."""
    dense = [x for x in leaves(batches) if isinstance(x, Tensor) and x.layout == torch.strided]
    return zlib.crc32(repr([x.flatten()[:64].tolist() for x in dense]).encode())
