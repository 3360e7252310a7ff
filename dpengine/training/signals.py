"""Ctrl-C and SIGTERM during `fit`."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dpengine.errors import Abort, ProcessError
from dpengine.parallel.world import RaisedOnAllRanks, World

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class CutShort(RaisedOnAllRanks):
    """A signal or `stop` has ended a validation, a step or the reading of a loader."""


@contextmanager
def workers_may_be_signalled(world: World) -> Iterator[None]:
    """Around reading a loader, which fails if the signal has reached its workers too."""
    try:
        yield
    except Exception as error:
        if world.own_signal is None or isinstance(error, ProcessError):
            raise
        raise CutShort from None


def until_signal(batches: Iterable[Any], world: World) -> Iterator[Any]:
    """The batches, which end in `CutShort` once any process has received a signal."""
    with workers_may_be_signalled(world):
        for batch in () if world.signal else batches:
            if world.signal:
                break
            yield batch
    if world.signal:
        raise CutShort


class Interruption:
    """Holds back the first signal, so that the run can stop between steps."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._pid = os.getpid()
        self._on_dead_child: Any = None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """On leaving, raise what the signal would have. A program's own handlers are left alone."""
        is_main = threading.current_thread() is threading.main_thread()
        taken = [n for n, usual in _DEFAULTS.items() if is_main and signal.getsignal(n) is usual]
        self._world.forget_signal()
        try:
            for number in taken:
                signal.signal(number, self._handle)
            yield
        finally:
            for number in taken:
                signal.signal(number, _DEFAULTS[number])
            if self._on_dead_child:
                signal.signal(signal.SIGCHLD, self._on_dead_child)
        if received := self._world.signal or self._world.own_signal:
            raise KeyboardInterrupt if received == signal.SIGINT else SystemExit(128 + received)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:
            # A forked loader worker gets the terminal's Ctrl-C too, and must outlast the step.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif self._world.own_signal is None:
            self._world.receive_signal(number)
            # Schedulers signal the loader's workers too, and at their death torch would raise in
            # the middle of the step.
            if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
                self._on_dead_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            with suppress(OSError):  # not print, which this may have interrupted
                os.write(2, b"\nStopping after this step. Press Ctrl-C to stop at once.\n")
        elif number == signal.SIGINT:
            raise Abort
