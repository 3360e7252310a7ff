"""Presents any point cloud as what a network was trained on: scans around a car's sensor."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpengine.kitti.recipe import Recipe
from dpengine.lidar import features, files
from dpengine.lidar.formats import PointCloud
from dpengine.log import logger
from dpengine.sparse.models.minkunet import COARSEST_STRIDE

_SENSOR_RANGE = 100.0  # metres
_GROUND_QUANTILE = 0.05
_POINTS_TO_SAMPLE = 20_000


class CloudAsScans:
    """Gives the rows of x, y, z and remission that the network takes for a part of `cloud`.

    Args:
        recipe: That of the run.
        is_scale_stated: Whether the user gave its `remission_max` for this file. If not, the
            file's own scale is used where its type shows one.
    """

    def __init__(self, cloud: PointCloud, recipe: Recipe, is_scale_stated: bool) -> None:
        self.cloud, self._grid = cloud, recipe.voxel_size * COARSEST_STRIDE
        remission_max, constant = recipe.remission_max, recipe.constant_remission
        self._scale = remission_max if is_scale_stated else cloud.intensity_max or remission_max
        self._intensity = cloud.intensity
        self._fallback = features.USUAL_REMISSION if constant is None else constant
        if (step := _float32_step(_sample(cloud.positions))) > recipe.voxel_size / 2:
            warnings.warn(
                f"{cloud.path} holds survey coordinates as float32, which has rounded them to "
                f"{step:g} m. The labels will be worse. Export it with doubles, or as LAS.",
                stacklevel=1,
            )
        if constant is not None:  # the network has never seen another value
            self._intensity = None
        elif self._intensity is None or not np.nan_to_num(_sample(self._intensity)).any():
            self._intensity = None
            warnings.warn(
                f"{cloud.path} has no intensity. A model that was trained with it will do worse.",
                stacklevel=1,
            )
        elif doubt := files.remission_doubt(self._unscaled_sample(), self._scale):
            warnings.warn(f"{cloud.path} has {doubt}", stacklevel=1)
        elif self._scale != remission_max:
            logger.info(
                f"{cloud.path}: taking its intensity to run up to {self._scale:g}. If it doesn't, "
                "give --remission-max"
            )

    def points(self, rows: NDArray[np.intp]) -> files.Points:
        points = self._positioned(rows)
        if self._intensity is not None:
            points[:, 3] = self._intensity[rows] / np.float32(self._scale)
        return points

    def _unscaled_sample(self) -> files.Points:
        assert self._intensity is not None
        rows = _sample(np.arange(len(self.cloud), dtype=np.int32))
        return np.column_stack([self._positioned(rows)[:, :3], self._intensity[rows]])

    def _positioned(self, rows: NDArray[np.intp]) -> files.Points:
        """In float32, which survey coordinates fit only after they are moved to an origin."""
        xyz = self.cloud.positions[rows]
        has_return = np.isfinite(xyz).all(axis=1) & xyz.any(axis=1)
        points = np.full((len(rows), 4), self._fallback, dtype=np.float32)
        with np.errstate(over="ignore"):
            points[:, :3] = xyz - self._origin(_sample(xyz[has_return]))
        points[~has_return, :3] = np.nan
        return points

    def _origin(self, xyz: NDArray[np.float64]) -> NDArray[np.float64]:
        """Where a sensor would stand among these points. A scan's own origin is kept."""
        if not len(xyz) or np.abs(middle := np.median(xyz, axis=0)).max() <= _SENSOR_RANGE:
            return np.zeros(3)
        x, y = (middle[:2] / self._grid).round() * self._grid  # so that tiles share their voxels
        return np.array([x, y, np.quantile(xyz[:, 2], _GROUND_QUANTILE) + features.SENSOR_HEIGHT])


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    return values[:: 1 + len(values) // _POINTS_TO_SAMPLE]


def _float32_step(xyz: NDArray[np.float64]) -> float:
    """The distance between neighbouring float32 at these positions, or 0 if they are finer."""
    xyz = xyz[np.isfinite(xyz).all(axis=1)]
    with np.errstate(over="ignore"):
        rounded = xyz.astype(np.float32)
    if not len(xyz) or (rounded != xyz).any():
        return 0
    return float(np.spacing(np.median(np.abs(rounded), axis=0).max()))
