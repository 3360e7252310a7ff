"""What the network is told of each voxel, scaled to about unit size.

Trained weights depend on every number here.
"""

import torch
from torch import Tensor

from dpengine.sparse.voxels import Voxels

_CENTRE = torch.tensor([0, 0, -1, 0.3])
_SPREAD = torch.tensor([20, 8, 1, 0.15])
_SENSOR_HEIGHT = 1.73


def plain(points: Tensor, voxels: Voxels) -> Tensor:
    """The mean x, y, z and remission."""
    return (_means(points, voxels) - _CENTRE) / _SPREAD


def surface(points: Tensor, voxels: Voxels) -> Tensor:
    """Range, distance to the side, height, remission, and how much the last two vary.

    Coarse voxels hide the kerbs and the roughness that tell one kind of ground from another.
    """
    x, y, z, remission = _means(points, voxels).unbind(1)
    top, bottom = (
        z.scatter_reduce(0, voxels.point_voxel, points[:, 2], end) for end in ("amax", "amin")
    )
    speckle = _means((points[:, 3] - remission[voxels.point_voxel]).abs()[:, None], voxels)
    columns = [
        (x.hypot(y).log1p() - 2.3) * 1.5,
        y.abs().asinh() - 2,
        ((z + _SENSOR_HEIGHT) / 0.1).asinh() - 1,  # finest near the ground
        (remission - _CENTRE[3]) / _SPREAD[3],
        ((top - bottom) / 0.01).log1p() - 1,
        speckle[:, 0] / 0.03 - 0.7,
    ]
    return torch.stack(columns, dim=1)


KINDS = {"plain": plain, "surface": surface}
CHANNELS = {"plain": 4, "surface": 6}


def _means(values: Tensor, voxels: Voxels) -> Tensor:
    sums = values.new_zeros(len(voxels.coordinates), values.shape[1])
    return sums.index_add_(0, voxels.point_voxel, values) / voxels.point_voxel.bincount()[:, None]
