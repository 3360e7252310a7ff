"""Long-lived threads, one per replica."""

import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from dpengine.parallel.thread_state import ThreadState, current_device

T = TypeVar("T")


class Workers:
    """Runs job i with device i current, always on the same thread. For one caller at a time.

    CPU replicas divide the caller's intra-op threads among them. The caller itself runs the first
    job unless that would mean changing its thread count, which is too slow to do every step.
    """

    def __init__(self) -> None:
        self._inboxes: dict[int, SimpleQueue[_Task | None]] = {}
        self._pid = os.getpid()
        weakref.finalize(self, _dismiss, self._inboxes)

    def run(self, jobs: Sequence[Callable[[], T]], devices: Sequence[torch.device]) -> list[T]:
        """The jobs' results, or the first job's error once every job has ended.

        Devices beyond the last job stay idle, and keep their share of the cores.
        """
        cores = torch.get_num_threads()
        tasks = [
            _Task(job, index, devices[index], _share(cores, index, devices))
            for index, job in enumerate(jobs)
        ]
        own = tasks[0] if tasks and tasks[0].cores == cores else None
        handed_out = []
        try:
            for task in tasks:
                if task is not own:
                    task.inherit_thread_state()
                    self._inbox(task.index).put(task)
                    handed_out.append(task)
            if own:
                own.run()
            for task in handed_out:
                task.done.wait()
        finally:
            # Even after Ctrl-C, no job may go on using the model behind the caller's back.
            for task in handed_out:
                task.done.wait()
            # Setting a worker's count also sets the default for threads yet to start.
            if torch.get_num_threads() != cores or any(task.set_cores for task in tasks):
                torch.set_num_threads(cores)
        return _results(tasks)

    def _inbox(self, index: int) -> "SimpleQueue[_Task | None]":
        if self._pid != os.getpid():  # threads don't survive a fork
            self._inboxes.clear()
            self._pid = os.getpid()
        if index not in self._inboxes:
            inbox: SimpleQueue[_Task | None] = SimpleQueue()
            name = f"dpengine-replica-{index}"
            threading.Thread(target=_serve, args=(inbox,), name=name, daemon=True).start()
            self._inboxes[index] = inbox
        return self._inboxes[index]


class _Task:
    def __init__(
        self, job: Callable[[], Any], index: int, device: torch.device, cores: int
    ) -> None:
        self.job: Callable[[], Any] | None = job
        self.index, self.device, self.cores = index, device, cores
        self.set_cores = False
        self.result: Any = None
        self.error: BaseException | None = None

    def inherit_thread_state(self) -> None:
        self.done = threading.Event()
        self._state = ThreadState(self.device)
        self._context = contextvars.copy_context()

    def run(self) -> None:
        assert self.job is not None
        try:
            with current_device(self.device):
                self.result = self.job()
        except BaseException as error:
            self.error = error
        finally:
            self.job = None

    def run_as_worker(self) -> None:
        try:
            # Checked for every job, because libraries such as MinkowskiEngine reset it.
            if torch.get_num_threads() != self.cores:
                torch.set_num_threads(self.cores)
                self.set_cores = True
            # The device comes first: leaving a stream restores the device that was current.
            with current_device(self.device), self._state.applied():
                self._context.run(self.run)
        except BaseException as error:
            self.error = error
        finally:
            self.done.set()


def _share(cores: int, index: int, devices: Sequence[torch.device]) -> int:
    if devices[index].type != "cpu":
        return cores
    each, spare = divmod(cores, devices.count(devices[index]))
    return max(1, each + (devices[:index].count(devices[index]) < spare))


def _results(tasks: Sequence[_Task]) -> list[Any]:
    failed = next((task for task in tasks if task.error is not None), None)
    if failed is None:
        return [task.result for task in tasks]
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


def _dismiss(inboxes: "dict[int, SimpleQueue[_Task | None]]") -> None:
    for inbox in inboxes.values():
        inbox.put(None)
