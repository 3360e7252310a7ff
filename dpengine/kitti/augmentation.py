"""Random changes to a training scan."""

import math

import numpy as np
import torch
from torch import Tensor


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


def sector(points: Tensor, degrees: float) -> Tensor:
    """The rows that lie in a slice around the sensor, which starts at a random point of them."""
    x, y = points[:, 0].numpy(), points[:, 1].numpy()
    with np.errstate(invalid="ignore", over="ignore"):
        bearings = np.arctan2(np.ascontiguousarray(y), np.ascontiguousarray(x))
        past = bearings - bearings[int(torch.randint(len(points), ()))]
        width = math.radians(degrees)
        inside = ((past >= 0) & (past < width)) | (past < width - 2 * math.pi)
    return torch.from_numpy(np.flatnonzero(inside))
