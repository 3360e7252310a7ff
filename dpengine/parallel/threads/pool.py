"""Long-lived threads, one per replica."""

import atexit
import contextvars
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from operator import attrgetter
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from dpengine.errors import Abort
from dpengine.parallel.device.current import current_device
from dpengine.parallel.threads.rendezvous import Abandoned, Rendezvous
from dpengine.parallel.threads.thread_state import ThreadState

T = TypeVar("T")

_dismissed: list[threading.Thread] = []
_set_cores = attrgetter("set_cores")


class ReplicaThreadPool:
    """Runs job i with device i current, always on the same thread. For one caller at a time.

    CPU replicas divide the caller's intra-op threads among them. The caller itself runs the first
    job unless that would mean changing its thread count, which empties oneDNN's caches.
    """

    def __init__(self) -> None:
        self._inboxes: dict[int, SimpleQueue[_Task | None]] = {}
        self._threads: list[threading.Thread] = []
        self._pid = os.getpid()
        self._handed_out: list[_Task] = []
        self._cores: int | None = None
        self.rendezvous: Rendezvous | None = None
        """That of the jobs which are running now."""
        self.passes = 0
        """How often `run` has been called."""
        self.seconds: dict[int, float] = defaultdict(float)
        """How long each replica has worked, in all."""
        self.stalled_seconds = 0.0
        """How long a replica that worked beside others did so without a core, on average."""
        # At exit, a thread that is dismissed could still be running when Python ends.
        weakref.finalize(self, _dismiss, self._inboxes, self._threads).atexit = False

    def run(
        self,
        jobs: Sequence[Callable[[], T]],
        devices: Sequence[torch.device],
        rendezvous: Rendezvous | None = None,
        all_cores: bool = False,
        on_caller: bool = False,
    ) -> list[T]:
        """The jobs' results, or the first job's error once every job has ended.

        Devices beyond the last job stay idle, and keep their share of the cores. Jobs that run
        one at a time may have `all_cores`. With `on_caller`, the caller runs every job itself, so
        they must not wait for each other.
        """
        threads, rendezvous = torch.get_num_threads(), rendezvous or Rendezvous(len(jobs))
        cores = self._cores or threads
        shares = [cores] * len(jobs) if all_cores else _shares(cores, tuple(devices))
        tasks = [_Task(job, rendezvous, i, devices, shares[i]) for i, job in enumerate(jobs)]
        own = len(tasks) if on_caller else int(bool(tasks) and shares[0] == threads)
        self.rendezvous, self.passes = rendezvous, self.passes + 1
        try:
            if others := tasks[own:]:
                self._hand_out(others, devices)
            for task in tasks[:own]:
                task.run()
            self.wait()
        except BaseException as error:
            rendezvous.abandon()
            if not isinstance(error, Abort):
                self.wait()  # no job may go on using the model behind the caller's back
            raise
        finally:
            self.rendezvous = None
            # Setting a worker's count also sets the default for threads yet to start.
            if torch.get_num_threads() != threads or any(map(_set_cores, tasks)):
                torch.set_num_threads(threads)
        results = _results(tasks)
        for index, seconds in enumerate(rendezvous.seconds):
            self.seconds[index] += seconds
        if not rendezvous.is_serial and others:
            stalled = sum(rendezvous.seconds) - sum(task.core_seconds for task in tasks)
            self.stalled_seconds += stalled / len(tasks)
        return results

    @contextmanager
    def caller_as_first(self, devices: Sequence[torch.device]) -> Iterator[None]:
        """Inside, the caller has just the first CPU replica's share of the cores, and runs its job.

        After parallel work, OpenMP's idle threads spin for milliseconds on the replicas' cores.
        """
        self._cores = cores = torch.get_num_threads()
        try:
            if (share := _shares(cores, tuple(devices))[0]) != cores:
                torch.set_num_threads(share)
            yield
        finally:
            self._cores = None
            if torch.get_num_threads() != cores:
                torch.set_num_threads(cores)

    def wait(self) -> None:
        """Wait until every job has ended. Only an `Abort` can leave jobs running after `run`."""
        while self._handed_out:
            # Not in one wait: Python would miss a signal that came just before it began.
            if self._handed_out[-1].has_ended(within=0.1):
                self._handed_out.pop()

    def _hand_out(self, tasks: Sequence["_Task"], devices: Sequence[torch.device]) -> None:
        state = ThreadState(devices)
        for task in tasks:
            inbox = self._inbox(task.index)
            task.inherit(state)
            inbox.put(task)
            self._handed_out.append(task)

    def _inbox(self, index: int) -> "SimpleQueue[_Task | None]":
        if self._pid != os.getpid():  # threads don't survive a fork
            self._inboxes.clear()
            self._handed_out.clear()
            self._pid = os.getpid()
        if index not in self._inboxes:
            inbox: SimpleQueue[_Task | None] = SimpleQueue()
            name = f"dpengine-replica-{index}"
            thread = threading.Thread(target=_serve, args=(inbox,), name=name, daemon=True)
            thread.start()
            self._threads.append(thread)
            self._inboxes[index] = inbox
        return self._inboxes[index]


class _Task:
    def __init__(
        self,
        job: Callable[[], Any],
        rendezvous: Rendezvous,
        index: int,
        devices: Sequence[torch.device],
        cores: int,
    ) -> None:
        self.job: Callable[[], Any] | None = job
        self.rendezvous, self.index, self.device, self.cores = (
            rendezvous,
            index,
            devices[index],
            cores,
        )
        self._devices = devices
        self.set_cores = False
        self.core_seconds = 0.0
        self.result: Any = None
        self.error: BaseException | None = None

    def inherit(self, state: ThreadState) -> None:
        self._ended = False
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._state = state
        self._context = contextvars.copy_context()

    def run(self) -> None:
        assert self.job is not None
        clock = float if self.rendezvous.is_serial else time.thread_time  # saves a system call
        try:
            started = clock()
            with current_device(self.device, *self._devices), self.rendezvous.member(self.index):
                self.result = self.job()
            self.core_seconds = clock() - started
        except Abandoned:
            pass
        except Abort:
            raise
        except BaseException as error:
            self.error = error
            self.rendezvous.abandon()
        finally:
            self.job = None

    def run_as_worker(self) -> None:
        try:
            # Checked for every job, because libraries such as MinkowskiEngine reset it.
            if torch.get_num_threads() != self.cores:
                torch.set_num_threads(self.cores)
                self.set_cores = True
            # The device comes first: leaving a stream restores the device that was current.
            with current_device(self.device, *self._devices), self._state.applied():
                self._context.run(self.run)
        except BaseException as error:
            self.error = error
            self.rendezvous.abandon()
        finally:
            self._ended = True
            self._unfinished.release()

    def has_ended(self, within: float) -> bool:
        return self._ended or self._unfinished.acquire(timeout=within)


@lru_cache(maxsize=64)
def _shares(cores: int, devices: tuple[torch.device, ...]) -> list[int]:
    return [_share(cores, index, devices) for index in range(len(devices))]


def _share(cores: int, index: int, devices: Sequence[torch.device]) -> int:
    if devices[index].type != "cpu":
        return cores
    each, spare = divmod(cores, devices.count(devices[index]))
    return max(1, each + (devices[:index].count(devices[index]) < spare))


def _results(tasks: Sequence[_Task]) -> list[Any]:
    results = [task.result for task in tasks if task.error is None]
    if len(results) == len(tasks):
        return results
    failed = next(task for task in tasks if task.error is not None)
    try:
        assert failed.error is not None
        failed.error.add_note(f"Raised by replica {failed.index} on {failed.device}.")
        raise failed.error
    finally:
        # The traceback holds the tasks. Emptied, they form no cycle that keeps activations alive.
        for task in tasks:
            task.result = task.error = None


def _serve(inbox: "SimpleQueue[_Task | None]") -> None:
    while task := inbox.get():
        task.run_as_worker()
        del task  # or its result would live until the next job


def _dismiss(
    inboxes: "dict[int, SimpleQueue[_Task | None]]", threads: list[threading.Thread]
) -> None:
    for inbox in inboxes.values():
        inbox.put(None)
    _dismissed[:] = [thread for thread in (*_dismissed, *threads) if thread.is_alive()]
    atexit.unregister(_let_threads_end)
    atexit.register(_let_threads_end)


def _let_threads_end() -> None:
    """Join old threads. A thread that frees a tensor as Python shuts down aborts the process."""
    for thread in _dismissed:
        thread.join(1)
