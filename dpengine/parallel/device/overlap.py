"""Summing buckets while backward is still running."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from dpengine.parallel.device.buckets import GradientBucket
from dpengine.parallel.device.current import current_device
from dpengine.parallel.device.group import DeviceGroup
from dpengine.parallel.device.transfer import to_device

_SAMPLES = 1024  # of each bucket, for the check

_Job = tuple[Callable[[], None], "Future[None]"]


class OverlappedSum:
    """One step's sums. Each starts once every replica has handed that bucket in.

    They run in the order of `buckets`, on the `worker`, so that all devices and processes make
    the same collectives in the same order.
    """

    def __init__(
        self,
        buckets: Sequence[GradientBucket],
        group: DeviceGroup,
        sum_across_processes: Callable[[Tensor], None],
        worker: "SumWorker",
        is_checked: bool,
    ) -> None:
        self.buckets, self._group, self._worker = buckets, group, worker
        self._sum_across_processes, self._is_checked = sum_across_processes, is_checked
        self._ready: dict[GradientBucket, dict[int, list[torch.cuda.Event]]] = {
            bucket: {} for bucket in buckets
        }
        self._samples: dict[GradientBucket, list[Tensor]] = {bucket: [] for bucket in buckets}
        self._started: list[Future[None]] = []
        self._lock = threading.Lock()

    def hand_in(self, replica: int, bucket: GradientBucket) -> bool:
        """Call it after the replica's last write. Returns False for a bucket that is not listed."""
        if bucket not in self._ready or replica in self._ready[bucket]:
            return False
        flat = bucket.padded(replica)
        if self._is_checked:
            self._samples[bucket].append(_sample(flat).clone())
        events = [torch.cuda.current_stream(flat.device).record_event()] if flat.is_cuda else []
        with self._lock:
            self._ready[bucket][replica] = events
            for each in self.buckets[len(self._started) :]:
                if len(self._ready[each]) < len(each.devices):
                    break
                self._started.append(self._worker.submit(partial(self._sum, each)))
        return True

    def hand_in_all(self) -> None:
        """After backward, even a failed one, because other processes wait for every sum."""
        for bucket in self.buckets[len(self._started) :]:
            for replica in range(len(bucket.devices)):
                self.hand_in(replica, bucket)

    def wait(self) -> None:
        """Afterwards, the sums can be used on the caller's streams."""
        try:
            for future in self._started:
                future.result()
        finally:
            for gpu, stream in self._worker.streams.items():
                torch.cuda.current_stream(gpu).wait_stream(stream)

    def mismatches(self) -> list[Tensor]:
        """After `wait`, flags for sums that differ from the plain sums of the samples."""
        flags = []
        for bucket, samples in self._samples.items() if self._is_checked else ():
            total = _sample(bucket.padded(0))
            addends = torch.stack([to_device(x, total.device) for x in samples])
            self._sum_across_processes(plain := torch.stack([addends, addends.abs()]).sum(1))
            rounding = 16 * torch.finfo(total.dtype).eps * plain[1].abs()
            flags.append(torch.gt((total - plain[0]).abs(), rounding).any())
        return flags

    def _sum(self, bucket: GradientBucket) -> None:
        if any(x.done() and x.exception() for x in self._started):
            return  # another process is lost, and each further sum would wait for the timeout
        for replica, events in self._ready[bucket].items():
            for event in events:
                torch.cuda.current_stream(bucket.devices[replica]).wait_event(event)
        self._sum_across_processes(bucket.reduce(self._group))


class SumWorker:
    """A thread that does jobs in order, with a side stream current on each GPU."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]
        # With a high priority, a collective doesn't wait behind the kernels of backward.
        self.streams = {gpu: torch.cuda.Stream(gpu, priority=-1) for gpu in gpus}
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, job: Callable[[], None]) -> "Future[None]":
        if not (self._thread and self._thread.is_alive()):
            # A daemon, so that a second Ctrl-C needn't wait for a collective.
            arguments = (self._jobs, self._devices, list(self.streams.values()))
            self._thread = threading.Thread(
                None, _serve, "dpengine-reducer", arguments, daemon=True
            )
            self._thread.start()
        future: Future[None] = Future()
        self._jobs.put((job, future))
        return future


def _serve(
    jobs: "SimpleQueue[_Job | None]",
    devices: Sequence[torch.device],
    streams: Sequence[torch.cuda.Stream],
) -> None:
    with current_device(*devices), ExitStack() as stack:
        for stream in reversed(streams):
            stack.enter_context(torch.cuda.stream(stream))
        while item := jobs.get():
            job, future = item
            try:
                job()
            except Exception as error:
                future.set_exception(error)
            else:
                del job, item  # or the buffers would be freed here, perhaps as Python ends
                future.set_result(None)


def _sample(flat: Tensor) -> Tensor:
    return flat[:: 1 + len(flat) // _SAMPLES]
