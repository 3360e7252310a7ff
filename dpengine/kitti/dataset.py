"""The data set that reads one split of a SemanticKITTI folder."""

from typing import Any

from dpengine.kitti.classes import OFFICIAL
from dpengine.kitti.folders import find_split
from dpengine.kitti.sequence_files import PathLike
from dpengine.lidar.augmentation import Augmentation, Augmenter
from dpengine.lidar.dataset import ScanDataset
from dpengine.lidar.label_map import LabelMap


class SemanticKitti(ScanDataset):
    """One split of a folder of scans, such as SemanticKITTI's.

    Samples have the fields of `sparse.make_sample`. Unless they are augmented, the fields of
    points follow the file's order, with voxel -1 for a point that is not finite or out of range.

    Args:
        data: The folder of sequences, to which the paths in list files are relative.
        split: "train", "val", "test", another split of the label map, or several as "train+val".
        voxel_size: In metres.
        labels: Their folder, if not `data`; or whether to read them. By default, not for "test".
        label_map: Your own classes and splits.
        remission_max: The top of the files' scale of remission, such as 255.
        augment: An `Augmentation`, or whether to use the default one. By default, for a split
            that is "train" or is joined with it.
        features: "plain" is x, y, z and remission. The six of "surface" suit coarse voxels.
        point_features: Add the seven "point_features" that a `sparse.PointVoxelNet` takes.
        scan_folder: The folder inside each sequence that holds its scans. By default "velodyne",
            or else the only one that has .bin files.
        label_folder: The same for labels. By default "labels", or else the only one.
        columns: The floats in a row of a scan. By default four, or five where that is certain.

    Raises:
        UsageError: The split has no scans, or a file is absent, damaged or ambiguous.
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
        scan_folder: str | None = None,
        label_folder: str | None = None,
        columns: int | None = None,
    ) -> None:
        labels = split != "test" if labels is None else labels
        augment = "train" in map(str.strip, str(split).split("+")) if augment is None else augment
        augment = Augmentation() if augment is True else augment
        self.split = find_split(
            data,
            split,
            data if labels is True else labels or None,
            label_map,
            scan_folder=scan_folder,
            label_folder=label_folder,
        )
        super().__init__(
            self.split.scans,
            label_map,
            voxel_size,
            remission_max=remission_max,
            augmenter=Augmenter(augment, label_map) if augment else None,
            features=features,
            point_features=point_features,
            columns=columns,
        )
        # A wrong format or scale shows now, and not once in each of a loader's workers.
        for scan in {scan.sequence: scan for scan in reversed(self.split.scans)}.values():
            self._read(scan)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, scans=state["split"].scans)  # older pickles have only the split
