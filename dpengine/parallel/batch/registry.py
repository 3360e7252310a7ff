"""Batch types that need their own way of being moved, split and joined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class BatchType:
    """How to handle one type. Splitting and joining are optional."""

    move: Callable[[Any, torch.device], Any]
    """The value on a device. Called on the thread of the replica that will use it."""
    size: Callable[[Any], int] | None = None
    """How many samples it holds."""
    select: Callable[[Any, int, int], Any] | None = None
    """Samples `start` to `stop` as a batch of their own."""
    row_samples: Callable[[Any], Tensor] | None = None
    """For ragged types, each row's sample. Other fields with as many rows are split alike."""
    join: Callable[[Sequence[Any]], Any] | None = None
    """Several values, already on one device, as one."""


_registered: dict[type | str, BatchType] = {}
_known: dict[type, BatchType | None] = {}
"""Answers for the types that every batch is made of."""
_COMMON = (Tensor, list, tuple, dict, str, int, float)


def register_batch_type(cls: type | str, batch_type: BatchType) -> None:
    """Teach dpengine a type and its subclasses.

    A name such as "package.module.Class" registers a class without importing it.
    """
    _registered[cls] = batch_type
    _known.update({common: _look_up(common) for common in _COMMON})


def batch_type_of(value: object) -> BatchType | None:
    cls = type(value)
    return _known[cls] if cls in _known else _look_up(cls)


def _look_up(subclass: type) -> BatchType | None:
    for cls in subclass.__mro__[:-1]:
        found = _registered.get(cls) or _registered.get(f"{cls.__module__}.{cls.__qualname__}")
        if found:
            return found
    return None
