"""What two batches must have in common for one graph to serve both."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.batch.containers import entries, path_to
from dpengine.parallel.batchnorm.padding import RowCount

_CONSTANTS = (type(None), bool, int, float, str, bytes, Enum, torch.dtype, torch.device)

Signature = tuple[tuple[str, object], ...]
"""For each part of a batch, its path and its description."""


class NotCapturable(Exception):  # noqa: N818
    """The step can't be replayed. The message completes "because ..."."""


def signature_of(value: Any, path: str = "batch") -> Signature:
    """The containers' types, each tensor's shape, strides and dtype, and all other values."""
    if type(value) is Tensor and value.is_cuda and value.layout == torch.strided:
        if value.grad_fn is not None:
            raise NotCapturable(f"{path} was prepared with a gradient")
        return ((path, (value.shape, value.stride(), value.dtype, value.requires_grad)),)
    if isinstance(value, RowCount):
        return ((path, RowCount),)
    if isinstance(value, _CONSTANTS):
        return ((path, (type(value), value)),)
    if (contents := entries(value)) is None:
        raise NotCapturable(
            f"{path} is a {type(value).__name__}, and not a dense tensor on the GPU or a constant. "
            "Convert or remove it with dp.PreparedStep"
        )
    parts = (signature_of(item, path_to(path, value, key)) for key, item in contents.items())
    return (path, type(value)), *(part for each in parts for part in each)


def first_difference(one: Signature, other: Signature) -> str:
    """The path of a part in which they differ."""
    return next((path for path, _ in (x for x in (*one, *other) if (x in one) != (x in other))), "")
