"""The base class for data sets that turn scan files into voxelised samples."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from dpengine.errors import UsageError
from dpengine.lidar import features as described
from dpengine.lidar import files
from dpengine.lidar.augmentation import Augmenter, Cloud
from dpengine.lidar.label_map import LabelMap
from dpengine.log import logger
from dpengine.sparse.samples import assemble, collate
from dpengine.sparse.voxels import IGNORED, Voxels

_SCANS_TO_COUNT = 200
_SCANS_TO_MEASURE = 16
LEAST_SHARE = 0.02  # keeps the rarest classes from taking over the loss
_MIRRORS = np.array([[1, 1, 1, 1], [1, -1, 1, 1], [-1, 1, 1, 1], [-1, -1, 1, 1]], dtype=np.float32)


class ScanPaths(Protocol):
    """The file of a scan's points, and the file of its labels if it has any."""

    @property
    def points(self) -> Path: ...

    @property
    def labels(self) -> Path | None: ...


@dataclass(frozen=True)
class ScanEncoder:
    """Turns a scan's points into a sample, with the fields of `sparse.make_sample`.

    Points are float32 rows of x, y, z and remission from 0 to 1. A row without a return, or beyond
    `files.MAX_RANGE`, is kept from the network: its voxel is -1.

    Args:
        voxel_size: In metres.
        features: "plain" or "surface".
        point_features: Add the "point_features" that a `sparse.PointVoxelNet` takes.
    """

    voxel_size: float
    features: str = "plain"
    point_features: bool = False

    def __post_init__(self) -> None:
        if self.features not in described.CHANNELS:
            raise UsageError(
                f"features must be one of {[*described.CHANNELS]}, not {self.features!r}."
            )

    def __call__(
        self, points: files.Points, labels: NDArray[np.int64] | None = None
    ) -> dict[str, Tensor]:
        rows, usable = map(torch.from_numpy, (points, files.usable(points)))
        classes = None if labels is None else torch.from_numpy(labels)
        return assemble(rows[:, :3], rows, usable, self.voxel_size, classes, self._describe)

    def mirrored(
        self, points: files.Points, labels: NDArray[np.int64] | None = None
    ) -> list[dict[str, Tensor]]:
        """Four batches: the scan as it is, and mirrored in y, x and both. Steps average them."""
        with np.errstate(invalid="ignore"):
            return [collate([self(points * each, labels)]) for each in _MIRRORS]

    def _describe(self, points: Tensor, voxels: Voxels) -> dict[str, Tensor]:
        fields = {"features": described.of_voxels(self.features, points, voxels)}
        if self.point_features:
            fields["point_features"] = described.of_points(self.features, points, self.voxel_size)
        return fields


class ScanDataset(Dataset[dict[str, Tensor]]):
    """Reads, augments and voxelises the given scans. A subclass only has to find their files.

    Samples have the fields of `sparse.make_sample`. Either every scan has labels, or none has.
    """

    # For older pickles, which lack these.
    _columns: int | None = None
    _has_mentioned_gaps = False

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
        columns: int | None = None,
    ) -> None:
        if not 0 < remission_max < math.inf:
            raise UsageError(f"remission_max must be above 0, such as 255, not {remission_max}.")
        self.scans, self.label_map = scans, label_map
        self._augmenter = augmenter
        self._voxel_size, self._remission_max = voxel_size, remission_max
        self._features, self._has_point_features = features, point_features
        self._columns, self._has_warned = columns, False
        self._encoder()  # refuses unknown features
        # So that a truncated file shows now, and not hours into training. Sizes that also fit
        # five columns are common, so only one scan of each kind is read.
        kinds = {files.possible_columns(scan.points, scan.labels, columns): scan for scan in scans}
        for scan in kinds.values():
            files.check_sizes(scan.points, scan.labels, columns)
        if augmenter:
            spread = range(0, len(scans), max(1, math.ceil(len(scans) / _SCANS_TO_MEASURE)))
            augmenter.fit(self._usable(index) for index in spread)

    def __len__(self) -> int:
        return len(self.scans)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if self._augmenter:
            cloud = self._augmenter(
                self._usable(index), lambda: self._usable(int(torch.randint(len(self), ())))
            )
        else:
            cloud = self.read(index)
        return self._encoder()(cloud.points, self._labels_of(cloud))

    def read(self, index: int) -> Cloud:
        """Read one scan as it is in its file, without augmentation or voxels.

        Args:
            index: The scan's place in the data set.

        Returns:
            A named tuple of two arrays. `points` has a row of x, y, z and remission, from 0 to 1,
                for every row of the file. `labels` has each point's class, or `IGNORED`.
        """
        return self._read(self.scans[index])

    def mirrored(self, index: int) -> list[dict[str, Tensor]]:
        """Make the four mirror images of one scan, for test-time augmentation.

        Args:
            index: The scan's place in the data set.

        Returns:
            Four batches: the scan as it is, and mirrored in y, in x and in both. Given this list as
                their batch, `scoring_step` and `prediction_step` average the four predictions.
        """
        cloud = self.read(index)
        return self._encoder().mirrored(cloud.points, self._labels_of(cloud))

    def class_weights(self, balance: float = 0.5) -> Tensor:
        """Compute class weights that favour the rare classes, for `training_step`.

        The points are counted in up to 200 scans, which are spread over the data set.

        Args:
            balance: How strongly to favour them. At 0, all weights are 1.

        Returns:
            For each class, `(share + 0.02) ** -balance`, where `share` is its share of the points.

        Raises:
            UsageError: The data set has no labels.
        """
        paths = [scan.labels for scan in self.scans if scan.labels]
        if not paths:
            raise UsageError("Class weights need labels, and this split was opened without.")
        counts = torch.zeros(len(self.label_map.classes))
        for path in paths[:: -(-len(paths) // _SCANS_TO_COUNT)]:
            labels = torch.from_numpy(files.read_labels(path, self.label_map))
            counts += labels[labels >= 0].bincount(minlength=len(counts))
        return (counts / counts.sum().clamp(min=1) + LEAST_SHARE).pow(-balance)

    def _read(self, scan: ScanPaths, *, only_usable: bool = False) -> Cloud:
        points = files.read_points(scan.points, self._columns, labels=scan.labels)
        if not self._has_warned and (doubt := files.remission_doubt(points, self._remission_max)):
            self._has_warned = True
            warnings.warn(f"{scan.points} has {doubt}", stacklevel=3)
        if self._remission_max != 1:
            with np.errstate(all="ignore"):
                points[:, 3] /= self._remission_max
        if scan.labels:
            cloud = Cloud(points, files.read_labels(scan.labels, self.label_map))
        else:
            cloud = Cloud(points, np.full(len(points), IGNORED))
        if (usable := files.usable(points)).all():
            return cloud
        if not self._has_mentioned_gaps:
            self._has_mentioned_gaps = True
            for gap in files.left_out(points):
                logger.info(f"{scan.points} has {gap}")
        return cloud.only(usable) if only_usable else cloud

    def _usable(self, index: int) -> Cloud:
        return self._read(self.scans[index], only_usable=True)

    def _encoder(self) -> ScanEncoder:
        return ScanEncoder(self._voxel_size, self._features, self._has_point_features)

    def _labels_of(self, cloud: Cloud) -> NDArray[np.int64] | None:
        return cloud.labels if self.scans[0].labels else None
