"""Throughput, where the time goes, and each device's load and memory."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import torch

from dpengine.training.state import State


class Vitals:
    """Averages over the steps since the last reading.

    The tags sort after train/ and val/, because TensorBoard opens only its first two groups.
    """

    def __init__(self, state: State) -> None:
        self._restart(state)

    @property
    def age(self) -> float:
        return time.perf_counter() - self._since

    def read(self, state: State) -> dict[str, float]:
        readings = dict(self._readings(state)) if state.step > self._step else {}
        self._restart(state)
        return readings

    def _readings(self, state: State) -> Iterator[tuple[str, float]]:
        seconds, steps = self.age, state.step - self._step
        before, now = self._timings, state.timings()
        yield "vitals/steps_per_s", steps / seconds
        yield "vitals/batches_per_s", (now.batches - before.batches) / seconds
        for phase, total in now.phases.items():
            yield f"wall_ms/{phase}", 1000 * (total - before.phases.get(phase, 0)) / steps
        for index, device in enumerate(state.devices):
            busy = now.replicas[index] - before.replicas[index]
            yield f"workload/busy_{index}", _load(device, 100 * busy / seconds)
        for device in dict.fromkeys(state.devices):
            if (used := _peak_memory(device)) is not None:
                yield f"workload/mb_{str(device).replace(':', '_')}", used / 1e6

    def _restart(self, state: State) -> None:
        self._since, self._step, self._timings = time.perf_counter(), state.step, state.timings()


def _load(device: torch.device, thread_load: float) -> float:
    if device.type == "cuda":
        with suppress(Exception):  # needs NVIDIA's nvidia-ml-py
            return torch.cuda.utilization(device)
    return thread_load


def _peak_memory(device: torch.device) -> int | None:
    if device.type != "cpu":
        module = torch.get_device_module(device)
        return getattr(module, "max_memory_allocated", lambda _: None)(device)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
