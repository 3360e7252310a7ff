"""Multilinear interpolation between a grid and points with real-valued coordinates."""

import torch
from torch import Tensor

from dpengine.sparse.grid import Grid, round_down
from dpengine.sparse.keys import per_column
from dpengine.sparse.ops.grids import insert
from dpengine.sparse.ops.groups import precise, read, reduce
from dpengine.sparse.pyramid import Level, Pyramid
from dpengine.sparse.window import box_offsets


def corner_rows(grid: Grid, points: Tensor) -> tuple[Tensor, Tensor]:
    """By corner and point: the grid's row counted from 1 (0 for none), and its weight."""
    cells, weights = _corners(points, grid.level.strides)
    return grid.rows_at(cells.flatten(0, 1)).view_as(weights), weights


def interpolate(features: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """The features at the points of `corner_rows`. An empty corner counts as zeros."""
    values = precise(features)
    result = values.new_zeros(rows.shape[1], values.shape[1])
    for corner, weight in zip(rows, weights.to(values.dtype), strict=True):
        result = result + read(values, corner) * weight[:, None]
    return result.to(features.dtype)


def upsample(features: Tensor, grid: Grid, cells: Tensor) -> Tensor:
    """The features at finer `cells` inside the grid's voxels. Empty corners are left out."""
    rows, weights = corner_rows(grid, cells)
    weights = weights.to(precise(features).dtype) * (rows > 0)
    return interpolate(features, rows, weights / weights.sum(dim=0))


def splat(features: Tensor, points: Tensor, pyramid: Pyramid) -> tuple[Tensor, Grid]:
    """Shares each point's features among the corners of its voxel, on a new grid of stride 1."""
    strides = (1,) * (points.shape[1] - 1)
    cells, weights = _corners(points, strides)
    grid, _, places = insert(pyramid, cells.flatten(0, 1), Level(strides))
    shares = (precise(features) * weights[:, :, None]).flatten(0, 1)
    return reduce(shares, places, len(grid.coordinates), "sum").to(features.dtype), grid


def _corners(points: Tensor, strides: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    points, low = precise(points.detach()), round_down(points, strides)
    offsets = box_offsets((2,) * len(strides), strides)
    cells = low + torch.stack([per_column(0, offset, low) for offset in offsets])[:, None]
    nearness = 1 - (points - cells).abs() / per_column(1, strides, points)
    return cells, nearness[:, :, 1:].prod(dim=2)
