"""Reads binary scan and label files, and explains what is wrong with a damaged one.

A scan file holds a row of float32 for each point: x, y, z, remission, and perhaps a fifth column
such as the ring number. A label file holds one uint32 for each point.
"""

import stat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpengine.errors import UsageError
from dpengine.lidar import remission
from dpengine.lidar.columns import likely_columns
from dpengine.lidar.label_map import UNKNOWN, LabelMap
from dpengine.log import plural

MAX_POINTS = 10_000_000
"""In one scan. Real ones have about 125,000."""
MAX_RANGE = 1000.0
"""Metres along any axis. Real scans reach 80."""

Points = NDArray[np.float32]

_MAX_REMISSION = 1e6  # beyond any sensor's scale
_USUAL_COLUMNS = (4, 5)
_FLOAT_BYTES = 4
_LABEL_BYTES = 4
_AS_UINT32 = "Save labels as little-endian uint32."
_IN_WORDS = {3: "three", 4: "four", 5: "five", 6: "six"}
_OTHER_LABELS = {1: "uint8", 2: "uint16", 8: "int64"}  # by bytes a point


def check_sizes(scan: Path, labels: Path | None = None, columns: int | None = None) -> int:
    """The number of points in a scan. It is read only if the sizes leave its columns open."""
    possible = possible_columns(scan, labels, columns)
    if labels or columns or possible == (4,):
        return scan.stat().st_size // (possible[0] * _FLOAT_BYTES)
    return len(read_points(scan))


def possible_columns(
    scan: Path, labels: Path | None = None, columns: int | None = None, max_points: int = MAX_POINTS
) -> tuple[int, ...]:
    """The numbers of columns that the files' sizes allow. Wrong sizes are an error."""
    if columns is not None and columns < 3:
        raise UsageError(f"columns must be at least 3, for x, y and z, not {columns}.")
    allowed = (columns,) if columns else _USUAL_COLUMNS
    size = _size(scan)
    possible = tuple(n for n in allowed if size % (n * _FLOAT_BYTES) == 0)
    _require_within(max_points, size // (max(possible, default=allowed[0]) * _FLOAT_BYTES), scan)
    if labels:
        found, rest = divmod(size, _size(labels))  # a label is as large as a float
        if not rest and found in possible:
            return (found,)
        if not rest and found in _IN_WORDS and found not in allowed:
            raise UsageError(f"{scan}, going by the size of its labels, {_seems_to_have(found)}")
    if not possible:
        raise _cut_short(scan, size, allowed[0])
    if labels:
        require_label_count(labels, size // (possible[0] * _FLOAT_BYTES), scan)
    return possible


def count_labels(path: Path) -> int:
    """The number of labels in a file that has no scan to be compared with."""
    size = _size(path)
    _require_within(MAX_POINTS, size // _LABEL_BYTES, path)
    if size % _LABEL_BYTES:
        raise UsageError(f"{path} has {size} bytes, so it is probably cut short. {_AS_UINT32}")
    return size // _LABEL_BYTES


def require_label_count(path: Path, points: int, counterpart: Path) -> None:
    size = _size(path)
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


def read_points(
    path: Path,
    columns: int | None = None,
    *,
    labels: Path | None = None,
    max_points: int = MAX_POINTS,
    max_range: float = MAX_RANGE,
) -> Points:
    """Rows of x, y, z and remission, of which at least one has a return.

    Args:
        columns: The floats a point. None: four, or five where that is certain. With three,
            remission is 0. Those after the fourth are left out.
        labels: The scan's label file, whose size settles the columns.
        max_points: Refuse a file with more.
        max_range: Refuse a file that has most of its points farther out, in metres.
    """
    possible = possible_columns(path, labels, columns, max_points)
    values = np.fromfile(path, "<f4")
    if labels and possible == (5,) and not columns and likely_columns(values) == [4]:
        require_label_count(labels, len(values) // 4, path)  # exactly a fifth of them is missing
    rows = values.reshape(-1, possible[0] if labels else _columns(path, values, possible, columns))
    _require_within(max_points, len(rows), path)
    if rows.shape[1] == 3:
        rows = np.pad(rows, [(0, 0), (0, 1)])
    points = np.ascontiguousarray(rows[:, :4])
    if np.isnan(points[0, 3]) and np.isnan(points[:, 3]).all():
        points[:, 3] = 0  # the sensor gives none
    # Range images fill a row without a return with -1. Zeros stay zeros when scaled or mirrored.
    marked = np.flatnonzero(points[:, 3] == -1)
    points[marked[(points[marked] == -1).all(axis=1)]] = 0
    if problem := _problem(points, max_range, is_layout_stated=bool(columns)):
        raise UsageError(f"{path} {problem}")
    return points


def usable(points: Points) -> NDArray[np.bool_]:
    """A mask of the points that have a return and are within the limits."""
    if points.min(initial=0) >= -MAX_RANGE and points.max(initial=0) <= MAX_RANGE:  # the fast way
        mask = np.ones(len(points), dtype=bool)
    else:
        mask = _in_all_columns(np.abs(points) <= np.array([*[MAX_RANGE] * 3, _MAX_REMISSION], "f4"))
    mask[_at_origin(points)] = False
    return mask


def has_return(points: Points) -> NDArray[np.bool_]:
    """A mask of the rows that are finite, and whose position is not all zeros."""
    mask = _in_all_columns(np.isfinite(points))
    mask[_at_origin(points)] = False
    return mask


def doubts(points: Points, remission_max: float) -> list[str]:
    """Everything to say of a scan's contents. Each item completes "<path> has ..."."""
    return [*filter(None, [remission_doubt(points, remission_max)]), *left_out(points)]


def left_out(points: Points) -> list[str]:
    """What to say of the rows that are not `usable`. Each item completes "<path> has ..."."""
    returns = np.count_nonzero(has_return(points))
    empty, far = len(points) - returns, returns - np.count_nonzero(usable(points))
    kinds = [
        (empty, "without a return (the position is all zeros, or a value is not finite)"),
        (far, f"beyond {MAX_RANGE:g} m, or with remission beyond {_MAX_REMISSION:,.0f}"),
    ]
    return [
        f"{plural(int(count), 'point')} that the network won't see, of {len(points)}: {kind}. Such "
        "points are predicted as unlabelled."
        for count, kind in kinds
        if count
    ]


def remission_doubt(points: Points, remission_max: float) -> str | None:
    """What to say if a scan's remission is absent, or on another scale than the stated one."""
    values = _returns(points)[:, 3]
    return remission.doubt(values[np.abs(values) <= _MAX_REMISSION], remission_max)


def read_labels(path: Path, label_map: LabelMap) -> NDArray[np.int64]:
    """Each point's class, from a file of labels or predictions."""
    raw = np.fromfile(path, "<u4", count_labels(path))
    classes = label_map.to_classes(raw)
    ids = raw.view("<u2")[::2]
    # Such numbers would read as unlabelled, with odd instances.
    if not ids[0] and not ids.any() and raw.max() >= 2**24:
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


def _columns(path: Path, values: Points, possible: tuple[int, ...], stated: int | None) -> int:
    """Choose among the `possible` numbers of columns, by the file's contents."""
    if stated and stated not in _IN_WORDS:
        return stated
    likely = likely_columns(values)
    fitting = [n for n in possible if n in likely]
    if not fitting:
        if len(values) % likely[0]:
            raise _cut_short(path, values.nbytes, likely[0])
        raise UsageError(f"{path} {_seems_to_have(likely[0])}")
    if stated or fitting == [4] or (fitting == [5] and 4 not in likely):
        return fitting[0]
    if 4 in fitting and _has_remission_of_four(values):
        return 4
    raise UsageError(
        f"{path} may have four or five floats a point: its size and contents don't settle which. "
        "Give --columns 4 or --columns 5."
    )


def _has_remission_of_four(values: Points) -> bool:
    """For too few points to compare columns: whether only rows of four can end in remission."""
    four, five = (np.nan_to_num(values[3::n]) for n in _USUAL_COLUMNS)
    four, five = four[four != -1], five[five != -1]
    if not (four.any() or five.any()):
        return not np.nan_to_num(values).any()  # so that the error says that nothing is in it
    is_five_odd = five.min(initial=0) < 0 or four.max(initial=0) <= 1 < five.max(initial=0)
    return bool(four.min(initial=0) >= 0 and is_five_odd)


def _seems_to_have(columns: int) -> str:
    return (
        f"seems to have {_IN_WORDS[columns]} floats a point. Give --columns {columns} if they are "
        f"x, y, z{' and then remission' * (columns > 3)}."
    )


def _cut_short(path: Path, size: int, columns: int) -> UsageError:
    return UsageError(
        f"{path} has {size} bytes, which isn't a scan of {columns * _FLOAT_BYTES}-byte points. It "
        "is probably cut short: download it again. If it has another number of float32 a point, "
        "give --columns."
    )


def _problem(points: Points, max_range: float, is_layout_stated: bool) -> str | None:
    returns = _returns(points)
    if not len(returns):
        if np.isfinite(points).all(axis=1).any():
            return "holds only zeros as positions, so no row has a return. Download it again."
        return "has no finite point. Export it again, or remove it."
    # Rows of another length put coordinates where remission belongs.
    is_negative = (returns[:, 3] < 0) & (returns[:, 3] != -1)
    if not is_layout_stated and np.count_nonzero(is_negative) > len(returns) / 20:
        return (
            "has negative remission, so its rows may not be four floats. Give --columns, or save "
            "x, y, z and remission as little-endian float32."
        )
    within = _in_all_columns(np.abs(returns) <= np.array([*[max_range] * 3, _MAX_REMISSION], "f4"))
    if np.count_nonzero(within) < len(returns) / 2:
        return (
            f"has most of its points beyond the limit of {max_range:.0f} m. Scans are in metres, "
            "with the sensor at the origin, as little-endian float32."
        )
    return None


def _returns(points: Points) -> Points:
    """A few thousand of the rows that have a return, or all if they are few."""
    for rows in (np.ascontiguousarray(points[:: 1 + len(points) // 60_000 * 30]), points):
        returns = rows.compress(has_return(rows), axis=0)
        if len(returns) >= 200:
            break
    return returns


def _at_origin(points: Points) -> NDArray[np.intp]:
    rows = np.flatnonzero(points[:, 0] == 0)  # one column first, which is several times faster
    return np.asarray(rows[(points[rows, 1] == 0) & (points[rows, 2] == 0)])


def _in_all_columns(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The same as `mask.all(axis=1)`, which is slow for short rows."""
    return np.asarray(mask[:, 0] & mask[:, 1] & mask[:, 2] & mask[:, 3])


def _require_within(limit: int, points: int, path: Path) -> None:
    if points > limit:
        raise UsageError(f"{path} is past the limit of {limit:,} points a scan. Split it up.")


def _size(path: Path) -> int:
    try:
        status = path.stat()
    except OSError as error:
        raise UsageError(f"{path} can't be read ({error.strerror}). Is it a broken link?") from None
    if not stat.S_ISREG(status.st_mode):
        raise UsageError(f"{path} is not a file. Remove or rename it.")
    if not status.st_size:
        raise UsageError(f"{path} is empty. It was probably cut short: download or write it again.")
    return status.st_size
