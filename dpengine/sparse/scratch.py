"""Working memory that outlives a layer's call."""

import math
import threading

import torch
from torch import Tensor

_this_thread = threading.local()


def scratch(name: str, like: Tensor, *shape: int) -> Tensor:
    """An empty tensor, good until this name is next asked for. CPU threads each keep their own.

    Blocks this large come fresh from the system, page by page, under a lock that threads share.
    """
    if not like.is_cpu:
        return like.new_empty(shape)
    size = math.prod(shape) * like.itemsize
    memory: Tensor | None = getattr(_this_thread, name, None)
    if memory is None or len(memory) <= size:
        with torch.inference_mode(False):
            memory = like.new_empty(size + size // 4 + 1, dtype=torch.uint8)
        setattr(_this_thread, name, memory)
    return memory[:size].view(like.dtype).view(shape)
