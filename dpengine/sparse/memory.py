"""Large CPU tensors with few page faults, which are slow and take a lock that threads share."""

import math
import threading

import numpy as np
import torch
from torch import Tensor

_SPARE_BYTES = 2**24
"""The most that is kept beyond a request, so that one wide layer doesn't raise a step's peak."""
_CACHE_LINE = 64

_this_thread = threading.local()


def empty(like: Tensor, *shape: int) -> Tensor:
    """As `like.new_empty`."""
    if not like.is_cpu:
        return like.new_empty(shape)
    return like.new_empty(0).set_(_allocate(math.prod(shape) * like.itemsize), 0, shape)


def scratch(name: str, like: Tensor, *shape: int) -> Tensor:
    """An empty tensor, good until this name is next asked for. CPU threads each keep their own."""
    if not like.is_cpu:
        return like.new_empty(shape)
    size = math.prod(shape) * like.itemsize
    memory: torch.UntypedStorage | None = getattr(_this_thread, name, None)
    if memory is None or not size <= memory.nbytes() <= size + _SPARE_BYTES:
        memory = _allocate(size + min(size, _SPARE_BYTES) // 4)
        setattr(_this_thread, name, memory)
    return like.new_empty(0).set_(memory, 0, shape)


def _allocate(size: int) -> torch.UntypedStorage:
    """Unlike torch, NumPy asks Linux for huge pages."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + size]).untyped_storage()
