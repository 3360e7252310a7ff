"""Turns a point cloud into a voxelised sample, and collates samples into a batch."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.sparse.voxels import IGNORED, Voxels, to_points, voxelize


def make_sample(
    positions: Tensor | ArrayLike,
    features: Tensor | ArrayLike,
    voxel_size: float,
    labels: Tensor | ArrayLike | None = None,
) -> dict[str, Tensor]:
    """Turn a point cloud into a sample of voxels, which `collate` can join into a batch.

    Call it in your data set's `__getitem__`, after any augmentation. A point is left out if its
    position or one of its features is not finite. The sample has these fields:

    - "coordinates": for each voxel, its x, y and z as int32.
    - "features": for each voxel, the mean of its points' features.
    - "labels": for each voxel, the most common label of its points. The lowest wins a tie, and it
      is -100 if no point has a label.
    - "points": for each voxel, its number of points.
    - "point_voxel": for each point, the row of its voxel, or -1 if it was left out.
    - "point_features": for each point, its features and then three more columns. These are its x, y
      and z within the voxel, from -1 to 1.
    - "point_labels": for each point, its label, or -100.

    Args:
        positions: A tensor or an array of shape (points, 3). Give map coordinates as float64, or
            centre them first, because float32 is too coarse for such large numbers.
        features: A tensor or an array of shape (points, channels).
        voxel_size: The length of a voxel's edge, in the unit of the positions.
        labels: An integer for each point. A negative one means that the point has no label.

    Returns:
        The sample, as a dict of tensors. Without `labels`, it lacks the two fields of labels.

    Raises:
        UsageError: The shapes do not match, `voxel_size` is not above 0, or a point lies more than
            2 ** 31 voxels from the origin.

    Example:
        ```python
        import torch
        from dpengine import sparse

        positions, colors = torch.rand(100, 3), torch.rand(100, 3)
        sample = sparse.make_sample(positions, colors, 0.25, labels=torch.randint(5, (100,)))
        batch = sparse.collate([sample, sample])
        assert batch["cloud_sizes"].tolist() == [100, 100]
        ```
    """
    xyz, values = _tensor(positions), _tensor(features).float()
    classes = None if labels is None else _tensor(labels)
    if xyz.shape[1:] != (3,) or values.ndim != 2 or len(values) != len(xyz):
        raise UsageError(
            "A cloud needs positions of shape (n, 3) and features of shape (n, channels), not "
            f"{tuple(xyz.shape)} and {tuple(values.shape)}."
        )
    if classes is not None and (classes.shape != (len(xyz),) or classes.is_floating_point()):
        raise UsageError(
            f"{len(xyz)} points need one integer label each, not {classes.dtype} of shape "
            f"{tuple(classes.shape)}."
        )
    kept = xyz.isfinite().all(dim=1) & values.isfinite().all(dim=1)

    def describe(rows: Tensor, voxels: Voxels) -> dict[str, Tensor]:
        own = torch.cat([rows, offsets(xyz[kept], voxel_size)], dim=1)
        return {"features": voxels.mean(rows), "point_features": own}

    return assemble(xyz, values, kept, voxel_size, classes, describe)


def assemble(
    positions: Tensor,
    values: Tensor,
    kept: Tensor,
    voxel_size: float,
    labels: Tensor | None,
    describe: Callable[[Tensor, Voxels], dict[str, Tensor]],
) -> dict[str, Tensor]:
    """A sample of the `kept` points, whose features `describe` makes from their `values`."""
    is_whole = bool(kept.all())

    def only_kept(rows: Tensor) -> Tensor:
        return rows if is_whole else rows[kept]

    def for_all(rows: Tensor, fill: int) -> Tensor:
        return rows if is_whole else to_points(rows, kept.cumsum(0) * kept - 1, fill)

    voxels = voxelize(only_kept(positions), voxel_size)
    sample = {
        "coordinates": voxels.coordinates,
        **describe(only_kept(values), voxels),
        "points": voxels.point_voxel.bincount(),
        "point_voxel": for_all(voxels.point_voxel, -1),
    }
    if "point_features" in sample:
        sample["point_features"] = for_all(sample["point_features"], 0)
    if labels is not None:
        labels = labels.long()
        sample["point_labels"] = labels.where(labels >= 0, IGNORED)
        sample["labels"] = voxels.majority(only_kept(labels))
    return sample


def offsets(positions: Tensor, voxel_size: float) -> Tensor:
    """Where each point lies in its voxel, from -1 to 1 along each axis."""
    cells = positions.to(torch.promote_types(positions.dtype, torch.float32)) / voxel_size
    return (2 * (cells - cells.floor()) - 1).float()


def collate(samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join samples from `make_sample` into a batch. Use it as a DataLoader's `collate_fn`.

    Args:
        samples: The samples. You may add tensors of your own to them.

    Returns:
        A dict with each field concatenated. "coordinates" gains the cloud's number as its first
            column, and "point_voxel" refers to the rows of the whole batch. The new field
            "cloud_sizes" holds each cloud's number of points.

    Raises:
        UsageError: The samples do not all have the same fields.
    """
    shifted, first_voxel = [], 0
    for sample in samples:
        if sample.keys() != samples[0].keys():
            raise UsageError(
                f"One sample has {list(samples[0])} and another {list(sample)}. Give all the same "
                "fields: a cloud without labels can have -100 for each point."
            )
        voxel = sample["point_voxel"]
        shifted.append({**sample, "point_voxel": voxel.where(voxel < 0, voxel + first_voxel)})
        first_voxel += len(sample["coordinates"])
    join = {"coordinates": batch_coordinates}
    batch = {name: join.get(name, torch.cat)([x[name] for x in shifted]) for name in samples[0]}
    return batch | {"cloud_sizes": torch.tensor([len(x["point_voxel"]) for x in samples])}


def batch_coordinates(clouds: Sequence[Tensor]) -> Tensor:
    """Join the voxel coordinates of several clouds into those of one batch.

    Args:
        clouds: For each cloud, its integer rows of (x, y, z).

    Returns:
        Rows of (cloud, x, y, z), with the clouds numbered from 0.
    """
    pad = torch.nn.functional.pad
    return torch.cat([pad(cloud, (1, 0), value=index) for index, cloud in enumerate(clouds)])


def _tensor(values: Tensor | ArrayLike) -> Tensor:
    # A copy, since torch can't share read-only or reversed arrays.
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
