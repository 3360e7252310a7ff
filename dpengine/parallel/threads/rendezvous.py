"""Who among the replicas' threads may run, and who waits for whom."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping
from itertools import islice
from traceback import format_stack, walk_stack
from types import FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Choice = Callable[[Mapping[Any, Mapping[int, Any]]], Any]
"""Picks the key of the meeting to hold first, given what each job has brought to each."""

_PATIENCE_SECONDS = 0.5
_WAITS_FOR_A_THREAD = {
    method.__code__ for method in (threading.Barrier.wait, threading.Event.wait, queue.Queue.get)
}
_this_thread = threading.local()


class Abandoned(BaseException):
    """Unwinds a job that would wait for one that has failed."""


class Seat(NamedTuple):
    rendezvous: "Rendezvous"
    replica: int


def seat() -> Seat | None:
    """Where the calling thread's job sits, if it runs one."""
    return getattr(_this_thread, "seat", None)


class _Meeting:
    def __init__(self) -> None:
        self.contributions: dict[int, Any] = {}
        self.outcome: list[Any] = []


class Rendezvous:
    """The jobs of one hand-out. They run side by side, or `in_turns` from the lowest number.

    Jobs can meet to exchange values. A meeting never waits for a particular job: it is held, with
    whoever has come, once no job can go on. So idle, finished and failed jobs block nobody.
    """

    def __init__(
        self,
        size: int,
        is_serial: bool = False,
        on_turn: Callable[[int], None] = lambda index: None,
        choose: Choice = min,
        impatient: bool = False,
        timeout: float | None = None,
    ) -> None:
        """An `impatient` crew gives up turns if a job seems to wait for another by itself.

        Meetings wait `timeout` seconds at most.
        """
        self._timeout = timeout
        self.is_serial = is_serial
        self._on_turn = on_turn
        self._choose = choose
        self._patience = _PATIENCE_SECONDS if impatient else None
        self._changed = threading.Condition()
        self._ready = set(range(size))
        self._running: set[int] = set()
        self._meetings: dict[Any, _Meeting] = {}
        self._threads: dict[int, int] = {}
        self._abandoned = False
        self.seconds = [0.0] * size
        """Once the jobs have ended: for how long each ran, without its waits."""
        self._admit()

    def serve(self, index: int, job: Callable[[], T]) -> T:
        """Run a job on the calling thread. If it fails, the caller must `abandon` the crew."""
        outer, _this_thread.seat = seat(), Seat(self, index)
        try:
            with self._changed:
                self._threads[index] = threading.get_ident()
                self._await_turn(index)
            result = job()
            with self._changed:
                self._step_aside(index)
            return result
        finally:
            _this_thread.seat = outer

    def meet(self, index: int, key: Any, value: Any, combine: Callable[[dict[int, Any]], T]) -> T:
        """Hand in a value. All who come with this key get one `combine` of the values by job."""
        with self._changed:
            meeting = self._meetings.setdefault(key, _Meeting())
            meeting.contributions[index] = value
            self._step_aside(index)
            self._await_turn(index, self._timeout)
            if not meeting.outcome:
                meeting.outcome.append(combine(dict(sorted(meeting.contributions.items()))))
            outcome: T = meeting.outcome[0]
            return outcome

    def stacks(self) -> dict[int, str]:
        """Where each job is that is neither waiting nor finished."""
        with self._changed:
            return {index: "".join(format_stack(top, 12)) for index, top in self._tops().items()}

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()

    def _step_aside(self, index: int) -> None:
        self._running.remove(index)
        self.seconds[index] += time.perf_counter()
        if self._meetings and not self._running and not self._ready:
            waiting = {key: meeting.contributions for key, meeting in self._meetings.items()}
            self._ready = set(self._meetings.pop(self._choose(waiting)).contributions)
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
        waited = 0.0  # in naps, since the clock also runs while the process is suspended
        while index not in self._running and not self._abandoned:
            nap = self._patience or (timeout and timeout / 10)
            if self._changed.wait(nap) or not nap:
                continue
            waited += nap
            if timeout and waited >= timeout:
                stacks = "".join(self.stacks().values())
                raise TimeoutError(
                    f"Replica {index} waited {timeout:g} s at a synced layer for a replica that "
                    f"is stuck here, perhaps on a lock that the waiting one holds:\n{stacks}"
                )
            if self._patience and self._runner_waits_for_a_thread():
                self.is_serial, self._patience = False, None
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
    """A crew of one, which needs no locks: it always has the turn, and meets only itself."""

    def __init__(self, on_turn: Callable[[int], None]) -> None:
        self.is_serial, self._on_turn = True, on_turn
        self._running, self._threads = set(), {}
        self.seconds = [0.0]

    def serve(self, index: int, job: Callable[[], T]) -> T:
        outer, _this_thread.seat = seat(), Seat(self, index)
        self._running, self._threads = {index}, {index: threading.get_ident()}
        started = time.perf_counter()
        try:
            self._on_turn(index)
            return job()
        finally:
            _this_thread.seat, self._running = outer, set()
            self.seconds[index] = time.perf_counter() - started

    def meet(self, index: int, key: Any, value: Any, combine: Callable[[dict[int, Any]], T]) -> T:
        return combine({index: value})

    def stacks(self) -> dict[int, str]:
        return {index: "".join(format_stack(top, 12)) for index, top in self._tops().items()}

    def abandon(self) -> None:
        pass
