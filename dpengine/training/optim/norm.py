"""The norm of many tensors together."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from dpengine import _torch_compat as compat

_SMALL = 2**13  # elements


def norm_of(tensors: Iterable[Tensor]) -> Tensor | float:
    """A tensor if they are on an accelerator. If the norm is finite, then so is every value."""
    values = [stored_values(x) if x.is_sparse else x for x in tensors]
    if not all(x.is_cpu for x in values):
        return torch.nn.utils.get_total_norm(values)
    # On the CPU, each norm has a fixed cost, which joining the small tensors saves.
    parts = [x for x in values if x.numel() > _SMALL]
    if len(parts) < len(values):
        parts.append(compat.flatten_dense_tensors([x for x in values if x.numel() <= _SMALL]))
    return math.hypot(*map(torch.linalg.vector_norm, parts))


def stored_values(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor
