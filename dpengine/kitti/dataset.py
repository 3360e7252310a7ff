"""The data set that reads one split of a SemanticKITTI folder."""

from typing import Any

from dpengine.kitti.classes import OFFICIAL
from dpengine.kitti.folders import find_split
from dpengine.kitti.sequence_files import PathLike
from dpengine.lidar.augmentation import Augmentation, Augmenter
from dpengine.lidar.dataset import ScanDataset
from dpengine.lidar.label_map import LabelMap


class SemanticKitti(ScanDataset):
    """A data set of one split of SemanticKITTI, or of other scans in the same layout.

    Each item is one scan, with the fields of `sparse.make_sample`. Without augmentation, the points
    keep the file's order. A point that has no return or is out of range has the voxel -1.

    Args:
        data: The folder of sequences. The paths in list files are relative to it.
        split: "train", "val", "test", another split of the label map, or several as "train+val".
        voxel_size: The length of a voxel's edge, in metres.
        labels: The folder of the labels, if it is not `data`. Or give True or False, for whether to
            read labels. By default they are read for every split but "test".
        label_map: The classes and the splits. The default is SemanticKITTI's.
        remission_max: The largest value on the files' scale of remission (the strength of the
            returned light), such as 255.
        augment: An `Augmentation`, True for the default one, or False for none. By default, a split
            that includes "train" is augmented.
        features: "plain" gives each voxel four features: its x, y, z and remission. "surface" gives
            six, which also say how rough the surface is, and suit coarse voxels.
        point_features: Add the seven "point_features" that a `sparse.PointVoxelNet` takes.
        scan_folder: The folder inside each sequence that holds its scans. The default is
            "velodyne", or else the only folder that has .bin files.
        label_folder: The same for labels. The default is "labels", or else the only such folder.
        columns: The number of floats for each point in a scan file. The default is four, or five
            where the files clearly have five.

    Raises:
        UsageError: The split has no scans, or a file is absent, damaged or ambiguous.

    Example:
        ```python
        from torch.utils.data import DataLoader
        from dpengine import kitti

        kitti.write_synthetic("data", scans=1, beams=8, columns=90)
        scans = kitti.SemanticKitti("data", "train", voxel_size=0.2)
        batch = next(iter(DataLoader(scans, batch_size=2, collate_fn=kitti.collate)))
        assert batch["features"].shape[1] == 4
        ```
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
