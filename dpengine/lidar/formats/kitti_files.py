"""KITTI's .bin and .label files, as one format among the others."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dpengine.errors import UsageError
from dpengine.lidar import files
from dpengine.lidar.formats.fields import AXES
from dpengine.lidar.formats.labelled import LabelledCloud
from dpengine.lidar.formats.rows import binary_chunks, slices
from dpengine.lidar.formats.source import Columns, Source
from dpengine.lidar.output import open_output


class BinSource(Source):
    """Rows of float32: x, y, z and intensity, which nuScenes follows with the laser's number."""

    def __init__(self, path: Path, columns: int | None) -> None:
        super().__init__(path)
        self.set_count(len(files.read_points(path, columns)))
        width = self.size // 4 // self.count
        names = [*AXES, "intensity", *(f"column_{number}" for number in range(5, width + 1))]
        self._dtype = np.dtype([(name, "<f4") for name in names[:width]])

    def chunks(self) -> Iterator[Columns]:
        with self.open() as file:
            yield from binary_chunks(file, self._dtype, self.count)


def write_label(path: Path, cloud: LabelledCloud) -> None:
    with open_output(path) as file:
        for rows in slices(cloud.source.count, row_bytes=8):
            file.write(cloud.raw_ids(rows).tobytes())


def write_bin(path: Path, cloud: LabelledCloud) -> None:
    if not (cloud.is_float32 or cloud.is_near_origin):
        raise UsageError(
            f"{path} can't hold the coordinates of {cloud.source.path}, which are too large for "
            "float32. Write .laz or .ply instead."
        )
    names = [*cloud.axes, cloud.intensity]
    if path.name.lower().endswith(".pcd.bin"):  # nuScenes' readers expect five columns
        names.append("ring" if "ring" in cloud.summaries else "column_5")
    lost = (n for n, summary in cloud.summaries.items() if n not in names and not summary.is_blank)
    cloud.warn_of_losses(path, *cloud.source.only_in_own_format, *lost)
    with open_output(path) as file:
        for chunk in cloud.source.chunks():
            zeros = np.zeros(len(chunk[cloud.axes[0]]))
            rows = np.column_stack([chunk.get(name or "", zeros) for name in names])
            file.write(rows.astype("<f4").tobytes())
        write_label(path.with_suffix(".label"), cloud)
