"""Predicts a cloud that is too large for one pass, a tile at a time.

A tile is a core and a margin. The cores divide the cloud between them, and each point takes its
class from its own core. The margin holds the points around the core, which serve only as context.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dpengine.engine import Engine
from dpengine.errors import UsageError
from dpengine.lidar.steps import prediction_step
from dpengine.log import logger
from dpengine.sparse.voxels import IGNORED
from dpengine.training.step_functions import Step

Positions = NDArray[np.floating[Any]]
Rows = NDArray[np.intp]
Key = TypeVar("Key")

MAX_POINTS = 150_000  # above a KITTI scan, and about 1.4 GB for MinkUNet34C on a CPU
MARGIN = 5.0

_POINTS_TO_SAMPLE = 1000
_DRAWS_PER_PLACE = 2  # in a thinned margin, as some draws fall outside it


def predict_cloud(
    engine: Engine,
    positions: Positions,
    encode: Callable[[Rows], Any],
    *,
    step: Step = prediction_step,
    max_points: int = MAX_POINTS,
    margin: float = MARGIN,
) -> NDArray[np.int64]:
    """Predict a class for each point of a cloud of any size.

    A cloud of more than `max_points` points is cut into overlapping tiles, and each device holds
    one tile at a time. A tile has a core, whose points it classifies, and a margin around the core,
    which gives the network context.

    The classes equal those of one pass over the whole cloud under three conditions. The model looks
    no further than `margin`, no margin is thinned out, and `encode` puts all tiles on the same grid
    of voxels.

    Args:
        engine: The Engine that holds the model and the devices.
        positions: A row of x, y and z for each point.
        encode: A function that takes the indices of one tile's points, in rising order, and returns
            their batch. It is called only when a device is about to need the tile.
        step: A step function that returns a class for each point of such a batch.
        max_points: The most points in a tile, with its margin. This limits the memory. Up to half
            of them are the core, and a margin that does not fit in the rest is thinned out.
        margin: How far the margin reaches beyond the core, in the unit of the positions.

    Returns:
        The classes, in the points' order. A point whose position is not finite gets `IGNORED`.

    Raises:
        UsageError: An argument is out of range, or `step` does not give one class for each point.

    Example:
        ```python
        import numpy as np
        import dpengine as dp
        from dpengine import lidar

        positions, features = np.random.rand(200, 3) * 20, np.random.rand(200, 1)

        def encode(rows):
            return lidar.collate([lidar.make_sample(positions[rows], features[rows], 0.5)])

        engine = dp.Engine(dp.sparse.MinkUNet(1, 2, plan="narrow"))
        assert lidar.predict_cloud(engine, positions, encode).shape == (200,)
        ```
    """
    job = (None, positions, encode)
    ((_, classes),) = predict_clouds(engine, [job], step=step, max_points=max_points, margin=margin)
    return classes


def predict_clouds(
    engine: Engine,
    clouds: Iterable[tuple[Key, Positions, Callable[[Rows], Any]]],
    *,
    step: Step = prediction_step,
    max_points: int = MAX_POINTS,
    margin: float = MARGIN,
) -> Iterator[tuple[Key, NDArray[np.int64]]]:
    """`predict_cloud` for a stream of clouds, so that small ones keep every device busy too.

    Each is a key of the caller's, its positions and its `encode`. Each result is that key and the
    classes. The results are in order, apart from those of clouds without a finite point.
    """
    if not isinstance(max_points, Integral) or max_points < 1:
        raise UsageError(f"max_points must be a whole number above zero, not {max_points!r}.")
    if not margin >= 0:
        raise UsageError(f"margin must be 0 or more, not {margin}.")
    waiting: deque[_Tile] = deque()  # the Engine reads a tile ahead for each device
    empty: list[tuple[Key, NDArray[np.int64]]] = []

    def batches() -> Iterator[Any]:
        for key, given, encode in clouds:
            if (positions := np.asarray(given)).shape[1:] != (3,):
                raise UsageError(f"positions must have the shape (n, 3), not {positions.shape}.")
            is_finite = np.isfinite(positions).all(axis=1)
            classes = np.full(len(positions), IGNORED, dtype=np.int64)
            if not (left := np.count_nonzero(is_finite)):
                empty.append((key, classes))
            for core, rows in _tiles(positions, is_finite, max_points, margin):
                left -= len(core)
                waiting.append(_Tile(key, classes, core, rows, is_last=not left))
                yield encode(rows)

    for output in engine.predict(batches(), step):
        key, classes, core, rows, is_last = waiting.popleft()
        if getattr(output, "shape", None) != rows.shape or output.is_floating_point():
            raise UsageError(
                f"A tile of {len(rows)} points needs a tensor with one integer class for each, but "
                f"the step gave {getattr(output, 'shape', type(output))}. Let `encode` keep every "
                "row, and let the step return classes as `prediction_step` does."
            )
        classes[core] = output.numpy()[rows.searchsorted(core)]
        if is_last:
            yield key, classes
    yield from empty


class _Tile(NamedTuple):
    key: Any
    classes: NDArray[np.int64]
    """Those of the whole cloud."""
    core: Rows
    rows: Rows
    is_last: bool


def _tiles(
    positions: Positions, is_finite: NDArray[np.bool_], max_points: int, margin: float
) -> Iterator[tuple[Rows, Rows]]:
    """Each tile's core, and all of its rows."""
    finite = np.flatnonzero(is_finite)
    if not len(finite):
        return
    if len(positions) <= max_points:
        yield finite, np.arange(len(positions))
        return
    cores = _Cores(positions, finite, (max_points + 1) // 2)
    logger.info(f"Predicting {len(positions):,} points in tiles of up to {max_points:,}")
    has_said = False
    for index, core in enumerate(cores.rows):
        around, is_whole = cores.around(index, margin, max_points - len(core))
        if not is_whole and not has_said:
            has_said = True
            logger.info(
                f"The cloud is too dense for whole margins of {margin:g}, so they are thinned out. "
                "Every point is still classified. Larger tiles give the network more context"
            )
        yield core, np.sort(np.concatenate([core, around]))


class _Cores:
    """The leaves of a k-d tree: boxes that hold equal numbers of points, at most `size`."""

    def __init__(self, positions: Positions, rows: Rows, size: int) -> None:
        self._positions, self._order = positions, rows
        count = -(-len(rows) // size)
        self._edges = np.arange(count + 1) * len(rows) // count
        self._split(0, count)
        self.rows = [rows[start:end] for start, end in pairwise(self._edges)]
        boxes = [(xyz.min(axis=1), xyz.max(axis=1)) for xyz in map(self._columns, self.rows)]
        self._low, self._high = np.stack(boxes, axis=2).astype(np.float64)

    def around(self, index: int, margin: float, room: int) -> tuple[Rows, bool]:
        """Up to `room` points within `margin` of a core's box, and whether those are all.

        If there are more, half of the room goes to the nearest, and half to a sample of the whole
        margin. The nearest alone would show the network only a small patch of a dense scan.
        """
        gaps = self._distances(index, self._low, self._high)
        others = np.flatnonzero(gaps <= margin)
        others = others[others != index]
        rows, distances, reach = np.empty(0, np.intp), np.empty(0), margin
        for other in others[gaps[others].argsort(kind="stable")]:
            if len(rows) > room and gaps[other] >= reach:
                break
            more, further = self._within(index, self.rows[other], reach)
            rows, distances = np.append(rows, more), np.append(distances, further)
            if len(rows) > room:  # one too many is kept, as the sign that some were dropped
                nearest = distances.argpartition(room)[: room + 1]
                rows, distances = rows[nearest], distances[nearest]
                reach = distances[room]
        if len(rows) <= room:
            return rows, True

        generator = np.random.default_rng(index)
        drawn = generator.choice(others, _DRAWS_PER_PLACE * room)
        places = generator.integers(self._edges[drawn], self._edges[drawn + 1])
        sample, _ = self._within(index, self._order[places], margin)
        rows = rows[distances.argsort(kind="stable")]
        preferred = np.concatenate([rows[: room // 2], sample, rows[room // 2 :]])
        _, firsts = np.unique(preferred, return_index=True)
        return preferred[np.sort(firsts)[:room]], False

    def _within(self, index: int, rows: Rows, reach: float) -> tuple[Rows, NDArray[np.float64]]:
        """Those of `rows` within `reach` of a core's box, and their distances."""
        xyz = self._columns(rows)
        distances = self._distances(index, xyz, xyz)
        inside = np.flatnonzero(distances <= reach)
        return rows[inside], distances[inside]

    def _split(self, first: int, last: int) -> None:
        """Reorder the rows of these cores, so that each core's lie together."""
        if last - first == 1:
            return
        middle = (first + last) // 2
        start, cut, end = self._edges[[first, middle, last]]
        rows = self._order[start:end]
        # Across the longest side. Quantiles keep a few stray points from choosing it.
        sample = self._columns(rows[:: 1 + len(rows) // _POINTS_TO_SAMPLE])
        low, high = np.quantile(sample, [0.05, 0.95], axis=1, method="nearest")
        axis = (high / 2 - low / 2).argmax()  # halves cannot overflow
        rows[:] = rows[self._positions[rows, axis].argpartition(cut - start)]
        self._split(first, middle)
        self._split(middle, last)

    def _columns(self, rows: Rows) -> Positions:
        """x, y and z as three rows, which NumPy reduces many times faster."""
        return np.ascontiguousarray(self._positions[rows].T)

    def _distances(self, index: int, low: Positions, high: Positions) -> NDArray[np.float64]:
        """From a core's box to other boxes, along the axis that separates them most."""
        with np.errstate(over="ignore"):
            gaps = np.maximum(low - self._high[:, [index]], self._low[:, [index]] - high)
        return np.asarray(gaps.max(axis=0, initial=0))
