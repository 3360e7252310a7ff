"""A training set of random crops, for clouds that are too large to train on whole."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.utils.data import Dataset

from dpengine.errors import UsageError, require_positive
from dpengine.lidar.classified import checked_classes
from dpengine.lidar.dataset import LEAST_SHARE
from dpengine.sparse.models.minkunet import COARSEST_STRIDE
from dpengine.sparse.samples import make_sample
from dpengine.sparse.voxels import IGNORED


class RandomCrops(Dataset[dict[str, Tensor]]):
    """A training set of random crops, for clouds that are too large to train on whole.

    A crop is an upright cylinder around a random labelled point. It is turned about the vertical
    axis, and mirrored half of the time. Its features are not changed, so they must not depend on
    the direction. Each item is a new crop, with the fields of `make_sample`.

    The clouds are held in memory. All random numbers come from torch's generator, so a resumed run
    gets the same crops as an uninterrupted one.

    Args:
        clouds: For each cloud, three arrays: its positions (n, 3), its features (n, channels) and
            its classes (n,), with `IGNORED` for a point without a label. Positions are kept as
            float64, so survey coordinates lose no precision.
        voxel_size: The length of a voxel's edge, in the unit of the positions.
        radius: The radius of a crop, in the same unit.
        length: The number of crops in an epoch.

    Raises:
        UsageError: A size is not above 0, a cloud's arrays do not match, or no point has a class.

    Example:
        ```python
        import numpy as np
        from torch.utils.data import DataLoader
        from dpengine import lidar

        positions = np.random.rand(1000, 3) * 20
        heights = positions[:, 2:]
        classes = (positions[:, 2] > 10).astype(int)
        crops = lidar.RandomCrops([(positions, heights, classes)], voxel_size=0.5, radius=5)
        batch = next(iter(DataLoader(crops, batch_size=4, collate_fn=lidar.collate)))
        ```
    """

    def __init__(
        self,
        clouds: Iterable[tuple[ArrayLike, ArrayLike, ArrayLike]],
        voxel_size: float,
        radius: float,
        *,
        length: int = 1000,
    ) -> None:
        if not (0 < voxel_size < math.inf and 0 < radius < math.inf):
            raise UsageError(f"voxel_size and radius must be above 0, not {voxel_size}, {radius}.")
        require_positive("length", length)
        self._voxel_size, self._radius, self._length = voxel_size, radius, length
        self._clouds = [_SortedCloud(*cloud) for cloud in clouds]
        self._starts = np.cumsum([0, *(len(cloud.labelled) for cloud in self._clouds)])
        if not self._starts[-1]:
            raise UsageError("No point has a class to learn. Check the files and the label map.")
        if len(widths := {cloud.features.shape[1] for cloud in self._clouds}) > 1:
            raise UsageError(f"All clouds need the same number of features, not {sorted(widths)}.")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        """A new crop at each call, with the fields of `sparse.make_sample`."""
        if index >= self._length:
            raise IndexError(index)
        drawn = int(torch.randint(int(self._starts[-1]), ()))
        number = self._starts.searchsorted(drawn, "right") - 1
        cloud = self._clouds[number]
        centre = cloud.positions[cloud.labelled[drawn - self._starts[number]]]
        rows = cloud.near(centre, self._radius)

        turn, mirror, *shift = torch.rand(5).tolist()
        cos, sin = math.cos(2 * math.pi * turn), math.sin(2 * math.pi * turn)
        x, y, z = (cloud.positions[rows] - centre).T
        turned = np.stack([x * cos - y * sin, (x * sin + y * cos) * (-1) ** (mirror < 0.5), z], 1)
        # Or the grid would always have a corner on the centre, which is most often on the ground.
        turned += np.multiply(shift, COARSEST_STRIDE * self._voxel_size)
        return make_sample(turned, cloud.features[rows], self._voxel_size, cloud.classes[rows])

    def class_weights(self, classes: int, balance: float = 0.5) -> Tensor:
        """Compute class weights that favour the rare classes, for `training_step`.

        Args:
            classes: The number of classes. The clouds may lack some of them.
            balance: How strongly to favour them. At 0, all weights are 1.

        Returns:
            For each class, `(share + 0.02) ** -balance`, where `share` is its share of the points.

        Raises:
            UsageError: A cloud has a class that is not below `classes`.
        """
        labels = np.concatenate([cloud.classes[cloud.labelled] for cloud in self._clouds])
        counts = np.bincount(checked_classes(labels, "The clouds", classes), minlength=classes)
        return torch.from_numpy((counts / len(labels) + LEAST_SHARE) ** -balance).float()


class _SortedCloud:
    """The finite points, in order along the longer side, so that a crop reads only a strip."""

    def __init__(self, positions: ArrayLike, features: ArrayLike, classes: ArrayLike) -> None:
        xyz, values = np.asarray(positions, np.float64), np.asarray(features, np.float32)
        labels = checked_classes(classes, "A cloud's classes")
        if xyz.shape != (len(labels), 3) or values.ndim != 2 or len(values) != len(labels):
            raise UsageError(
                "A cloud needs positions of shape (n, 3), features of shape (n, channels) and n "
                f"classes, not {xyz.shape}, {values.shape} and {len(labels)}."
            )
        rows = np.flatnonzero(np.isfinite(xyz).all(axis=1) & np.isfinite(values).all(axis=1))
        self._axis = xyz[rows, :2].std(axis=0).argmax() if len(rows) else 0
        rows = rows[xyz[rows, self._axis].argsort(kind="stable")]
        self.positions = np.asfortranarray(xyz[rows])  # or each search would copy its column
        self.features, self.classes = values[rows], labels[rows]
        self.labelled = np.flatnonzero(self.classes != IGNORED)

    def near(self, centre: NDArray[np.float64], radius: float) -> NDArray[np.intp]:
        along, middle = self.positions[:, self._axis], centre[self._axis]
        start, end = (
            along.searchsorted(middle - radius),
            along.searchsorted(middle + radius, "right"),
        )
        x, y = (self.positions[start:end, :2] - centre[:2]).T
        return np.flatnonzero(np.hypot(x, y) <= radius) + int(start)
