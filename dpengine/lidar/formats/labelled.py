"""The fields of an output: those of the input, with new labels and colours."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpengine.errors import UsageError
from dpengine.lidar.formats.cloud import PointCloud
from dpengine.lidar.formats.fields import AXES, COLORS, FLOAT32_RANGE, find_colors, free_name
from dpengine.lidar.formats.source import Columns
from dpengine.lidar.label_map import LabelMap
from dpengine.log import warn
from dpengine.sparse.voxels import IGNORED

_NO_ANSWER_COLOR = (128, 128, 128)
_RESERVED = (*AXES, *COLORS, "label", "scalar_label", "rgb")  # the writers' own fields


class LabelledCloud:
    """A cloud and its classes, which a writer takes in chunks."""

    def __init__(
        self, cloud: PointCloud, classes: NDArray[np.int64], label_map: LabelMap, colors: bool
    ) -> None:
        _check_classes(cloud, classes, len(label_map.classes))
        self.source, self.summaries = cloud._source, cloud._summaries
        self.axes, self.intensity = cloud._axes, cloud._intensity_field
        self.own_labels = cloud._label_fields
        self.own_colors = find_colors([n for n, x in self.summaries.items() if not x.shape])
        self.classes, self.label_map, self.colors = classes, label_map, colors
        self._palette = np.array([*label_map.colors, _NO_ANSWER_COLOR], np.uint8)

    @property
    def largest_id(self) -> int:
        """The label map's largest id, not the cloud's, so that all tiles get the same layout."""
        classes = np.append(np.arange(len(self.label_map.classes)), self.classes.min())
        return int(self.label_map.to_raw_ids(classes).max())

    @property
    def is_float32(self) -> bool:
        """Whether float32 holds every position exactly."""
        return all(self.summaries[axis].fits_float32 for axis in self.axes)

    @property
    def is_near_origin(self) -> bool:
        return all(self.summaries[axis].magnitude < FLOAT32_RANGE for axis in self.axes)

    def raw_ids(self, rows: slice) -> NDArray[np.uint32]:
        return self.label_map.to_raw_ids(self.classes[rows].astype(np.int64))

    def class_colors(self, rows: slice) -> NDArray[np.uint8]:
        classes = self.classes[rows].astype(np.int64)
        return self._palette[np.where(classes == IGNORED, -1, classes)]

    def originals(self, colors: bool) -> dict[str, str]:
        """New names for the file's labels, and for its colours if asked. Zeros are not kept."""
        replaced = [name for name in self.own_labels if not self.summaries[name].is_blank]
        if colors and not all(self.summaries[name].is_blank for name in self.own_colors):
            replaced += self.own_colors
        names: dict[str, str] = {}
        for name in replaced:
            names[name] = free_name(f"original_{name}", {*self.summaries, *names.values()})
        return names

    def copied(self) -> dict[str, str]:
        """For each field that `chunks` copies unchanged, its name in the output."""
        is_8_bit = all(self.summaries[name].dtype == np.uint8 for name in self.own_colors)
        names = self.originals(colors=self.colors or not is_8_bit)
        for name in self.summaries:
            if name not in (*self.axes, *self.own_labels, *self.own_colors):
                names[name] = free_name(name, {*_RESERVED, *names.values()})
        return {name: names[name] for name in self.summaries if name in names}

    def chunks(self, position_type: str) -> Iterator[Columns]:
        """x, y and z, then 8-bit red, green and blue if there are any, `label`, and the rest."""
        copied, rows = self.copied(), slice(0, 0)
        for chunk in self.source.chunks():
            rows = slice(rows.stop, rows.stop + len(chunk[self.axes[0]]))
            positions = (chunk[axis].astype(position_type) for axis in self.axes)
            columns = dict(zip(AXES, positions, strict=True))
            if self.colors or self.own_colors:
                colors = self.class_colors(rows).T if self.colors else self._as_8_bit(chunk)
                columns |= zip(COLORS, colors, strict=True)
            columns["label"] = self.raw_ids(rows)
            yield columns | {new: chunk[old] for old, new in copied.items()}

    def warn_of_losses(self, path: Path, *losses: str) -> None:
        if lost := [*self.source.left_out, *losses]:
            warn(f"{path} is written without these parts of {self.source.path}: {', '.join(lost)}.")

    def _as_8_bit(self, chunk: Columns) -> NDArray[Any]:
        colors = np.stack([chunk[name] for name in self.own_colors])
        high = max(self.summaries[name].high for name in self.own_colors)
        # Floats usually reach 1, and LAS's 16-bit fields often hold 8-bit values.
        full = 1 if colors.dtype.kind == "f" and high <= 1 else 255 if high <= 255 else 65535
        return np.asarray(np.rint(np.nan_to_num(colors) * (255 / full)).clip(0, 255), np.uint8)


def _check_classes(cloud: PointCloud, classes: NDArray[np.int64], count: int) -> None:
    if classes.shape != (len(cloud),) or classes.dtype.kind not in "iu":
        raise UsageError(
            f"{cloud.path} has {len(cloud):,} points, and needs one integer class for each. "
            f"`classes` is {classes.dtype} of shape {classes.shape}."
        )
    is_wrong = (classes >= count) | ((classes < 0) & (classes != IGNORED))
    if is_wrong.any():
        raise UsageError(
            f"`classes` holds {classes[is_wrong.argmax()]}. Give the label map's classes, from 0 "
            f"to {count - 1}, or {IGNORED} for no answer. They are converted to raw ids for you."
        )
