"""From points to voxels, and from clouds to a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.sparse.keys import distinct_rows


class Voxels(NamedTuple):
    coordinates: Tensor
    """Distinct int32 rows of (x, y, z)."""
    first_point: Tensor
    """For each voxel, the first point in it: `labels[first_point]` labels the voxels."""
    point_voxel: Tensor
    """For each point, its voxel: `logits[point_voxel]` maps outputs back to the points."""


def voxelize(points: Tensor, voxel_size: float) -> Voxels:
    """Put rows of (x, y, z) on a grid of cubes with edges of `voxel_size`."""
    if points.ndim != 2 or points.shape[1] != 3 or not voxel_size > 0:
        raise UsageError(
            "voxelize takes points of shape (n, 3) and a voxel size above zero, not "
            f"{tuple(points.shape)} and {voxel_size}."
        )
    cells = (points / voxel_size).floor()
    if not (cells.abs() < 2**31).all():
        raise UsageError("Some points are NaN, infinite or too far out to index. Drop them first.")
    coordinates = cells.int()
    first_point, point_voxel = distinct_rows(batch_coordinates([coordinates]))
    return Voxels(coordinates[first_point], first_point, point_voxel)


def batch_coordinates(clouds: Sequence[Tensor]) -> Tensor:
    """Join clouds' rows of (x, y, z) into rows of (cloud, x, y, z)."""
    pad = torch.nn.functional.pad
    return torch.cat([pad(cloud, (1, 0), value=index) for index, cloud in enumerate(clouds)])
