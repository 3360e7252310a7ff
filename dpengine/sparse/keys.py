"""Packing integer coordinates into single sortable keys."""

import math

import torch
from torch import Tensor

from dpengine.errors import UsageError


class Packing:
    """Numbers the cells of a box around some rows of (cloud, x, y, z), with x varying fastest.

    The box leaves a `margin` on every side, so that a neighbour's key is a row's key plus a
    constant and never wraps into another row or cloud.
    """

    def __init__(self, cells: Tensor, margin: int = 0) -> None:
        bounds = torch.stack(cells.aminmax(dim=0)).tolist() if len(cells) else [[0] * 4] * 2
        clouds, x, y, z = sizes = [
            high - low + 1 + 2 * margin for low, high in zip(*bounds, strict=True)
        ]
        if math.prod(sizes) >= 2**63:
            raise UsageError(
                f"The coordinates span {x} x {y} x {z} voxels in {clouds} clouds, too many to "
                "index. Remove far outliers, or use larger voxels."
            )
        self._origin = [low - margin for low in bounds[0]]
        self.strides = (x * y * z, 1, x, x * y)

    def pack(self, cells: Tensor) -> Tensor:
        keys = cells.new_zeros(len(cells), dtype=torch.int64)
        for column, origin, stride in zip(cells.unbind(1), self._origin, self.strides, strict=True):
            keys.add_(column.long() - origin, alpha=stride)
        return keys


def distinct_rows(cells: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each distinct cell, in key order, and for every row its cell's number."""
    keys, order = Packing(cells).pack(cells).sort(stable=True)
    starts = torch.ones_like(keys, dtype=torch.bool)
    starts[1:] = keys[1:] != keys[:-1]
    inverse = torch.empty_like(order).scatter_(0, order, starts.cumsum(0) - 1)
    return order[starts], inverse
