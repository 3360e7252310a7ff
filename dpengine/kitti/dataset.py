"""Voxelised scans, and batches of them."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from dpengine.errors import UsageError
from dpengine.kitti import augmentation
from dpengine.kitti.features import KINDS
from dpengine.kitti.files import check_sizes, read_labels, read_points
from dpengine.kitti.folders import find_split
from dpengine.kitti.labels import CLASSES
from dpengine.sparse import batch_coordinates, voxelize

MAX_RANGE = 1000.0
"""Metres along any axis. Real scans reach 80."""

_SCANS_TO_COUNT = 200
_LEAST_SHARE = 0.02  # keeps the rarest classes from taking over the loss


class SemanticKitti(Dataset[dict[str, Tensor]]):
    """One split ("train", "val" or "test") of a SemanticKITTI folder.

    A sample holds, per voxel, "coordinates", "features", "points" (how many) and "labels" (its
    first point's); and per point, "point_voxel" and "point_labels". A point that is not finite or
    lies beyond `MAX_RANGE` has voxel -1. The "plain" `features` are the mean x, y, z and
    remission; the six of "surface" suit coarse voxels.

    By default only "train" is augmented, and only "test" goes without labels. A small `max_yaw`,
    in degrees, keeps the road along x, which a short run learns faster. For training, a `sector`
    in degrees gives a random slice of each scan, so that a small batch can hold many scenes.
    """

    def __init__(
        self,
        data: str | os.PathLike[str],
        split: str,
        voxel_size: float = 0.05,
        *,
        augment: bool | None = None,
        labels: bool | None = None,
        features: str = "plain",
        max_yaw: float = 180,
        sector: float | None = None,
    ) -> None:
        self.split = find_split(data, split, split != "test" if labels is None else labels)
        if sector is not None and not 0 < sector <= 360:
            raise UsageError(f"sector must be above 0 and at most 360 degrees, not {sector}.")
        if features not in KINDS:
            raise UsageError(f"features must be one of {list(KINDS)}, not {features!r}.")
        self.voxel_size = voxel_size
        self.features = features
        self.max_yaw = max_yaw
        self.sector = sector
        self.augment = split == "train" if augment is None else augment
        for scan in self.split.scans:  # now, and not hours into training
            check_sizes(scan)

    def __len__(self) -> int:
        return len(self.split.scans)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        scan = self.split.scans[index]
        points, rows = torch.from_numpy(read_points(scan.points)), None
        if self.sector:
            rows = augmentation.sector(points, self.sector)
            # A slice that starts at a broken point may hold nothing else.
            rows = rows if len(_usable(points[rows])) else None
            points = points if rows is None else points[rows]
        if not len(usable := _usable(points)):
            raise UsageError(
                f"{scan.points} has no finite point within {MAX_RANGE:g} m. Remove it."
            )
        point_voxel = torch.full((len(points),), -1)
        points = points.index_select(0, usable)
        if self.augment:
            points = augmentation.augment(points, self.max_yaw)
        voxels = voxelize(points[:, :3], self.voxel_size)
        sample = {
            "coordinates": voxels.coordinates,
            "features": KINDS[self.features](points, voxels),
            "points": voxels.point_voxel.bincount(),
            "point_voxel": point_voxel.index_copy_(0, usable, voxels.point_voxel),
        }
        if scan.labels:
            labels = read_labels(scan.labels, slice(None) if rows is None else rows.numpy())
            sample["point_labels"] = torch.from_numpy(labels)
            sample["labels"] = sample["point_labels"][usable[voxels.first_point]]
        return sample

    def class_weights(self, balance: float = 0.5) -> Tensor:
        """Each class's share of the points, to the power of minus `balance`, for a loss."""
        paths = [scan.labels for scan in self.split.scans if scan.labels]
        if not paths:
            raise UsageError("Class weights need labels, and this split was opened without.")
        counts = torch.zeros(len(CLASSES))
        for path in paths[:: -(-len(paths) // _SCANS_TO_COUNT)]:
            labels = torch.from_numpy(read_labels(path))
            counts += labels[labels >= 0].bincount(minlength=len(CLASSES))
        return (counts / counts.sum().clamp(min=1) + _LEAST_SHARE).pow(-balance)


def _usable(points: Tensor) -> Tensor:
    return (points.abs().amax(dim=1) <= MAX_RANGE).nonzero()[:, 0]


def collate(samples: Sequence[dict[str, Tensor]]) -> dict[str, Any]:
    """Join scans into one batch. Coordinates gain the scan's number as their first column."""
    shifted, first_voxel = [], 0
    for sample in samples:
        voxel = sample["point_voxel"]
        shifted.append({**sample, "point_voxel": voxel.where(voxel < 0, voxel + first_voxel)})
        first_voxel += len(sample["coordinates"])
    join = {"coordinates": batch_coordinates}
    return {
        name: join.get(name, torch.cat)([sample[name] for sample in shifted]) for name in samples[0]
    }
