"""Allocates large CPU tensors with few page faults.

Page faults are slow, and they take a lock that all threads share.
"""

import math
import threading

import numpy as np
import torch
from torch import Tensor

_MAPPED = 2**25
"""From this size on, glibc takes fresh pages for a block, which leaves no hole in its heap."""
_MOST_SPARE = 2**24
"""Scratch that is more than this too large is given up, or it would add to a step's peak."""
_CACHE_LINE = 64

_this_thread = threading.local()


def empty(like: Tensor, *shape: int) -> Tensor:
    """As `like.new_empty`."""
    size = math.prod(shape) * like.itemsize
    if not like.is_cpu or size < _MAPPED:
        return like.new_empty(shape)
    storage = _allocate(size).untyped_storage()
    return like.new_empty(0).set_(storage).resize_(shape)  # a view couldn't be changed in place


def scratch(like: Tensor, count: int) -> Tensor:
    """Room for so many values, until the next call. On the CPU, each thread keeps its own."""
    if not like.is_cpu:
        return like.new_empty(count)
    size = count * like.itemsize
    memory: Tensor | None = getattr(_this_thread, "memory", None)
    if memory is None or not size <= len(memory) <= max(size + _MOST_SPARE, _MAPPED):
        with torch.inference_mode(False):
            memory = _this_thread.memory = _allocate(max(size + _MOST_SPARE // 4, _MAPPED))
    return memory[:size].view(like.dtype)


def _allocate(size: int) -> Tensor:
    """Bytes from NumPy, which asks Linux for huge pages where torch doesn't."""
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + size])
