"""A prefetched result, and the random draws that loading it made."""

from collections.abc import Callable
from typing import Generic, TypeVar

from dpengine.log import warn
from dpengine.parallel.threads.generators import Generators, States, is_same_state

T = TypeVar("T")


class Prefetched(Generic[T]):
    """Keeps what `load` gave or raised, and which random numbers it drew."""

    def __init__(self, load: Callable[[], T], generators: Generators) -> None:
        before = generators.capture()
        try:
            self._outcome: T | Exception = load()
        except Exception as error:
            self._outcome = error
        pairs = enumerate(zip(before, generators.capture(), strict=True))
        self._drawn = {index: pair for index, pair in pairs if not is_same_state(*pair)}

    @property
    def has_failed(self) -> bool:
        return isinstance(self._outcome, Exception)

    def result(self) -> T:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def rewound(self, states: States) -> States:
        """The generators' present states, without those draws."""
        states = list(states)
        for index, (before, after) in self._drawn.items():
            if not is_same_state(states[index], after):
                warn(
                    "A hook draws from the global generator that the loader's sampler draws from, "
                    "so a resumed run will differ. Give one of them a generator of its own."
                )
            states[index] = before
        return states
