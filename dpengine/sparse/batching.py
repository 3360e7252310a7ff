"""Registers both back ends' sparse tensors as batch types, which are split and joined by cloud."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.batch import clouds
from dpengine.parallel.batch.registry import BatchType, register_batch_type
from dpengine.parallel.device.current import current_device


def coordinates_of(x: Any) -> Tensor:
    """`x.C`. MinkowskiEngine makes it on demand, with a kernel on the current device."""
    with current_device(x.F.device):
        coordinates: Tensor = x.C
    return coordinates


def register_sparse_type(
    cls: type | str,
    move: Callable[[Any, torch.device], Any],
    build: Callable[[Any, Tensor, Tensor], Any],
    count: Callable[[Any], int] = lambda x: clouds.count(coordinates_of(x)),
) -> None:
    """`build(like, features, coordinates)` makes a tensor with the stride of `like`.

    `count` gives the number of clouds in a part to be joined, whose last ones may have no rows.
    """

    def select(x: Any, start: int, stop: int) -> Any:
        coordinates = coordinates_of(x)
        rows = clouds.rows_of(coordinates[:, 0], start, stop)
        return build(x, x.F[rows], clouds.select(coordinates, start, stop))

    def join(parts: Sequence[Any]) -> Any:
        coordinates = torch.cat([coordinates_of(x) for x in parts])
        row = first = 0
        for x in parts:
            coordinates[row : row + len(x.F), 0] += first
            row, first = row + len(x.F), first + count(x)
        return build(parts[0], torch.cat([x.F for x in parts]), coordinates)

    batch_type = BatchType(
        move=move,
        size=lambda x: clouds.count(coordinates_of(x)),
        select=select,
        row_samples=lambda x: coordinates_of(x)[:, 0],
        join=join,
    )
    register_batch_type(cls, batch_type)
