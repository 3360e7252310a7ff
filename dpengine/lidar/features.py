"""Computes the network's input features for voxels and points, scaled to about unit size.

Trained weights depend on every constant here, so changing one breaks existing checkpoints.
"""

import torch
from torch import Tensor

from dpengine.sparse.samples import offsets
from dpengine.sparse.voxels import Voxels

CHANNELS = {"plain": 4, "surface": 6}
POINT_CHANNELS = 7
SENSOR_HEIGHT = 1.73
USUAL_REMISSION = 0.3

_CENTRE = torch.tensor([0, 0, -1, USUAL_REMISSION])
_SPREAD = torch.tensor([20, 8, 1, 0.15])


def of_voxels(kind: str, points: Tensor, voxels: Voxels) -> Tensor:
    """The mean position and remission; for "surface", also how much height and remission vary.

    Coarse voxels hide the kerbs and the roughness that tell one kind of ground from another.
    """
    means = voxels.mean(points)
    if kind == "plain":
        return _plain(means)
    top, bottom = (
        means[:, 2].scatter_reduce(0, voxels.point_voxel, points[:, 2], end)
        for end in ("amax", "amin")
    )
    speckle = voxels.mean((points[:, 3] - means[voxels.point_voxel, 3]).abs()[:, None])
    roughness = ((top - bottom) / 0.01).log1p() - 1
    return torch.cat([_surface(means), roughness[:, None], speckle / 0.03 - 0.7], dim=1)


def of_points(kind: str, points: Tensor, voxel_size: float) -> Tensor:
    """The first four of a voxel's features, and the point's place in its voxel."""
    own = _plain(points) if kind == "plain" else _surface(points)
    return torch.cat([own, offsets(points[:, :3], voxel_size)], dim=1)


def _plain(points: Tensor) -> Tensor:
    return (points - _CENTRE) / _SPREAD


def _surface(points: Tensor) -> Tensor:
    """Range, distance to the side, height and remission."""
    x, y, z, remission = points.T.contiguous()
    columns = [
        (x.hypot(y).log1p() - 2.3) * 1.5,
        y.abs().asinh() - 2,
        ((z + SENSOR_HEIGHT) / 0.1).asinh() - 1,  # finest near the ground
        (remission - _CENTRE[3]) / _SPREAD[3],
    ]
    return torch.stack(columns, dim=1)
