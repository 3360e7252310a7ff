"""Packs each row of integer coordinates into one integer key, for sorting and searching."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dpengine.errors import UsageError


class Box(NamedTuple):
    """The lowest and the highest (cloud, x, y, z), on the host."""

    low: list[int]
    high: list[int]

    @classmethod
    def around(cls, cells: Tensor) -> "Box":
        return cls(*torch.stack(cells.aminmax(dim=0)).tolist() if len(cells) else [[0] * 4] * 2)

    def in_units(self, stride: int, factor: int = 1) -> "Box":
        """In units of `stride`, with room for the corners of cells `factor` times as large."""
        low = [value // (stride * factor) * factor for value in self.low[1:]]
        high = [value // stride for value in self.high[1:]]
        return Box([self.low[0], *low], [self.high[0], *high])


class Packing:
    """Numbers the cells of a box, with x varying fastest.

    It leaves a `margin` on every side, so that a neighbour's key is a row's key plus a
    constant and never wraps into another row or cloud.
    """

    def __init__(self, box: Box, margin: int = 0) -> None:
        clouds, x, y, z = sizes = [
            high - low + 1 + 2 * margin for low, high in zip(*box, strict=True)
        ]
        if math.prod(sizes) >= 2**63:
            raise UsageError(
                f"The coordinates span {x} x {y} x {z} voxels in {clouds} clouds, too many to "
                "index. Remove far outliers, or use larger voxels."
            )
        self._origin = [low - margin for low in box.low]
        self.strides = (x * y * z, 1, x, x * y)

    def pack(self, cells: Tensor) -> Tensor:
        keys = cells.new_zeros(len(cells), dtype=torch.int64)
        for column, origin, stride in zip(cells.unbind(1), self._origin, self.strides, strict=True):
            keys.add_(column.long() - origin, alpha=stride)
        return keys


def distinct_rows(cells: Tensor, box: Box | None = None) -> tuple[Tensor, Tensor]:
    """The first row of each distinct cell, in key order, and for every row its cell's number."""
    keys, order = Packing(box or Box.around(cells)).pack(cells).sort(stable=True)
    starts = torch.ones_like(keys, dtype=torch.bool)
    starts[1:] = keys[1:] != keys[:-1]
    inverse = torch.empty_like(order).scatter_(0, order, starts.cumsum(0) - 1)
    return order[starts.nonzero()[:, 0]], inverse
