"""Groups points into voxels, and maps the voxels' values back to the points."""

from typing import NamedTuple

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.sparse.kernels.indexing import select_rows, sum_rows
from dpengine.sparse.keys import distinct_rows

IGNORED = -100
"""The class of a point that has no label or no prediction: -100, which torch's losses ignore."""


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
        # In most voxels all labels agree, and only the others need the slower count.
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
    """Find the voxel of each point, on a grid of cubes. `make_sample` builds on this.

    Args:
        points: Finite rows of (x, y, z).
        voxel_size: The length of a voxel's edge, in the unit of the points.

    Returns:
        A named tuple. Its `coordinates` are the occupied voxels' int32 rows of (x, y, z): the
            positions divided by `voxel_size`, and rounded down. `first_point` holds each voxel's
            first point, and `point_voxel` each point's voxel. The method `mean(values)` averages
            the points' rows over each voxel. `majority(labels)` gives each voxel's most common
            label, as in `make_sample`.

    Raises:
        UsageError: The shape is wrong, `voxel_size` is not above 0, or a point is not finite or
            lies more than 2 ** 31 voxels from the origin.

    Example:
        ```python
        import torch
        from dpengine import sparse

        points = torch.tensor([[0.1, 0.1, 0.1], [0.2, 0.2, 0.2], [1.5, 0.0, 0.0]])
        voxels = sparse.voxelize(points, voxel_size=1.0)
        centres = voxels.mean(points)
        assert len(centres) == 2
        assert sparse.to_points(centres, voxels.point_voxel).shape == (3, 3)
        ```
    """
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
    """Give each point the value of its voxel, such as the voxel's logits or its class.

    Args:
        values: A row for each voxel.
        point_voxel: For each point, the row of its voxel, or -1 if the point was left out.
        fill: The value for the points that were left out.

    Returns:
        A row for each point, in the points' order.
    """
    padded = torch.cat([values.new_full((1, *values.shape[1:]), fill), values])
    return select_rows(padded, point_voxel + 1)


def pool(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """The mean row of each of `count` groups; zeros for an empty one."""
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    sums = sum_rows(values, groups, count)
    sizes = groups.new_zeros(count).scatter_add_(0, groups, torch.ones_like(groups))
    return sums / sizes.clamp(min=1)[:, None]
