"""Random changes to a training scan."""

import math

import torch
from torch import Tensor

from dpengine.sparse.voxels import Voxels


def augment(points: Tensor, max_yaw: float = 180) -> Tensor:
    """Turn by up to `max_yaw` degrees either way, mirror in x and in y, and scale by 0.95 to 1.05.

    Draws from torch's generator, which DataLoader seeds separately in each worker.
    """
    turn, mirror_x, mirror_y, size = (2 * torch.rand(4) - 1).tolist()
    cos, sin = math.cos(math.radians(max_yaw * turn)), math.sin(math.radians(max_yaw * turn))
    rotation = points.new_tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    mirror = points.new_tensor([math.copysign(1, mirror_x), math.copysign(1, mirror_y), 1])
    moved = points[:, :3] @ (rotation * mirror * (1 + 0.05 * size))
    return torch.cat([moved, points[:, 3:]], dim=1)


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
