"""Splitting and joining coordinate lists, whose first column numbers the clouds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.batch.registry import BatchType
from dpengine.parallel.device.transfer import to_device


def count(coordinates: Tensor) -> int:
    return int(coordinates[:, 0].max()) + 1 if len(coordinates) else 0


def rows_of(row_samples: Tensor, start: int, stop: int) -> Tensor:
    """A mask of the rows that belong to samples `start` to `stop`."""
    return (row_samples >= start) & (row_samples < stop)


def select(coordinates: Tensor, start: int, stop: int) -> Tensor:
    """The rows of clouds `start` to `stop`, numbered from 0 again."""
    return _renumber(coordinates[rows_of(coordinates[:, 0], start, stop)], -start)


def join(parts: Sequence[Tensor]) -> Tensor:
    """One list, with each part's clouds numbered after those of the parts before it."""
    renumbered, first = [], 0
    for part in parts:
        renumbered.append(_renumber(part, first))
        first += count(part)
    return torch.cat(renumbered)


def look_like_coordinates(array: Any) -> bool:
    """Whether this has the form that sparse collate functions give: int32, clouds from 0 on."""
    if not isinstance(array, Tensor) or array.dtype != torch.int32 or array.ndim != 2:
        return False
    if len(array) < 2 or not 3 <= array.shape[1] <= 5:
        return False
    numbers = array[:, 0].cpu().unique().tolist()
    return len(numbers) < len(array) and numbers == list(range(len(numbers)))


def _renumber(coordinates: Tensor, shift: int) -> Tensor:
    return torch.cat([coordinates[:, :1] + shift, coordinates[:, 1:]], dim=1)


COORDINATES = BatchType(
    move=to_device, size=count, select=select, row_samples=lambda coordinates: coordinates[:, 0]
)
