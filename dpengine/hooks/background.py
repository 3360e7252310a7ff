"""Slow work, done beside training."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable


class Background:
    """Runs jobs in order on a daemon thread, so that a second Ctrl-C need not wait for them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition()
        self.errors: deque[Exception] = deque()
        """What jobs raised, for the owner to take."""

    def submit(self, job: Callable[[], object]) -> None:
        with self._changed:
            self._jobs.append(job)
            if len(self._jobs) == 1:
                run = contextvars.copy_context().run
                threading.Thread(
                    target=run, args=[self._work], name=self._name, daemon=True
                ).start()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)

    def _work(self) -> None:
        while True:
            try:
                self._jobs[0]()
            except Exception as error:
                self.errors.append(error)
            with self._changed:
                self._jobs.popleft()
                if not self._jobs:
                    self._changed.notify_all()
                    return
