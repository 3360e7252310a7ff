"""The process-wide random generators: Python's, numpy's, and torch's for each device."""

import ctypes
import hashlib
import random
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.device.current import current_device

States = list[Any]
"""The generators' states, in types that a weights-only load accepts."""


_WORDS = 624 * 4
"""Bytes of the Mersenne Twister's words. In its memory, its place in them follows."""


class _Generator(NamedTuple):
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class Generators:
    """The `host`'s generators, then those of the given accelerators. No other device is touched."""

    def __init__(self, devices: Iterable[torch.device], host: bool = True) -> None:
        accelerators = [device for device in dict.fromkeys(devices) if device.type != "cpu"]
        self._all = [*(_HOST if host else []), *map(_generator_of, accelerators)]

    def seed(self, seed: int) -> None:
        for generator in self._all:
            generator.seed(seed % 2**64)

    def capture(self) -> States:
        return [generator.get_state() for generator in self._all]

    def restore(self, states: States) -> None:
        """Set the states. If they come from more or fewer devices, use those that match."""
        for generator, state in zip(self._all, states, strict=False):
            generator.set_state(state)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put the generators back as they were, whatever happens inside."""
        states = self.capture()
        try:
            yield
        finally:
            self.restore(states)


def same_states(first: States, second: States) -> bool:
    return all(map(is_same_state, first, second))


def is_same_state(one: Any, other: Any) -> bool:
    return bool(torch.equal(one, other) if isinstance(one, Tensor) else one == other)


def derive_seed(numbers: Sequence[int]) -> int:
    """A seed that is unrelated to that of any other numbers, and the same on every machine."""
    text = ",".join(map(str, numbers))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class _NumpyState:
    """`get_state` is slow, so it is called only when the generator's memory has changed."""

    def __init__(self) -> None:
        self._latest: tuple[bytes, tuple[Any, ...]] | None = None

    def get(self) -> tuple[Any, ...]:
        source = np.random.mtrand.get_bit_generator()
        if not isinstance(source, np.random.MT19937):
            raise UsageError("numpy's global generator must be its usual MT19937. Leave it so.")
        memory = ctypes.string_at(source.ctypes.state_address, _WORDS + 4)
        if (latest := self._latest) and latest[0] == memory:
            return latest[1]
        full: Any = np.random.get_state()
        state = (full[0], full[1].tobytes(), *full[2:])
        # A spare normal number is kept elsewhere, and drawing it would not show.
        self._latest = None if state[3] else (memory, state)
        return state

    def set(self, state: Any) -> None:
        name, words, place, has_spare_normal, *_ = state
        source = np.random.mtrand.get_bit_generator()
        if has_spare_normal or not isinstance(source, np.random.MT19937) or len(words) != _WORDS:
            unpacked: Any = (name, np.frombuffer(words, np.uint32), *state[2:])
            np.random.set_state(unpacked)
            self._latest = None
        else:  # `set_state` reads the words one by one
            ctypes.memmove(source.ctypes.state_address, words + struct.pack("i", place), _WORDS + 4)
            np.random.mtrand.set_bit_generator(source)  # drops any spare normal number


def _generator_of(device: torch.device) -> _Generator:
    module = torch.get_device_module(device)

    def seed(seed: int) -> None:
        with current_device(device):
            module.manual_seed(seed)

    get_state, set_state = module.get_rng_state, module.set_rng_state
    return _Generator(seed, partial(get_state, device), lambda state: set_state(state, device))


_NUMPY, _TORCH = _NumpyState(), torch.default_generator
_HOST = [
    _Generator(random.seed, random.getstate, random.setstate),
    _Generator(lambda seed: np.random.seed(seed % 2**32), _NUMPY.get, _NUMPY.set),
    _Generator(_TORCH.manual_seed, _TORCH.get_state, _TORCH.set_state),
]
