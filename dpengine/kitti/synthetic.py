"""Synthetic scans in SemanticKITTI's format, since the data set itself can't be shipped."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpengine.errors import UsageError
from dpengine.kitti.classes import CLASSES, OFFICIAL
from dpengine.kitti.sequence_files import SYNTHETIC_NOTE
from dpengine.kitti.street import street
from dpengine.lidar import simulated_sensor
from dpengine.sparse.voxels import IGNORED

_RANGE = 50.0
_REMISSION = np.random.default_rng(0).permutation(np.linspace(0.1, 0.8, len(CLASSES)))


def write_synthetic(
    out: str | os.PathLike[str], scans: int = 4, *, beams: int = 32, columns: int = 720
) -> int:
    """Write synthetic street scans in SemanticKITTI's format, to try things without the data set.

    As in the real data, there are 22 sequences, and the test sequences have no labels. The same
    arguments always give the same files.

    Args:
        out: The folder to write to. It is created if needed.
        scans: The number of scans in each sequence.
        beams: The number of lasers of the simulated sensor.
        columns: The number of directions in which each laser measures during one turn.

    Returns:
        The total number of scans that were written.

    Raises:
        UsageError: The folder holds sequences that are not synthetic.
    """
    root = Path(out)
    if (root / "sequences").exists() and not (root / SYNTHETIC_NOTE).exists():
        raise UsageError(f"{root} holds sequences that aren't synthetic. Choose another folder.")
    root.mkdir(parents=True, exist_ok=True)
    (root / SYNTHETIC_NOTE).write_text("Synthetic scans made by dpengine. Not SemanticKITTI.\n")
    directions = simulated_sensor.rays(beams, columns)
    sequences = [*OFFICIAL.train, *OFFICIAL.val, *OFFICIAL.test]
    for sequence in map(int, sequences):
        folder = root / "sequences" / f"{sequence:02}"
        (folder / "velodyne").mkdir(parents=True, exist_ok=True)
        for frame in range(scans):
            points, classes = _scan(directions, np.random.default_rng([sequence, frame]))
            (folder / "velodyne" / f"{frame:06}.bin").write_bytes(points.tobytes())
            if sequence not in OFFICIAL.test:
                (folder / "labels").mkdir(exist_ok=True)
                OFFICIAL.to_raw_ids(classes).tofile(folder / "labels" / f"{frame:06}.label")
    return scans * len(sequences)


def _scan(
    directions: simulated_sensor.Floats, rng: np.random.Generator
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    solids = street(rng)
    distances, which = simulated_sensor.cast(directions, solids)
    returned = distances < _RANGE
    classes = np.array([CLASSES.index(solid.label) for solid in solids])[which[returned]]
    roughness = np.where(classes == CLASSES.index("vegetation"), 0.25, 0.02)
    positions = directions[returned] * rng.normal(distances[returned], roughness)[:, None]
    remission = rng.normal(_REMISSION[classes], 0.1).clip(0, 1)
    classes[rng.random(len(classes)) < 0.02] = IGNORED
    return np.column_stack([positions, remission]).astype("<f4"), classes
