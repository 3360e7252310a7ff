"""Simulates a spinning LiDAR at the origin, by casting its rays at boxes and ellipsoids."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Solid:
    """An axis-aligned box, or the ellipsoid inside it."""

    label: str
    centre: Triple
    size: Triple
    rounded: bool = False

    def distances(self, rays: Floats) -> Floats:
        """How far each ray travels to the surface; infinite where it misses."""
        # In these units the solid is the cube or the sphere of radius 1.
        half = np.array(self.size) / 2
        directions, centre = rays / half, np.array(self.centre) / half
        if self.rounded:
            square, along = (directions**2).sum(axis=1), directions @ centre
            gap = along**2 - square * (centre @ centre - 1)
            enter, hit = (along - np.sqrt(np.abs(gap))) / square, gap > 0
        else:
            near, far = (centre - 1) / directions, (centre + 1) / directions
            enter = np.minimum(near, far).max(axis=1)
            hit = enter < np.maximum(near, far).min(axis=1)
        return np.where(hit & (enter > 0), enter, np.inf)


def rays(beams: int, columns: int) -> Floats:
    """Unit vectors over a full turn, from 2 degrees up to 24 down. None lies along an axis."""
    pitch = np.radians(np.linspace(2.01, -24, beams))[:, None]
    yaw = (np.arange(columns) + 0.37) * 2 * np.pi / columns
    axes = np.cos(pitch) * np.cos(yaw), np.cos(pitch) * np.sin(yaw), np.sin(pitch) + 0 * yaw
    return np.stack(axes, axis=-1).reshape(-1, 3)


def cast(directions: Floats, solids: list[Solid]) -> tuple[Floats, NDArray[np.int64]]:
    """Each ray's distance to the nearest solid, and that solid's index."""
    nearest = np.full(len(directions), np.inf)
    which = np.zeros(len(directions), dtype=np.int64)
    for index, solid in enumerate(solids):
        distances = solid.distances(directions)
        closer = distances < nearest
        nearest[closer], which[closer] = distances[closer], index
    return nearest, which
