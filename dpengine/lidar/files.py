"""Reads binary scan and label files, and explains what is wrong with a damaged one.

A scan file holds four float32 values for each point, and a label file holds one uint32.
"""

import stat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpengine.errors import UsageError
from dpengine.lidar.label_map import UNKNOWN, LabelMap

MAX_POINTS = 10_000_000
"""In one scan. Real ones have about 125,000."""
MAX_RANGE = 1000.0
"""Metres along any axis. Real scans reach 80."""

Points = NDArray[np.float32]

_MAX_REMISSION = 1e6  # beyond any sensor's scale
_POINT_BYTES = 16
_LABEL_BYTES = 4
_AS_FOUR_FLOATS = "Save x, y, z and remission alone, as little-endian float32."
_AS_UINT32 = "Save labels as little-endian uint32."
# By bytes a point.
_OTHER_SCANS = {12: "three floats", 20: "five floats", 24: "six floats"}
_OTHER_LABELS = {1: "uint8", 2: "uint16", 8: "int64"}


def check_sizes(scan: Path, labels: Path | None = None) -> int:
    """The number of points in a scan. Refuses files of the wrong size, without reading them."""
    size = _size(scan, _POINT_BYTES)
    label_bytes = _size(labels, _LABEL_BYTES) if labels else 0
    for point_bytes, layout in _OTHER_SCANS.items():
        if size * _LABEL_BYTES == point_bytes * label_bytes:
            raise UsageError(
                f"{scan} seems to have {layout} a point, going by the size of its labels. "
                + _AS_FOUR_FLOATS
            )
    if size % _POINT_BYTES:
        five = ", or has five floats a point" if size % 20 == 0 and not labels else ""
        raise UsageError(
            f"{scan} has {size} bytes, which isn't a scan of 16-byte points. It is probably cut "
            f"short{five}. Download it again, or export it as four float32 a point."
        )
    if labels:
        require_label_count(labels, size // _POINT_BYTES, scan)
    return size // _POINT_BYTES


def count_labels(path: Path) -> int:
    """The number of labels in a file that has no scan to be compared with."""
    size = _size(path, _LABEL_BYTES)
    if size % _LABEL_BYTES:
        raise UsageError(f"{path} has {size} bytes, so it is probably cut short. {_AS_UINT32}")
    return size // _LABEL_BYTES


def require_label_count(path: Path, points: int, counterpart: Path) -> None:
    size = _size(path, _LABEL_BYTES)
    if size != points * _LABEL_BYTES:
        cause = "One is cut short, or they belong to different scans."
        if size % points == 0 and size // points in _OTHER_LABELS:
            cause = f"It seems to hold {_OTHER_LABELS[size // points]}. {_AS_UINT32}"
        if size == 2 * points and counterpart.suffix.lower() == ".bin":
            cause += " Or else the scan holds float64, and must be float32."
        raise UsageError(
            f"{path} has {size} bytes, but {counterpart} has {points} points, which need "
            f"{points * _LABEL_BYTES}. {cause}"
        )


def read_points(path: Path) -> Points:
    """Rows of x, y, z and remission, of which at least one is `usable`."""
    points = np.fromfile(path, "<f4", check_sizes(path) * 4).reshape(-1, 4)
    sample = _sample(points)
    if not sample[usable(sample)].any():
        sample = points
    if problem := _layout_problem(points) or _range_problem(sample):
        raise UsageError(f"{path} {problem}")
    return points


def usable(points: Points) -> NDArray[np.bool_]:
    """A mask of the points that are finite and within the limits."""
    if points.min(initial=0) >= -MAX_RANGE and points.max(initial=0) <= MAX_RANGE:  # the fast way
        return np.ones(len(points), dtype=bool)
    within: NDArray[np.bool_] = np.abs(points) <= np.array([*[MAX_RANGE] * 3, _MAX_REMISSION], "f4")
    return np.asarray(within.all(axis=1))


def remission_doubt(points: Points, remission_max: float) -> str | None:
    """What to say if a scan's remission is on another scale than the stated one."""
    sample = _sample(points)
    remission = sample[usable(sample), 3]
    if len(remission) and np.mean(remission > remission_max) > 0.05:
        likely = next((n for n in (255, 65535) if remission_max < remission.max() <= n), "N")
        return f"remission above {remission_max:g}. Give its scale, as --remission-max {likely}."
    if len(remission) and 0 < remission.max() <= 1 < remission_max / 10:
        return f"remission up to 1, not {remission_max:g}. Give its scale, as --remission-max 1."
    return None


def read_labels(path: Path, label_map: LabelMap) -> NDArray[np.int64]:
    """Each point's class, from a file of labels or predictions."""
    raw = np.fromfile(path, "<u4", count_labels(path))
    classes = label_map.to_classes(raw)
    ids = raw & 0xFFFF
    if not ids.any() and raw.max() >= 2**24:  # it would read as unlabelled, with odd instances
        raise UsageError(f"{path} seems to hold float32 or big-endian numbers. {_AS_UINT32}")
    if (classes == UNKNOWN).any():
        unknown = np.unique(ids[classes == UNKNOWN]).tolist()
        # Training ids often mark unlabelled points with 255, -1 or -100.
        known = ids[(ids != 255) & (raw < 2**31)]
        hint = "They look like training ids. " * bool(
            known.max(initial=0) <= len(label_map.classes)
        )
        raise UsageError(
            f"{path} has ids that the label map doesn't define: {unknown[:10]}. {hint}Label files "
            f"hold raw ids, such as {label_map.raw_ids[0][0]} for {label_map.classes[0]}. For a "
            "data set with other ids, give --label-map."
        )
    return classes


def _layout_problem(points: Points) -> str | None:
    """Rows of another width put coordinates where remission belongs, which is never negative."""

    def is_negative_or_large(width: int) -> tuple[bool, bool]:
        remission = _sample(points.reshape(-1, width))[:, 3]
        remission = remission[np.isfinite(remission)]
        few = len(remission) / 20
        return (remission < 0).sum() > few, (remission > 1).sum() > few

    with np.errstate(invalid="ignore"):
        negative, large = is_negative_or_large(4)
        if (negative or large) and points.size % 5 == 0:
            five_negative, five_large = is_negative_or_large(5)
            if not five_negative and (negative or not five_large):
                return f"seems to have five floats a point. {_AS_FOUR_FLOATS}"
    if negative:
        return f"has negative remission, so its rows are not four floats. {_AS_FOUR_FLOATS}"
    return None


def _range_problem(points: Points) -> str | None:
    finite = np.isfinite(points).all(axis=1).sum()
    if not finite:
        return "has no finite point. Export it again, or remove it."
    if (points == 0).all():
        return "holds only zeros. Download it again."
    if usable(points).sum() < finite / 2:
        return (
            f"has most of its points beyond the limit of {MAX_RANGE:g} m. Scans are in metres, "
            "with the sensor at the origin, as little-endian float32."
        )
    return None


def _sample(rows: Points) -> Points:
    """A few thousand rows. The step shares no factor with any likely width of a row."""
    return rows[:: 1 + len(rows) // 60_000 * 30]


def _size(path: Path, point_bytes: int) -> int:
    try:
        status = path.stat()
    except OSError as error:
        raise UsageError(f"{path} can't be read ({error.strerror}). Is it a broken link?") from None
    if not stat.S_ISREG(status.st_mode):
        raise UsageError(f"{path} is not a file. Remove or rename it.")
    if not status.st_size:
        raise UsageError(f"{path} is empty. It was probably cut short: download or write it again.")
    if status.st_size > MAX_POINTS * point_bytes:
        raise UsageError(f"{path} is past the limit of {MAX_POINTS:,} points a scan. Split it up.")
    return status.st_size
