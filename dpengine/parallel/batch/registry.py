"""Batch types that need their own way of being moved, split and joined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class BatchType:
    """The functions that move, split and join a type of your own, for `register_batch_type`.

    Only `move` is required. Splitting needs `size` and `select`, and joining outputs needs `join`.

    Args:
        move: `move(value, device)` returns the value on that device. It is called on the thread of
            the replica that will use the value.
        size: `size(value)` returns the number of samples.
        select: `select(value, start, stop)` returns a batch of the samples from `start` up to, but
            not including, `stop`.
        row_samples: For a type with many rows in each sample, `row_samples(value)` returns the
            sample index of each row. Other fields with as many rows are split in the same way.
        join: `join(values)` joins several values into one. They are already on one device.
    """

    move: Callable[[Any, torch.device], Any]
    size: Callable[[Any], int] | None = None
    select: Callable[[Any, int, int], Any] | None = None
    row_samples: Callable[[Any], Tensor] | None = None
    join: Callable[[Sequence[Any]], Any] | None = None


_registered: dict[type | str, BatchType] = {}
_known: dict[type, BatchType | None] = {}
"""Answers for the types that every batch is made of."""
_COMMON = (Tensor, list, tuple, dict, str, int, float)


def register_batch_type(cls: type | str, batch_type: BatchType) -> None:
    """Tell dpengine how to move, split and join a class and its subclasses.

    Args:
        cls: The class. A name such as `"package.module.Class"` registers it without importing it.
            Use the module that defines the class, and not one that only imports it.
        batch_type: The functions for that class.

    Example:
        ```python
        import torch

        import dpengine as dp

        class Tokens:
            def __init__(self, ids):
                self.ids = ids

        batch_type = dp.BatchType(
            move=lambda batch, device: Tokens(batch.ids.to(device)),
            size=lambda batch: len(batch.ids),
            select=lambda batch, start, stop: Tokens(batch.ids[start:stop]),
        )
        dp.register_batch_type(Tokens, batch_type)
        first, second = dp.scatter(Tokens(torch.arange(4)), ["cpu", "cpu"])
        assert second.ids.tolist() == [2, 3]
        ```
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
