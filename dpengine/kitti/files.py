"""Reading and writing scans and labels."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpengine.errors import UsageError
from dpengine.kitti.folders import Scan
from dpengine.kitti.labels import CLASSES, UNKNOWN, to_classes, to_raw_ids

_POINT_BYTES = 16
_LABEL_BYTES = 4
_FIVE_FLOATS = "It seems to have five floats a point; save x, y, z and remission alone."
_CUT_SHORT = "It is probably cut short; download it again."


def check_sizes(scan: Scan) -> None:
    """Refuse a scan whose file sizes are wrong, without reading it."""
    size = _size(scan.points)
    label_bytes = _size(scan.labels) if scan.labels else None
    if not size or size % _POINT_BYTES or size == 5 * (label_bytes or 0):
        five = size and (size == 5 * label_bytes if label_bytes else size % 20 == 0)
        raise UsageError(
            f"{scan.points} has {size} bytes, which isn't a scan of 16-byte points. "
            + (_FIVE_FLOATS if five else _CUT_SHORT)
        )
    points = size // _POINT_BYTES
    if label_bytes is not None and label_bytes != points * _LABEL_BYTES:
        wide = label_bytes == points * 8
        raise UsageError(
            f"{scan.labels} has {label_bytes} bytes, but {scan.points} has {points} points, which "
            f"need {points * _LABEL_BYTES}. "
            + (
                "It seems to hold int64; save labels as uint32."
                if wide
                else "One is cut short, or they belong to different scans."
            )
        )


def read_points(path: Path) -> NDArray[np.float32]:
    """Rows of x, y, z and remission, from a file whose size has been checked."""
    points = np.fromfile(path, dtype="<f4").reshape(-1, 4)
    remission = points[
        :: 1 + len(points) // 10_000 * 5, 3
    ]  # a sample; its step is no multiple of 5
    # Misaligned rows put coordinates in this column, and many of those are negative.
    if np.mean(remission < 0) > 0.05:
        raise UsageError(f"{path} has negative remission values. {_FIVE_FLOATS}")
    if np.mean(remission > 1) > 0.05:
        warnings.warn(
            f"Scans in {path.parent} have remission above 1, where SemanticKITTI's runs from 0 "
            "to 1. Use one scale for training and prediction.",
            stacklevel=2,
        )
    return points


def read_labels(path: Path, rows: slice | NDArray[np.int64] = slice(None)) -> NDArray[np.int64]:
    """Each point's class, from a file whose size has been checked."""
    raw = np.fromfile(path, dtype="<u4")[rows]
    classes = to_classes(raw)
    if (classes == UNKNOWN).any():
        unknown = np.unique(raw[classes == UNKNOWN] & 0xFFFF).tolist()
        hint = "They look like training ids. " if raw.max() <= len(CLASSES) else ""
        raise UsageError(
            f"{path} has ids that SemanticKITTI doesn't define: {unknown[:10]}. {hint}"
            "Label files hold raw ids, such as 10 for car and 40 for road."
        )
    return classes


def write_labels(path: Path, classes: NDArray[np.int64]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(to_raw_ids(classes).tobytes())


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise UsageError(f"{path} can't be read ({error.strerror}). Is it a broken link?") from None
