"""Voxelised scans, and batches of them."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from dpengine.errors import UsageError, require_positive
from dpengine.kitti import augmentation
from dpengine.kitti.files import check_sizes, read_labels, read_points
from dpengine.kitti.folders import find_split
from dpengine.sparse.voxels import batch_coordinates, voxelize

MAX_RANGE = 1000.0
"""Metres along any axis. Real scans reach 80."""

# Of x, y, z and remission in street scans, roughly. Trained weights depend on these numbers.
_FEATURE_CENTRE = torch.tensor([0, 0, -1, 0.3])
_FEATURE_SPREAD = torch.tensor([20, 8, 1, 0.15])


class SemanticKitti(Dataset[dict[str, Tensor]]):
    """One split ("train", "val" or "test") of a SemanticKITTI folder.

    A sample holds, per voxel, "coordinates" and the "features" (x, y, z and remission, scaled to
    about unit size) and "labels" of its first point; and per point, "point_voxel" and
    "point_labels". A point that is not finite or lies beyond `MAX_RANGE` has voxel -1.

    By default only "train" is augmented, and only "test" goes without labels. A small `max_yaw`,
    in degrees, keeps the road along x, which a short run learns faster. For training, `max_voxels`
    cuts a random sector from larger scans, which bounds memory and evens out the devices' load.
    """

    def __init__(
        self,
        data: str | os.PathLike[str],
        split: str,
        voxel_size: float = 0.05,
        *,
        augment: bool | None = None,
        labels: bool | None = None,
        max_yaw: float = 180,
        max_voxels: int | None = None,
    ) -> None:
        self.split = find_split(data, split, split != "test" if labels is None else labels)
        require_positive("max_voxels", max_voxels)
        self.voxel_size = voxel_size
        self.max_yaw = max_yaw
        self.max_voxels = max_voxels
        self.augment = split == "train" if augment is None else augment
        for scan in self.split.scans:  # now, and not hours into training
            check_sizes(scan)

    def __len__(self) -> int:
        return len(self.split.scans)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        scan = self.split.scans[index]
        points = torch.from_numpy(read_points(scan.points))
        (usable,) = (points.abs().amax(dim=1) <= MAX_RANGE).nonzero(as_tuple=True)
        if not len(usable):
            raise UsageError(
                f"{scan.points} has no finite point within {MAX_RANGE:g} m. Remove it."
            )
        point_voxel = torch.full((len(points),), -1)
        points = points.index_select(0, usable)
        if self.augment:
            points = augmentation.augment(points, self.max_yaw)
        voxels = voxelize(points[:, :3], self.voxel_size)
        if self.max_voxels:
            voxels = augmentation.sector(voxels, self.max_voxels)
        sample = {
            "coordinates": voxels.coordinates,
            "features": (points[voxels.first_point] - _FEATURE_CENTRE) / _FEATURE_SPREAD,
            "point_voxel": point_voxel.index_copy_(0, usable, voxels.point_voxel),
        }
        if scan.labels:
            sample["point_labels"] = torch.from_numpy(read_labels(scan.labels))
            sample["labels"] = sample["point_labels"][usable[voxels.first_point]]
        return sample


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
