"""The base class for data sets that turn scan files into voxelised samples."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from dpengine.errors import UsageError
from dpengine.lidar import features as described
from dpengine.lidar import files
from dpengine.lidar.augmentation import Augmenter, Cloud
from dpengine.lidar.label_map import LabelMap
from dpengine.sparse.samples import assemble, collate
from dpengine.sparse.voxels import IGNORED, Voxels

_SCANS_TO_COUNT = 200
_LEAST_SHARE = 0.02  # keeps the rarest classes from taking over the loss
_MIRRORS = np.array([[1, 1, 1, 1], [1, -1, 1, 1], [-1, 1, 1, 1], [-1, -1, 1, 1]], dtype=np.float32)


class ScanPaths(Protocol):
    """The file of a scan's points, and the file of its labels if it has any."""

    @property
    def points(self) -> Path: ...

    @property
    def labels(self) -> Path | None: ...


class ScanDataset(Dataset[dict[str, Tensor]]):
    """Reads, augments and voxelises the given scans. A subclass only has to find their files.

    Samples have the fields of `sparse.make_sample`. Either every scan has labels, or none has.
    """

    def __init__(
        self,
        scans: Sequence[ScanPaths],
        label_map: LabelMap,
        voxel_size: float,
        *,
        remission_max: float,
        augmenter: Augmenter | None,
        features: str,
        point_features: bool,
    ) -> None:
        if features not in described.CHANNELS:
            raise UsageError(f"features must be one of {[*described.CHANNELS]}, not {features!r}.")
        if not 0 < remission_max < math.inf:
            raise UsageError(f"remission_max must be above 0, such as 255, not {remission_max}.")
        self.scans, self.label_map = scans, label_map
        self._augmenter = augmenter
        self._voxel_size, self._remission_max = voxel_size, remission_max
        self._features, self._has_point_features = features, point_features
        self._has_warned = False
        for scan in scans:  # so that a truncated file shows now, and not hours into training
            files.check_sizes(scan.points, scan.labels)

    def __len__(self) -> int:
        return len(self.scans)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if not self._augmenter:
            return self._sample(self._read(self.scans[index]))
        cloud = self._augmenter(
            self._usable(index), lambda: self._usable(int(torch.randint(len(self), ())))
        )
        return self._sample(cloud)

    def mirrored(self, index: int) -> list[dict[str, Tensor]]:
        """Four batches: the scan as it is, and mirrored in y, x and both. Steps average them."""
        points, labels = self._read(self.scans[index])
        with np.errstate(invalid="ignore"):
            return [collate([self._sample(Cloud(points * each, labels))]) for each in _MIRRORS]

    def class_weights(self, balance: float = 0.5) -> Tensor:
        """Each class's share of the points, to the power of minus `balance`, for a loss."""
        paths = [scan.labels for scan in self.scans if scan.labels]
        if not paths:
            raise UsageError("Class weights need labels, and this split was opened without.")
        counts = torch.zeros(len(self.label_map.classes))
        for path in paths[:: -(-len(paths) // _SCANS_TO_COUNT)]:
            labels = torch.from_numpy(files.read_labels(path, self.label_map))
            counts += labels[labels >= 0].bincount(minlength=len(counts))
        return (counts / counts.sum().clamp(min=1) + _LEAST_SHARE).pow(-balance)

    def _read(self, scan: ScanPaths) -> Cloud:
        points = files.read_points(scan.points)
        if not self._has_warned and (doubt := files.remission_doubt(points, self._remission_max)):
            self._has_warned = True
            warnings.warn(f"{scan.points} has {doubt}", stacklevel=3)
        if self._remission_max != 1:
            with np.errstate(all="ignore"):
                points[:, 3] /= self._remission_max
        if not scan.labels:
            return Cloud(points, np.full(len(points), IGNORED))
        files.require_label_count(scan.labels, len(points), scan.points)
        return Cloud(points, files.read_labels(scan.labels, self.label_map))

    def _usable(self, index: int) -> Cloud:
        cloud = self._read(self.scans[index])
        usable = files.usable(cloud.points)
        return cloud if usable.all() else cloud.only(usable)

    def _sample(self, cloud: Cloud) -> dict[str, Tensor]:
        points, usable = map(torch.from_numpy, (cloud.points, files.usable(cloud.points)))
        labels = torch.from_numpy(cloud.labels) if self.scans[0].labels else None
        return assemble(points[:, :3], points, usable, self._voxel_size, labels, self._describe)

    def _describe(self, points: Tensor, voxels: Voxels) -> dict[str, Tensor]:
        fields = {"features": described.of_voxels(self._features, points, voxels)}
        if self._has_point_features:
            fields["point_features"] = described.of_points(self._features, points, self._voxel_size)
        return fields
