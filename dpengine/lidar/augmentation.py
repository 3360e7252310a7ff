"""Data augmentation for training scans: rotation, mirroring, scaling, mixing and slicing.

Every random number comes from torch's generator, which DataLoader seeds separately in each worker.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dpengine.errors import UsageError
from dpengine.lidar import field_of_view
from dpengine.lidar.field_of_view import KITTI_PITCH, Degrees
from dpengine.lidar.files import Points
from dpengine.lidar.label_map import LabelMap
from dpengine.log import logger, plural

MIXES = ("none", "laser", "polar", "both")


class Cloud(NamedTuple):
    points: Points
    labels: NDArray[np.int64]

    def only(self, mask: NDArray[np.bool_]) -> "Cloud":
        rows = np.flatnonzero(mask)  # several times faster than indexing by the mask
        return Cloud(self.points.take(rows, axis=0), self.labels.take(rows))


@dataclass(frozen=True)
class Augmentation:
    """The settings for the random augmentation of training scans.

    With any settings, each scan is also mirrored at random, and scaled by 0.95 to 1.05.

    Args:
        max_yaw: The largest turn about the vertical axis, in degrees either way, from 0 to 180. A
            small value keeps the road along the x axis.
        mix: How to mix each scan with another one. "laser" swaps bands of pitch (LaserMix). "polar"
            swaps half a turn and pastes objects (PolarMix). "both" picks one of the two at random
            for each scan, and "none" does not mix.
        paste: The names of the classes that PolarMix pastes. The default is the label map's
            `movable` classes.
        sector: Keep only a slice of this many degrees around the sensor, so that a small batch can
            hold many scenes. By default the whole scan is kept.
        focus: How the slice is aimed, from 0 to 1. At 0, every point is an equally likely target.
            At 1, every class in the scan is.
        pitch: The lowest and the highest angle that LaserMix cuts into bands, in degrees. By
            default they are measured from the scans.

    Raises:
        UsageError: `mix` is unknown, or a number is out of range.
    """

    max_yaw: float = 180
    mix: str = "none"
    paste: tuple[str, ...] | None = None
    sector: float | None = None
    focus: float = 0
    pitch: tuple[float, float] | None = None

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
        if self.pitch is not None and not (
            len(self.pitch) == 2 and -90 <= self.pitch[0] < self.pitch[1] <= 90
        ):
            raise UsageError(
                "pitch must be the lowest and then the highest degrees, from -90 to 90, such as "
                f"{KITTI_PITCH}, not {self.pitch}."
            )


class Augmenter:
    """Applies an `Augmentation` to the scans of one data set.

    PolarMix pastes the `movable` classes, by default the map's, unless the settings name others.
    """

    # The view of KITTI's sensor, until `fit` finds another. Older pickles lack these.
    _pitch: Degrees = KITTI_PITCH
    _bearings: Degrees | None = None

    def __init__(
        self, settings: Augmentation, label_map: LabelMap, movable: Sequence[str] | None = None
    ) -> None:
        if unknown := set(settings.paste or ()) - set(label_map.classes):
            raise UsageError(
                f"There is no class {min(unknown)!r} to paste. The classes are "
                f"{', '.join(label_map.classes)}."
            )
        movable = label_map.movable if movable is None else movable
        pasted = movable if settings.paste is None else settings.paste
        self._pasted = [n for n, name in enumerate(label_map.classes) if name in pasted]
        self._settings = settings

    def fit(self, clouds: Iterable[Cloud]) -> None:
        """Adapt the mixing to the sensor's view in some scans. Nothing here is random."""
        settings = self._settings
        if settings.mix == "none":
            return
        samples, classes = [], set()
        for cloud in clouds:
            samples.append(field_of_view.sample(cloud.points))
            classes.update(np.unique(cloud.labels).tolist())
        if not samples:
            return
        points = np.concatenate(samples)
        if settings.mix != "polar" and not settings.pitch:
            self._pitch = field_of_view.pitch_range(points)
            if self._pitch != KITTI_PITCH:
                logger.info(
                    "LaserMix covers the scans' pitch, from {:g} to {:g} degrees. --pitch sets "
                    "another range.".format(*self._pitch)
                )
        if settings.mix == "laser":
            return
        self._bearings = field_of_view.bearing_range(points)
        if self._bearings:
            logger.info(
                "The scans cover bearings from {:g} to {:g} degrees, so PolarMix swaps and pastes "
                "within these.".format(*self._bearings)
            )
        if settings.paste != () and classes.isdisjoint(self._pasted):
            cause = "no class of the label map is known to be a vehicle, a rider or a person"
            if self._pasted:
                cause = f"its classes are absent from a sample of {plural(len(samples), 'scan')}"
            warnings.warn(
                f"PolarMix has nothing to paste: {cause}. Name the classes with --paste.",
                stacklevel=4,
            )

    def __call__(self, cloud: Cloud, another: Callable[[], Cloud]) -> Cloud:
        """Every given point must be `files.usable`. `another` reads a second scan to mix in."""
        settings = self._settings
        if settings.mix == "laser" or (settings.mix == "both" and _uniform() < 0.5):
            mixed = laser_mix(cloud, another(), settings.pitch or self._pitch)
        elif settings.mix != "none":
            mixed = polar_mix(cloud, another(), self._pasted, self._bearings)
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


def laser_mix(first: Cloud, second: Cloud, pitch: Degrees = KITTI_PITCH) -> Cloud:
    """Three to six bands of pitch, from each scan in turn (Kong et al., CVPR 2023)."""
    bands, (lowest, highest) = int(torch.randint(3, 7, ())), pitch

    def in_even_band(cloud: Cloud) -> NDArray[np.bool_]:
        from_top = (highest - field_of_view.pitches(cloud.points)) * (bands / (highest - lowest))
        return np.asarray(from_top.clip(0, bands - 1).astype(np.int8) & 1 == 0)

    return _joined(first.only(in_even_band(first)), second.only(~in_even_band(second)))


def polar_mix(
    first: Cloud, second: Cloud, pasted: list[int], bearings: Degrees | None = None
) -> Cloud:
    """Swap half a turn half the time, and paste objects thrice (Xiao et al., NeurIPS 2022).

    If the sensor sees only a range of `bearings`, that range takes the place of the full turn:
    what passes one edge of it comes back in at the other.
    """
    edge, end = map(math.radians, bearings or (0, 360))
    view = end - edge

    def in_half(cloud: Cloud, start: float) -> NDArray[np.bool_]:
        inside = _within(cloud.points, edge + start, view / 2)
        if bearings and start > view / 2:
            inside |= _within(cloud.points, edge, start - view / 2)
        return inside

    def turned(cloud: Cloud, turn: float) -> Cloud:
        points = _turned(cloud.points, turn)
        if bearings:
            leaving = ~_within(cloud.points, edge, view - turn)
            points[leaving] = _turned(cloud.points[leaving], turn - view)
        return Cloud(points, cloud.labels)

    parts = [first]
    if _uniform() < 0.5:
        start = view * _uniform()
        parts = [first.only(~in_half(first, start)), second.only(in_half(second, start))]
    objects = second.only(np.isin(second.labels, pasted))
    turns = [(third + _uniform()) * view / 3 for third in (0, 1)]
    return _joined(*parts, objects, *(turned(objects, turn) for turn in turns))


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
