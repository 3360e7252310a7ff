"""The data set that reads one split of a SemanticKITTI folder."""

from typing import Any

from dpengine.kitti.classes import MOVABLE, OFFICIAL
from dpengine.kitti.folders import PathLike, find_split
from dpengine.lidar.augmentation import Augmentation, Augmenter
from dpengine.lidar.dataset import ScanDataset
from dpengine.lidar.label_map import LabelMap


class SemanticKitti(ScanDataset):
    """One split ("train", "val" or "test") of a SemanticKITTI folder.

    Samples have the fields of `sparse.make_sample`. Unless they are augmented, the fields of
    points follow the file's order, with voxel -1 for a point that is not finite or out of range.

    Args:
        labels: Their folder, if not `data`; or whether to read them. By default, not for "test".
        label_map: Your own classes and splits.
        remission_max: The top of the files' scale of remission, such as 255.
        augment: An `Augmentation`, or whether to use the default one. By default, for "train".
        features: "plain" is x, y, z and remission. The six of "surface" suit coarse voxels.
        point_features: Add the seven "point_features" that a `sparse.PointVoxelNet` takes.
    """

    def __init__(
        self,
        data: PathLike,
        split: str,
        voxel_size: float = 0.05,
        *,
        labels: PathLike | bool | None = None,
        label_map: LabelMap = OFFICIAL,
        remission_max: float = 1,
        augment: Augmentation | bool | None = None,
        features: str = "plain",
        point_features: bool = False,
    ) -> None:
        labels = split != "test" if labels is None else labels
        augment = split == "train" if augment is None else augment
        augment = Augmentation() if augment is True else augment
        self.split = find_split(data, split, data if labels is True else labels or None, label_map)
        super().__init__(
            self.split.scans,
            label_map,
            voxel_size,
            remission_max=remission_max,
            augmenter=Augmenter(augment, label_map, MOVABLE) if augment else None,
            features=features,
            point_features=point_features,
        )
        # A wrong format or scale shows now, and not once in each of a loader's workers.
        for scan in {scan.sequence: scan for scan in reversed(self.split.scans)}.values():
            self._read(scan)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, scans=state["split"].scans)  # older pickles have only the split
