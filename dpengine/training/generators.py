"""The process-wide random generators: torch's, numpy's and Python's."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from dpengine.parallel.thread_state import current_device

States = dict[str, Any]
"""The generators' states, in types that a weights-only load accepts."""


class Generators:
    """The host's generators and those of the given devices. Other devices are never touched."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._accelerators = [device for device in dict.fromkeys(devices) if device.type != "cpu"]

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for offset, device in enumerate(self._accelerators):  # or dropout masks would coincide
            with current_device(device):
                torch.get_device_module(device).manual_seed((seed + offset) % 2**64)

    def capture(self) -> States:
        numpy_state: Any = np.random.get_state()
        return {
            "python": random.getstate(),
            "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
            "torch": torch.get_rng_state(),
            "devices": [torch.get_device_module(d).get_rng_state(d) for d in self._accelerators],
        }

    def restore(self, states: States) -> None:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        torch.set_rng_state(states["torch"])
        for device, state in zip(self._accelerators, states["devices"], strict=False):
            torch.get_device_module(device).set_rng_state(state, device)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put the generators back as they were, whatever happens inside."""
        states = self.capture()
        try:
            yield
        finally:
            self.restore(states)
