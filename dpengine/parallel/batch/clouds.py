"""Splitting and joining coordinate lists, whose first column numbers the clouds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpengine.parallel.batch.registry import BatchType
from dpengine.parallel.device.transfer import to_device

_FEWEST_POINTS = 16
_OTHER_DTYPES = (torch.int64, torch.float32, torch.float64)  # coordinates are usually int32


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


def look_like_coordinates(array: Tensor, name: str = "") -> bool:
    """Whether this has the form that collate functions give: clouds numbered from 0 on.

    Other dtypes than int32 are common in other data, so they need several clouds in order, and
    either a telling name or more rows than chance would put in order.
    """
    if not _has_coordinate_rows(array, least=2):
        return False
    if array.dtype == torch.int32:
        numbers = array[:, 0].cpu().unique().tolist()
    elif array.dtype in _OTHER_DTYPES:
        numbers, points = array[:, 0].detach().cpu().unique_consecutive(return_counts=True)
        if len(numbers := numbers.tolist()) < 2 or (
            "coord" not in name and points.min() < _FEWEST_POINTS
        ):
            return False
    else:
        return False
    return len(numbers) < len(array) and numbers == list(range(len(numbers)))


def look_like_one_cloud(array: Tensor) -> bool:
    """Whether this could be a batch of one cloud: numbered 0, and several voxels wide."""
    if not _has_coordinate_rows(array, least=_FEWEST_POINTS) or array.dtype not in _OTHER_DTYPES:
        return False
    return bool(not array[:, 0].any() and (array[:, 1:].amax(0) - array[:, 1:].amin(0) > 1).any())


def _has_coordinate_rows(array: Tensor, least: int) -> bool:
    """Whether it has so many rows, each as wide as a cloud's number and two to four axes."""
    return array.ndim == 2 and len(array) >= least and 3 <= array.shape[1] <= 5


def _renumber(coordinates: Tensor, shift: int) -> Tensor:
    return torch.cat([coordinates[:, :1] + shift, coordinates[:, 1:]], dim=1)


COORDINATES = BatchType(
    move=to_device, size=count, select=select, row_samples=lambda coordinates: coordinates[:, 0]
)
