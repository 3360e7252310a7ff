"""KITTI's .bin and .label files, as one format among the others."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dpengine.errors import UsageError
from dpengine.lidar import files
from dpengine.lidar.formats.fields import AXES
from dpengine.lidar.formats.labelled import LabelledCloud
from dpengine.lidar.formats.rows import slices
from dpengine.lidar.formats.source import MAX_POINTS, Columns, Source
from dpengine.lidar.output import open_output

_MAX_RANGE = 2e7  # metres, which is beyond any survey's coordinates


class BinSource(Source):
    """Rows of float32: x, y, z and intensity, which nuScenes follows with the laser's number."""

    def __init__(self, path: Path, columns: int | None) -> None:
        super().__init__(path)
        self._points = files.read_points(path, columns, max_points=MAX_POINTS, max_range=_MAX_RANGE)
        self.set_count(len(self._points))
        self._width = self.size // self._points.itemsize // self.count

    def chunks(self) -> Iterator[Columns]:
        further = (f"column_{number}" for number in range(5, self._width + 1))
        names = [*AXES, "intensity", *further][: self._width]
        row_bytes = self._width * self._points.itemsize
        with self.open() as file:
            for rows in slices(self.count, row_bytes):
                points = self._points[rows]  # in which rows without a return have one form
                stored = np.frombuffer(file.read(len(points) * row_bytes), "<f4")
                columns = [*points.T, *stored.reshape(-1, self._width).T[4:]]
                yield dict(zip(names, columns, strict=False))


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
