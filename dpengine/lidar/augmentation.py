"""Data augmentation for training scans: rotation, mirroring, scaling, mixing and slicing.

Every random number comes from torch's generator, which DataLoader seeds separately in each worker.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dpengine.errors import UsageError
from dpengine.lidar.files import Points
from dpengine.lidar.label_map import LabelMap

MIXES = ("none", "laser", "polar", "both")
_LOWEST_PITCH, _HIGHEST_PITCH = -25, 3  # degrees: the view of KITTI's sensor


class Cloud(NamedTuple):
    points: Points
    labels: NDArray[np.int64]

    def only(self, mask: NDArray[np.bool_]) -> "Cloud":
        rows = np.flatnonzero(mask)  # several times faster than indexing by the mask
        return Cloud(self.points.take(rows, axis=0), self.labels.take(rows))


@dataclass(frozen=True)
class Augmentation:
    """How training scans are varied. Each is also mirrored at random, and scaled by 0.95 to 1.05.

    Args:
        max_yaw: Turn by up to so many degrees either way. A small one keeps the road along x.
        mix: Mix with another scan by "laser" (LaserMix), "polar" (PolarMix), or "both" in turn.
        paste: The classes that PolarMix pastes. None: the official vehicles, riders and persons.
        sector: Keep only a slice of so many degrees, so that a small batch can hold many scenes.
        focus: At 0 any point is as likely to be in the slice's sights; at 1 any class of the scan.
    """

    max_yaw: float = 180
    mix: str = "none"
    paste: tuple[str, ...] | None = None
    sector: float | None = None
    focus: float = 0

    def __post_init__(self) -> None:
        if self.mix not in MIXES:
            raise UsageError(f"mix must be one of {list(MIXES)}, not {self.mix!r}.")
        if self.sector is not None and not 0 < self.sector <= 360:
            raise UsageError(f"sector must be above 0 and at most 360 degrees, not {self.sector}.")
        if not (0 <= self.max_yaw <= 180 and 0 <= self.focus <= 1):
            raise UsageError(
                f"max_yaw runs from 0 to 180 and focus from 0 to 1, not {self.max_yaw} and "
                f"{self.focus}."
            )


class Augmenter:
    """Applies an `Augmentation` to the scans of one data set.

    PolarMix pastes the `movable` classes, unless the settings name others.
    """

    def __init__(self, settings: Augmentation, label_map: LabelMap, movable: Sequence[str]) -> None:
        if unknown := set(settings.paste or ()) - set(label_map.classes):
            raise UsageError(
                f"There is no class {min(unknown)!r} to paste. The classes are "
                f"{', '.join(label_map.classes)}."
            )
        pasted = movable if settings.paste is None else settings.paste
        self._pasted = [n for n, name in enumerate(label_map.classes) if name in pasted]
        self._settings = settings

    def __call__(self, cloud: Cloud, another: Callable[[], Cloud]) -> Cloud:
        """Every given point must be `files.usable`. `another` reads a second scan to mix in."""
        settings = self._settings
        if settings.mix == "laser" or (settings.mix == "both" and _uniform() < 0.5):
            mixed = laser_mix(cloud, another())
        elif settings.mix != "none":
            mixed = polar_mix(cloud, another(), self._pasted)
        else:
            mixed = cloud
        cloud = mixed if len(mixed.points) else cloud  # two partial scans may leave nothing
        if settings.sector:
            cloud = sector(cloud, settings.sector, settings.focus)
        return Cloud(turn_mirror_and_scale(cloud.points, settings.max_yaw), cloud.labels)


def turn_mirror_and_scale(points: Points, max_yaw: float) -> Points:
    turn, mirror_x, mirror_y, size = (2 * torch.rand(4) - 1).tolist()
    scale = 1 + 0.05 * size
    factors = [math.copysign(scale, mirror_x), math.copysign(scale, mirror_y), scale, 1]
    return _turned(points, math.radians(max_yaw * turn), factors)


def laser_mix(first: Cloud, second: Cloud) -> Cloud:
    """Three to six bands of pitch, from each scan in turn (Kong et al., CVPR 2023)."""
    bands = int(torch.randint(3, 7, ()))

    def in_even_band(cloud: Cloud) -> NDArray[np.bool_]:
        x, y, z, _ = cloud.points.T
        pitch = np.degrees(np.arctan2(z.copy(), np.sqrt(x * x + y * y)))
        from_top = (_HIGHEST_PITCH - pitch) * (bands / (_HIGHEST_PITCH - _LOWEST_PITCH))
        return np.asarray(from_top.clip(0, bands - 1).astype(np.int8) & 1 == 0)

    return _joined(first.only(in_even_band(first)), second.only(~in_even_band(second)))


def polar_mix(first: Cloud, second: Cloud, pasted: list[int]) -> Cloud:
    """Swap half a turn half the time, and paste objects thrice (Xiao et al., NeurIPS 2022)."""
    parts = [first]
    if _uniform() < 0.5:
        start = 2 * math.pi * _uniform()
        parts = [
            first.only(~_within(first.points, start, math.pi)),
            second.only(_within(second.points, start, math.pi)),
        ]
    objects = second.only(np.isin(second.labels, pasted))
    turns = [(third + _uniform()) * 2 * math.pi / 3 for third in (0, 1)]
    copies = [Cloud(_turned(objects.points, turn), objects.labels) for turn in turns]
    return _joined(*parts, objects, *copies)


def sector(cloud: Cloud, degrees: float, focus: float) -> Cloud:
    """A slice around the sensor, placed at random over a random point."""
    step = 1 + len(cloud.labels) // 20_000  # a sample is enough to aim by
    groups = cloud.labels[::step].clip(min=-1) + 1
    counts = np.bincount(groups)
    chances = np.where(counts > 0, counts ** (1.0 - focus), 0)
    members = np.flatnonzero(groups == int(torch.multinomial(torch.from_numpy(chances), 1)))
    aim = step * members[int(torch.randint(len(members), ()))]
    x, y = cloud.points[aim, :2]
    width = math.radians(degrees)
    inside = _within(cloud.points, math.atan2(y, x) - width * _uniform(), width)
    inside[aim] = True  # whatever the rounding
    return cloud.only(inside)


def _within(points: Points, start: float, width: float) -> NDArray[np.bool_]:
    """A mask of the points whose bearing is up to `width` radians past `start`."""
    start = (start + math.pi) % (2 * math.pi) - math.pi
    past = np.arctan2(points[:, 1].copy(), points[:, 0].copy()) - start  # copies are vectorised
    return np.asarray(((past >= 0) & (past <= width)) | (past <= width - 2 * math.pi))


def _turned(points: Points, angle: float, factors: list[float] | float = 1) -> Points:
    cos, sin = math.cos(angle), math.sin(angle)
    turn = np.array([[cos, sin, 0, 0], [-sin, cos, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    # By torch, as numpy's product would start threads of its own in each loader worker.
    return (torch.from_numpy(points) @ torch.from_numpy(turn * factors).float()).numpy()


def _joined(*clouds: Cloud) -> Cloud:
    return Cloud(*(np.concatenate(field) for field in zip(*clouds, strict=True)))


def _uniform() -> float:
    return float(torch.rand(()))
