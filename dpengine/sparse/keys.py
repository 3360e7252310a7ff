"""Packs each row of integer coordinates into one integer key, for sorting and searching."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.device.transfer import to_device

Offsets = tuple[tuple[int, ...], ...]
"""Displacements, each with a value for every axis."""


class Box(NamedTuple):
    """The lowest and the highest (cloud, x, y, z), on the host. Any number of axes works."""

    low: list[int]
    high: list[int]

    @classmethod
    def around(cls, cells: Tensor) -> "Box":
        if not len(cells):
            return cls(*[[0] * cells.shape[1]] * 2)
        return cls(*torch.stack(cells.aminmax(dim=0)).tolist())

    def in_units(self, stride: int, factor: int = 1) -> "Box":
        """In units of `stride`, with room for the corners of cells `factor` times as large."""
        low = [value // (stride * factor) * factor for value in self.low[1:]]
        high = [value // stride for value in self.high[1:]]
        return Box([self.low[0], *low], [self.high[0], *high])

    def aligned(self, strides: Sequence[int]) -> "Box":
        """With room for its cells rounded down to `strides`. Stride 0 rounds everything to 0."""
        low = [
            x // step * step if step else 0 for x, step in zip(self.low[1:], strides, strict=True)
        ]
        return self.joined(Box([self.low[0], *low], [self.low[0], *low]))

    def grown(self, offsets: Offsets) -> "Box":
        """With room for its cells moved by any of the offsets."""
        axes = [(0,), *zip(*offsets, strict=True)]
        low = [x + min(0, *axis) for x, axis in zip(self.low, axes, strict=True)]
        return Box(low, [x + max(0, *axis) for x, axis in zip(self.high, axes, strict=True)])

    def joined(self, other: "Box") -> "Box":
        return Box(list(map(min, self.low, other.low)), list(map(max, self.high, other.high)))


class Packing:
    """Numbers the cells of a box, with x varying fastest.

    It leaves a `margin` on every side, so that a neighbour's key is a row's key plus a
    constant and never wraps into another row or cloud.
    """

    def __init__(self, box: Box, margin: int = 0) -> None:
        clouds, *sizes = [high - low + 1 + 2 * margin for low, high in zip(*box, strict=True)]
        if clouds * math.prod(sizes) >= 2**63:
            raise UsageError(
                f"The coordinates span {' x '.join(map(str, sizes))} voxels in {clouds} clouds, "
                "too many to index. Remove far outliers, or use larger voxels."
            )
        self._origin = [low - margin for low in box.low]
        self.strides = (math.prod(sizes), *accumulate(sizes[:-1], mul, initial=1))

    def distances(self, offsets: Offsets) -> list[int]:
        """What each offset adds to a key."""
        return [sum(map(mul, offset, self.strides[1:])) for offset in offsets]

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


def first_occurrences(cells: Tensor, box: Box | None = None) -> tuple[Tensor, Tensor]:
    """As `distinct_rows`, with the cells numbered in the order in which they first appear."""
    first, inverse = distinct_rows(cells, box)
    if len(first) == len(cells):
        rows = torch.arange(len(cells), device=cells.device)
        return rows, rows
    first, order = first.sort()
    return first, order.argsort()[inverse]


def per_column(cloud: int, axes: Sequence[int], like: Tensor) -> Tensor:
    """A row of (cloud, x, y, z) for arithmetic with `like`, copied without a wait."""
    return to_device(torch.tensor([cloud, *axes], dtype=like.dtype, device="cpu"), like.device)
