"""Measures the directions in which a sensor at the origin sees, from points of its scans.

Pitch is the angle above the horizontal. Bearing is the angle around the z axis, from x towards y.
The ranges are in whole degrees, so that rounding on another machine hardly ever changes them.
"""

import math

import numpy as np
from numpy.typing import NDArray

from dpengine.lidar.files import Points

Degrees = tuple[float, float]
"""The start and the end of a range of angles."""

KITTI_PITCH = (-25, 3)

_PITCH_TOLERANCE = 4  # degrees, within which a sensor counts as KITTI's
_LEAST_GAP = 60  # degrees of bearing; a mast or a cabin hides less
_LEAST_RANGE = 1  # metres; the direction of a nearer point says little about its beam
_POINTS_TO_KEEP = 20_000


def sample(points: Points) -> Points:
    """A sample of a scan's points. Every nth point would miss most beams of some sensors."""
    if len(points) > _POINTS_TO_KEEP:
        golden_ratio = (1 + math.sqrt(5)) / 2
        points = points[(np.arange(_POINTS_TO_KEEP) * golden_ratio % 1 * len(points)).astype(int)]
    is_far = np.linalg.norm(points[:, :3], axis=1) > _LEAST_RANGE
    return points[is_far] if is_far.any() else points


def pitches(points: Points) -> NDArray[np.float32]:
    x, y, z, _ = points.T
    return np.asarray(np.degrees(np.arctan2(z.copy(), np.sqrt(x * x + y * y))))


def pitch_range(points: Points) -> Degrees:
    """The range of all but a few stray points. Near KITTI's, it is the published `KITTI_PITCH`."""
    ends = np.quantile(pitches(points), [0.002, 0.998])
    if np.abs(ends - KITTI_PITCH).max() <= _PITCH_TOLERANCE:
        return KITTI_PITCH
    lowest, highest = map(round, ends.tolist())
    return lowest, max(highest, lowest + 1)


def bearing_range(points: Points) -> Degrees | None:
    """The range outside the widest gap, or None if the sensor sees all round. It may pass 180."""
    degrees = np.floor(np.degrees(np.arctan2(points[:, 1], points[:, 0]))).astype(int)
    counts = np.bincount(degrees % 360, minlength=360)
    seen = np.flatnonzero(counts > len(points) / 360 / 50)  # stray points don't count
    gaps = np.diff(seen, append=seen[0] + 360) - 1
    widest = int(gaps.argmax())
    if gaps[widest] < _LEAST_GAP:
        return None
    start = (int(seen[(widest + 1) % len(seen)]) + 180) % 360 - 180
    return start, start + 360 - int(gaps[widest])
