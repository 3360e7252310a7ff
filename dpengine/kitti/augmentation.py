"""Random changes to a training scan."""

import math

import torch
from torch import Tensor

from dpengine.sparse.voxels import Voxels


def augment(points: Tensor) -> Tensor:
    """Turn about the vertical axis, mirror half the time, and scale by 0.95 to 1.05.

    Draws from torch's generator, which DataLoader seeds separately in each worker.
    """
    turn, mirror, size = torch.rand(3).tolist()
    cos, sin = math.cos(2 * math.pi * turn), math.sin(2 * math.pi * turn)
    side = -1 if mirror < 0.5 else 1
    rotation = points.new_tensor([[cos, sin, 0], [-sin * side, cos * side, 0], [0, 0, 1]])
    return torch.cat([points[:, :3] @ (rotation * (0.95 + 0.1 * size)), points[:, 3:]], dim=1)


def sector(voxels: Voxels, limit: int) -> Voxels:
    """At most `limit` voxels, as one slice around the sensor. The other points get voxel -1."""
    if len(voxels.coordinates) <= limit:
        return voxels
    x, y, _ = voxels.coordinates.float().unbind(1)
    start = 2 * math.pi * torch.rand(())
    bearing = (torch.atan2(y, x) - start) % (2 * math.pi)
    kept = bearing.topk(limit, largest=False, sorted=False).indices.sort().values
    renumbered = torch.full((len(bearing),), -1).index_copy_(0, kept, torch.arange(limit))
    return Voxels(
        voxels.coordinates[kept], voxels.first_point[kept], renumbered[voxels.point_voxel]
    )
