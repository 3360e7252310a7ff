"""Which replicas' threads may run, and how they exchange values without a deadlock."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from traceback import format_stack, walk_stack
from types import FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Choice = Callable[[Mapping[Any, Mapping[int, Any]]], Any]
"""Picks the key of the collective to complete first, given each job's value for each."""

_POLL_SECONDS = 0.5
_WAITS_FOR_A_THREAD = {
    method.__code__ for method in (threading.Barrier.wait, threading.Event.wait, queue.Queue.get)
}
_this_thread = threading.local()


class Abandoned(BaseException):
    """Unwinds a job that would wait for one that has failed."""


class Member(NamedTuple):
    rendezvous: "Rendezvous"
    replica: int


def current_member() -> Member | None:
    """The calling thread's place in a rendezvous, if it is running a replica's job."""
    return getattr(_this_thread, "member", None)


class _Collective:
    def __init__(self) -> None:
        self.contributions: dict[int, Any] = {}
        self.outcome: list[Any] = []


class Rendezvous:
    """The jobs of one pass. They run side by side, or if `is_serial` from the lowest number on.

    Jobs can exchange values in collectives. A collective completes when every job has either
    reached one or finished, with the jobs that came to it. So it cannot deadlock.
    """

    collectives: Any = None
    """What answers the jobs' calls of `all_gather` and `all_sum`. Without it, they do nothing."""

    def __init__(
        self,
        size: int,
        is_serial: bool = False,
        on_turn: Callable[[int], None] = lambda index: None,
        choose: Choice = min,
        may_go_parallel: bool = False,
        timeout: float | None = None,
    ) -> None:
        """With `may_go_parallel`, serial jobs are all released if one seems to wait for another.

        A job waits in a collective for `timeout` seconds at most.
        """
        self._timeout = timeout
        self.is_serial = is_serial
        self._on_turn = on_turn
        self._choose = choose
        self._poll_seconds = _POLL_SECONDS if may_go_parallel else None
        self._changed = threading.Condition()
        self._ready = set(range(size))
        self._running: set[int] = set()
        self._collectives: dict[Any, _Collective] = {}
        self._threads: dict[int, int] = {}
        self._abandoned = False
        self.seconds = [0.0] * size
        """Once the jobs have ended: for how long each ran, without its waits."""
        self._admit()

    @contextmanager
    def member(self, index: int) -> Iterator[None]:
        """Around a job, on its thread. If the job fails, the caller must call `abandon`."""
        outer, _this_thread.member = current_member(), Member(self, index)
        try:
            with self._changed:
                self._threads[index] = threading.get_ident()
                self._await_turn(index)
            yield
            with self._changed:
                self._pause(index)
        finally:
            _this_thread.member = outer

    def exchange(
        self, index: int, key: Any, value: Any, combine: Callable[[dict[int, Any]], T]
    ) -> T:
        """Hand in a value. All who come with this key get one `combine` of the values by job."""
        with self._changed:
            collective = self._collectives.setdefault(key, _Collective())
            collective.contributions[index] = value
            self._pause(index)
            self._await_turn(index, self._timeout)
            if not collective.outcome:
                collective.outcome.append(combine(dict(sorted(collective.contributions.items()))))
            outcome: T = collective.outcome[0]
            return outcome

    def stacks(self) -> dict[int, str]:
        """Where each job is that is neither waiting nor finished."""
        with self._changed:
            return {index: "".join(format_stack(top, 12)) for index, top in self._tops().items()}

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()

    def _pause(self, index: int) -> None:
        self._running.remove(index)
        self.seconds[index] += time.perf_counter()
        if self._collectives and not self._running and not self._ready:
            waiting = {
                key: collective.contributions for key, collective in self._collectives.items()
            }
            self._ready = set(self._collectives.pop(self._choose(waiting)).contributions)
        if self._admit():
            self._changed.notify_all()

    def _admit(self) -> bool:
        if not self._ready or (self.is_serial and self._running):
            return False
        admitted = {min(self._ready)} if self.is_serial else set(self._ready)
        self._ready -= admitted
        self._running |= admitted
        for index in admitted:
            self.seconds[index] -= time.perf_counter()
        return True

    def _await_turn(self, index: int, timeout: float | None = None) -> None:
        waited = 0.0  # counted, since the clock also runs while the process is suspended
        while index not in self._running and not self._abandoned:
            interval = self._poll_seconds or (timeout and timeout / 10)
            if self._changed.wait(interval) or not interval:
                continue
            waited += interval
            if timeout and waited >= timeout:
                stacks = "".join(self.stacks().values())
                raise TimeoutError(
                    f"Replica {index} waited {timeout:g} s in a collective for a replica that "
                    f"is stuck here, perhaps on a lock that the waiting one holds:\n{stacks}"
                )
            if self._poll_seconds and self._runner_waits_for_a_thread():
                self.is_serial, self._poll_seconds = False, None
                self._admit()
                self._changed.notify_all()
        if self._abandoned:
            raise Abandoned
        if self.is_serial:
            self._on_turn(index)

    def _runner_waits_for_a_thread(self) -> bool:
        frames = [frame for top in self._tops().values() for frame, _ in islice(walk_stack(top), 4)]
        return any(frame.f_code in _WAITS_FOR_A_THREAD for frame in frames)

    def _tops(self) -> dict[int, FrameType]:
        frames = sys._current_frames()
        threads = {index: self._threads.get(index, 0) for index in sorted(self._running)}
        return {index: frames[thread] for index, thread in threads.items() if thread in frames}


class SoloRendezvous(Rendezvous):
    """The rendezvous of a single job, which needs no locks."""

    def __init__(self, on_turn: Callable[[int], None], choose: Choice = min) -> None:
        self.is_serial, self._on_turn, self._choose = True, on_turn, choose
        self._running, self._threads = set(), {}
        self.seconds = [0.0]

    @contextmanager
    def member(self, index: int) -> Iterator[None]:
        outer, _this_thread.member = current_member(), Member(self, index)
        self._running, self._threads = {index}, {index: threading.get_ident()}
        started = time.perf_counter()
        try:
            self._on_turn(index)
            yield
        finally:
            _this_thread.member, self._running = outer, set()
            self.seconds[index] += time.perf_counter() - started

    def exchange(
        self, index: int, key: Any, value: Any, combine: Callable[[dict[int, Any]], T]
    ) -> T:
        started = time.perf_counter()
        self._choose({key: {index: value}})  # which may wait for other processes
        self.seconds[index] -= time.perf_counter() - started
        return combine({index: value})

    def stacks(self) -> dict[int, str]:
        return {index: "".join(format_stack(top, 12)) for index, top in self._tops().items()}

    def abandon(self) -> None:
        pass
