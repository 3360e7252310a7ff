"""Chooses the reader or the writer that a file's suffix names."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpengine.errors import UsageError
from dpengine.lidar.formats.cloud import PointCloud
from dpengine.lidar.formats.kitti_files import BinSource, write_bin, write_label
from dpengine.lidar.formats.labelled import LabelledCloud
from dpengine.lidar.formats.las_reader import LasSource
from dpengine.lidar.formats.las_writer import write_las
from dpengine.lidar.formats.pcd import PcdSource, write_pcd
from dpengine.lidar.formats.ply import PlySource, write_ply
from dpengine.lidar.formats.source import Source, reading
from dpengine.lidar.label_map import LabelMap

_SOURCES: dict[str, Callable[[Path], Source]] = {
    ".ply": PlySource,
    ".pcd": PcdSource,
    ".las": LasSource,
    ".laz": LasSource,
}
_WRITERS = {
    ".label": write_label,
    ".bin": write_bin,
    ".ply": write_ply,
    ".pcd": write_pcd,
    ".las": write_las,
    ".laz": write_las,
}

SUFFIXES = (".bin", *_SOURCES)
"""Of the files that can be read, in lower case. These and .label can be written."""


def read_cloud(path: str | os.PathLike[str], columns: int | None = None) -> PointCloud:
    """Read the points of a .bin, PLY, PCD, LAS or LAZ file, in the file's order.

    Args:
        path: The file. Its suffix, in upper or lower case, names the format.
        columns: The number of floats for each point of a .bin file. The default is four, or five
            where that is certain. The other formats ignore it.

    Returns:
        A cloud with every point of the file, including those whose position is NaN.

    Raises:
        UsageError: The file is damaged, empty or too large, or its library is not installed.
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"{path} can't be read. Give a file that ends in {', '.join(SUFFIXES)}.")
    with reading(path):
        return PointCloud(BinSource(path, columns) if suffix == ".bin" else _SOURCES[suffix](path))


def write_cloud(
    path: str | os.PathLike[str],
    cloud: PointCloud,
    classes: NDArray[np.int64],
    label_map: LabelMap,
    *,
    colors: bool = True,
) -> None:
    """Write a cloud to a new file, with a label for each point.

    The points keep their order. Their other fields are copied from the cloud's own file, so that
    file must not have changed. Labels and colours that are replaced are kept, in fields whose names
    start with `original_`.

    Args:
        path: The new file. Its suffix names the format: .bin, .ply, .pcd, .las or .laz, or .label
            for the labels alone. A .bin file can't hold labels, so a .label file is written beside
            it.
        cloud: The result of `read_cloud`.
        classes: Each point's class, or `IGNORED` if it has none. They are written as raw ids.
        label_map: The map that gives each class its raw id and its colour.
        colors: Whether to colour the points by class. Otherwise they keep their own colours.

    Raises:
        UsageError: `classes` doesn't fit the cloud or the map, the format can't hold the positions,
            or `path` is the cloud's own file or can't be written.

    Example:
        ```python
        import numpy as np
        from dpengine import lidar

        np.array([[5, 0, -1.7, 0.2], [5, 1, 3, 0.4]], "float32").tofile("scan.bin")
        cloud = lidar.read_cloud("scan.bin", columns=4)
        classes = (cloud.positions[:, 2] > 0).astype(int)
        labels = lidar.LabelMap.of({"ground": 2, "plants": 5})
        lidar.write_cloud("scan.label", cloud, classes, labels)
        assert np.fromfile("scan.label", "uint32").tolist() == [2, 5]
        ```
    """
    path = Path(path).expanduser()
    write = _WRITERS.get(path.suffix.lower())
    if write is None:
        raise UsageError(f"{path} can't be written. End its name in {', '.join(_WRITERS)}.")
    if path.exists() and cloud.path.exists() and path.samefile(cloud.path):
        raise UsageError(f"{path} is the file that the points come from. Choose another place.")
    write(path, LabelledCloud(cloud, np.asarray(classes), label_map, colors))
