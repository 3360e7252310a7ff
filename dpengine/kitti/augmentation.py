"""Random changes to a training scan."""

import math

import torch
from torch import Tensor


def augment(points: Tensor) -> Tensor:
    """Turn about the vertical axis, mirror half the time, and scale by 0.95 to 1.05.

    Draws from torch's generator, which DataLoader seeds separately in each worker.
    """
    turn, mirror, size = torch.rand(3).tolist()
    cos, sin = math.cos(2 * math.pi * turn), math.sin(2 * math.pi * turn)
    side = -1 if mirror < 0.5 else 1
    rotation = points.new_tensor([[cos, sin, 0], [-sin * side, cos * side, 0], [0, 0, 1]])
    return torch.cat([points[:, :3] @ (rotation * (0.95 + 0.1 * size)), points[:, 3:]], dim=1)
