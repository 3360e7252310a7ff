"""Presents any point cloud as what a network was trained on: scans around a car's sensor."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpengine.lidar import features, files
from dpengine.lidar.formats import PointCloud
from dpengine.log import logger

_SENSOR_RANGE = 100.0  # metres
_GROUND_QUANTILE = 0.05
_COARSEST_STRIDE = 16
_POINTS_TO_SAMPLE = 20_000


class CloudAsScans:
    """Gives the rows of x, y, z and remission that the network takes for a part of `cloud`.

    Args:
        remission_max: The top of the intensity's scale.
        is_scale_stated: If not, the file's own scale is used where its type shows one.
    """

    def __init__(
        self, cloud: PointCloud, voxel_size: float, remission_max: float, is_scale_stated: bool
    ) -> None:
        self.cloud, self._grid = cloud, voxel_size * _COARSEST_STRIDE
        self._scale = remission_max if is_scale_stated else cloud.intensity_max or remission_max
        self._intensity = cloud.intensity
        if self._intensity is None or not np.nan_to_num(_sample(self._intensity)).any():
            self._intensity = None
            _warn(f"{cloud.path} has no intensity. A model that was trained with it will do worse.")
        elif doubt := files.remission_doubt(self._unscaled_sample(), self._scale):
            _warn(f"{cloud.path} has {doubt}")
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
        points = np.full((len(rows), 4), features.USUAL_REMISSION, dtype=np.float32)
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


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
