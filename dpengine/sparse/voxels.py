"""Groups points into voxels, and maps the voxels' values back to the points."""

from typing import NamedTuple

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.sparse.kernels.indexing import select_rows, sum_rows
from dpengine.sparse.keys import distinct_rows

IGNORED = -100
"""The label of points that have none: what torch's criteria ignore by default."""


class Voxels(NamedTuple):
    coordinates: Tensor
    """Distinct int32 rows of (x, y, z)."""
    first_point: Tensor
    """For each voxel, the first point in it."""
    point_voxel: Tensor
    """For each point, its voxel: `logits[point_voxel]` maps outputs back to the points."""

    def mean(self, values: Tensor) -> Tensor:
        """From a row of values for each point, the mean row of each voxel."""
        return pool(values, self.point_voxel, len(self.coordinates))

    def majority(self, labels: Tensor) -> Tensor:
        """Each voxel's commonest label, the lowest on a tie. Negative labels don't vote."""
        labels = labels.long()
        voted = labels[self.first_point]
        # Most voxels are of one mind, and only the others need the slower count.
        disputed = torch.zeros_like(voted, dtype=torch.bool)
        disputed[self.point_voxel[labels != voted[self.point_voxel]]] = True
        voters = (disputed[self.point_voxel] & (labels >= 0)).nonzero()[:, 0]
        if len(voters):
            classes, choices = labels[voters].unique(return_inverse=True)
            ballots = self.point_voxel[voters] * len(classes) + choices
            ballots, votes = ballots.unique(return_counts=True)
            ranks = ballots % len(classes) - votes * len(classes)  # the lowest wins
            voxels = ballots // len(classes)
            winners = torch.zeros_like(voted).scatter_reduce_(0, voxels, ranks, "amin")
            voted[voxels] = classes[winners[voxels] % len(classes)]
        return voted.where(voted >= 0, IGNORED)


def voxelize(points: Tensor, voxel_size: float) -> Voxels:
    """Put rows of (x, y, z) on a grid of cubes with edges of `voxel_size`."""
    if points.ndim != 2 or points.shape[1] != 3 or not 0 < voxel_size < torch.inf:
        raise UsageError(
            "voxelize takes points of shape (n, 3) and a voxel size above zero, not "
            f"{tuple(points.shape)} and {voxel_size}."
        )
    # In half precision, neighbouring cells would be rounded into one.
    cells = (points.to(torch.promote_types(points.dtype, torch.float32)) / voxel_size).floor()
    if len(cells) and not cells.abs().max() < 2**31:
        raise UsageError(
            "Some points are NaN, infinite or more than 2**31 voxels out. Drop them, centre the "
            "cloud, or use larger voxels."
        )
    coordinates = cells.int()
    first_point, point_voxel = distinct_rows(torch.nn.functional.pad(coordinates, (1, 0)))
    return Voxels(coordinates.index_select(0, first_point), first_point, point_voxel)


def to_points(values: Tensor, point_voxel: Tensor, fill: float = IGNORED) -> Tensor:
    """For each point its voxel's row of `values`, or `fill` if it was left out (voxel -1)."""
    padded = torch.cat([values.new_full((1, *values.shape[1:]), fill), values])
    return select_rows(padded, point_voxel + 1)


def pool(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """The mean row of each of `count` groups; zeros for an empty one."""
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    sums = sum_rows(values, groups, count)
    sizes = groups.new_zeros(count).scatter_add_(0, groups, torch.ones_like(groups))
    return sums / sizes.clamp(min=1)[:, None]
