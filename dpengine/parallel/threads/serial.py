"""Whether replicas run side by side or one at a time, and which random numbers each draws."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

import torch

from dpengine.parallel.threads import switches
from dpengine.parallel.threads.generators import Generators, States, same_states
from dpengine.parallel.threads.rendezvous import Choice, Rendezvous, SoloRendezvous
from dpengine.parallel.world import RaisedOnAllRanks

T = TypeVar("T")

RENDEZVOUS_TIMEOUT_SECONDS = 600.0

_debugging = ContextVar("one_at_a_time", default=False)


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Make the replicas run one at a time, inside a `with` block.

    Use it with a debugger, or for code that is not thread-safe. Inside the block, replicas wait
    for each other at a collective without a time limit.

    Yields:
        Nothing. Write `with dp.one_at_a_time():` around the call of `fit` or of the model.
    """
    token = _debugging.set(True)
    try:
        yield
    finally:
        _debugging.reset(token)


def is_debugging() -> bool:
    return _debugging.get()


def rendezvous_timeout() -> float | None:
    return None if _debugging.get() else RENDEZVOUS_TIMEOUT_SECONDS


class RetryStep(RaisedOnAllRanks):
    """The results can't be trusted, for a reason that has now been learnt. Undo and try again."""


class ObservedBehavior:
    """What the code that replicas run has been seen to do."""

    def __init__(self) -> None:
        self.has_run = False
        self.draws = False
        """Whether it has drawn from a generator that replicas share."""
        self.flips_switches = False
        """Whether it has changed a setting that holds for the whole process."""
        self.edits_batches = False


class SerialPolicy:
    """Decides how the jobs of one round run, in its forward and then in its backward pass.

    The first time, they run one at a time, because libraries set things up in their first call.
    They also do so from the moment that they have drawn from a generator that they share, or have
    flipped one of torch's process-wide switches.

    With `seeds`, shard i draws a stream of its own on whichever device it is, and the caller's
    generators are left as they were. For that, use it as a context manager.
    """

    def __init__(
        self,
        devices: Sequence[torch.device],
        behavior: ObservedBehavior,
        seeds: Sequence[int] = (),
        *,
        forced: bool = False,
    ) -> None:
        self._devices, self._behavior, self._seeds = devices, behavior, seeds
        is_unsafe = forced or behavior.draws or behavior.flips_switches
        self._required = is_unsafe or len(seeds) == 1 or is_debugging()
        self.observes = len(devices) > 1 and not (behavior.has_run or forced)
        """Whether each job should be run through `observed`."""
        self._switches = switches.read() if len(devices) > 1 else None
        self._paused_switches: dict[int, list[Any]] = {}
        self._is_serial = self._required or not behavior.has_run
        self._shared, self._own = _generators_of(tuple(devices))
        self._watching = len(devices) > 1 and not behavior.draws
        self._at_start = self._expected = self._shared.capture()
        self._holder: int | None = None
        self._paused: dict[int, States] = {}
        self._borrowed: list[tuple[Generators, States]] = []
        self.race: str | None = None
        """What jobs did that they must not do side by side, if they did."""

    def __enter__(self) -> "SerialPolicy":
        for index, own in self._own.items():
            if index < len(self._seeds):
                self._borrowed.append((own, own.capture()))
                own.seed(self._seeds[index])
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._holder is not None or self.race or error_type:
            self._shared.restore(self._at_start)
        if error_type and self._switches:
            switches.restore(self._switches)
        for own, states in self._borrowed:
            own.restore(states)

    def begin_pass(self, jobs: int, choose: Choice = min) -> Rendezvous:
        """Return the rendezvous for the thread pool to run the jobs under."""
        if len(self._devices) == 1:
            return SoloRendezvous(self._hand_over, choose)
        may_go_parallel = self._is_serial and not self._required
        timeout = rendezvous_timeout()
        return Rendezvous(jobs, self._is_serial, self._hand_over, choose, may_go_parallel, timeout)

    def observed(self, job: Callable[[], T]) -> T:
        """Run a job, and notice the draws and the switches that it undoes before it ends."""
        with switches.observed(self._inspect_switches, self._inspect):
            return job()

    def end_pass(self, rendezvous: Rendezvous) -> None:
        """Learn from a pass that has succeeded."""
        if self._watching:
            self._inspect()
            if self._behavior.draws and not rendezvous.is_serial:
                self.race = "the replicas began to draw from a random generator that they share"
        if self._switches and not rendezvous.is_serial:
            self._inspect_switches()
            if self._behavior.flips_switches:
                switches.restore(self._switches)
                self.race = "the replicas began to change a setting of torch's that they share"
        self._is_serial = rendezvous.is_serial
        self._behavior.has_run = True

    def _hand_over(self, index: int) -> None:
        """Load the shared generators with this shard's stream, and give it its own switches."""
        if index == self._holder or index >= len(self._seeds):
            return
        if self._holder is not None:
            self._paused[self._holder] = self._inspect()
            if self._switches and self._behavior.flips_switches:
                self._paused_switches[self._holder] = switches.read()
                switches.restore(self._paused_switches.get(index, self._switches))
        self._holder, self._expected = index, []  # `observed` must not take this for a draw
        if index in self._paused:
            self._shared.restore(self._paused[index])
        else:
            self._shared.seed(self._seeds[index])
        if self._watching:
            self._expected = self._shared.capture()

    def _inspect_switches(self) -> None:
        self._behavior.flips_switches |= switches.read() != self._switches

    def _inspect(self) -> States:
        states = self._shared.capture()
        if self._watching and not same_states(states, self._expected):
            self._behavior.draws = True
        return states


@lru_cache(maxsize=64)
def _generators_of(devices: tuple[torch.device, ...]) -> tuple[Generators, dict[int, Generators]]:
    """The generators that replicas share, and those that a replica has to itself."""
    shared = Generators(device for device in devices if devices.count(device) > 1)
    alone = [i for i, x in enumerate(devices) if x.type != "cpu" and devices.count(x) == 1]
    return shared, {index: Generators([devices[index]], host=False) for index in alone}
