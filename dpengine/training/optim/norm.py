"""The norm of many tensors together."""

import math
from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import Tensor

from dpengine import _torch_compat as compat

_SMALL = 2**13  # elements

_is_cpu = attrgetter("is_cpu")


def norm_of(tensors: Iterable[Tensor]) -> Tensor | float:
    """A tensor if they are on an accelerator. If the norm is finite, then so is every value."""
    small: list[Tensor] = []
    others: list[Tensor] = []
    for tensor in tensors:
        values = tensor if tensor.layout is torch.strided else stored_values(tensor)
        (small if values.is_cpu and values.numel() <= _SMALL else others).append(values)
    if small:  # on the CPU, each norm has a fixed cost, which joining the small tensors saves
        others.append(compat.flatten_dense_tensors(small) if small[1:] else small[0])
    if all(map(_is_cpu, others)):
        return math.hypot(*map(torch.linalg.vector_norm, others))
    return torch.nn.utils.get_total_norm(others)


def stored_values(tensor: Tensor) -> Tensor:
    """A tensor's values, without those that a sparse layout leaves out."""
    if tensor.layout is torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()
