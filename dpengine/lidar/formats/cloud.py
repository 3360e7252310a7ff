"""A point cloud that was read from a file of any format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpengine.errors import UsageError
from dpengine.lidar.formats.fields import AXES, INTENSITIES, LABELS, find, find_all
from dpengine.lidar.formats.source import Source


@dataclass
class FieldSummary:
    """What a writer must know of a field before it has seen all of its chunks."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """Of one point's value."""
    low: float = np.inf
    high: float = -np.inf
    """The range of its finite values."""
    is_finite: bool = True
    is_whole: bool = True
    fits_float32: bool = True

    @property
    def is_blank(self) -> bool:
        return self.is_finite and self.low == self.high == 0

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def add(self, values: NDArray[Any]) -> None:
        values = np.ascontiguousarray(values)
        if values.dtype.kind == "f":
            finite = np.isfinite(values)
            if not finite.all():
                self.is_finite = self.is_whole = False
                values = values[finite]
            self.is_whole = self.is_whole and bool((values == np.rint(values)).all())
        if values.size:
            self.low = min(self.low, float(values.min()))
            self.high = max(self.high, float(values.max()))
            self.fits_float32 = self.fits_float32 and bool((values == values.astype("f4")).all())


class PointCloud:
    """The points of a file, in the file's order. Make one with `read_cloud`.

    A field is one value that every point has, such as its intensity. Only the attributes below are
    held in memory. The other fields stay in the file. `len` counts the points.

    Attributes:
        path: The file.
        positions: Rows of x, y and z, as float64. They are NaN where the file has NaN.
        intensity: Each point's intensity, as float32 on the file's own scale. It is None if the
            file has no such field.
        raw_ids: Each point's label, as uint32. It is None if the file has no field of labels, or if
            they are not whole numbers.
    """

    def __init__(self, source: Source) -> None:
        self.path: Path = source.path
        self.positions: NDArray[np.float64] = np.empty((source.count, 3))
        self.intensity: NDArray[np.float32] | None = None
        self.raw_ids: NDArray[np.uint32] | None = None
        self._source = source
        self._summaries: dict[str, FieldSummary] = {}
        with np.errstate(invalid="ignore", over="ignore"):
            self._read()
        if not all(self._summaries[axis].low < np.inf for axis in self._axes):
            raise UsageError(f"{self.path} has no finite point. Export it again, or remove it.")

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        return f"<PointCloud {self.path}: {len(self):,} points with {', '.join(self.fields)}>"

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of all of the file's fields."""
        return tuple(self._summaries)

    @property
    def intensity_max(self) -> float | None:
        """The likely top of the intensity's scale, or None if the file does not show it.

        It is 255 for an 8-bit field, and for a 16-bit field whose largest value is from 2 to 255.
        It is 65535 for a 16-bit field that has a value above 4095.
        """
        if self._intensity_field is None:
            return None
        summary = self._summaries[self._intensity_field]
        if summary.dtype.kind != "u" or summary.dtype.itemsize > 2:
            return None
        if summary.dtype.itemsize == 1 or 1 < summary.high <= 255:
            return 255.0
        return 65535.0 if summary.high >= 2**12 else None

    def field(self, name: str) -> NDArray[Any]:
        """Read one field from the file again.

        Args:
            name: One of `fields`.

        Returns:
            Its value for each point, in the file's own type.

        Raises:
            UsageError: There is no such field, or the file has changed.
        """
        if name not in self._summaries:
            raise UsageError(f"{self.path} has no field {name!r}, only {', '.join(self.fields)}.")
        summary, start = self._summaries[name], 0
        values = np.empty((len(self), *summary.shape), summary.dtype)
        for chunk in self._source.chunks():
            values[start : start + len(chunk[name])] = chunk[name]
            start += len(chunk[name])
        return values

    def _read(self) -> None:
        rows = slice(0, 0)
        for chunk in self._source.chunks():
            if not self._summaries:
                self._prepare(chunk)
            rows = slice(rows.stop, rows.stop + len(chunk[self._axes[0]]))
            for name, values in chunk.items():
                self._summaries[name].add(values)
            for index, axis in enumerate(self._axes):
                self.positions[rows, index] = chunk[axis]
            if self.intensity is not None and self._intensity_field:
                self.intensity[rows] = chunk[self._intensity_field]
            if self.raw_ids is not None:  # through int64, so that -1 wraps as in a .label file
                self.raw_ids[rows] = chunk[self._label_fields[0]].astype(np.int64)
        if self._label_fields and not self._summaries[self._label_fields[0]].is_whole:
            self.raw_ids = None

    def _prepare(self, chunk: dict[str, NDArray[Any]]) -> None:
        for name, values in chunk.items():
            self._summaries[name] = FieldSummary(values.dtype.newbyteorder("="), values.shape[1:])
        scalars = [name for name, values in chunk.items() if values.ndim == 1]
        self._axes = find_all(scalars, AXES)
        if not self._axes:
            raise UsageError(
                f"{self.path} has no fields x, y and z, only {', '.join(chunk)[:200]}. Export it "
                "with its positions."
            )
        self._intensity_field = next(iter(find(scalars, INTENSITIES)), None)
        self._label_fields = find(scalars, LABELS)
        if self._intensity_field:
            self.intensity = np.empty(len(self), np.float32)
        if self._label_fields:
            self.raw_ids = np.empty(len(self), np.uint32)
