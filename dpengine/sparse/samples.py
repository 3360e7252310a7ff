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
    """Voxelise a cloud, given as rows of (x, y, z) with a row of features and a label for each.

    Per voxel, the sample holds "coordinates", "features" (its points' mean), "points" (how many)
    and "labels" (their commonest). Per point it holds "point_voxel", "point_labels" and
    "point_features", which gain the offset within the voxel as three last columns. A point with a
    value that is not finite is left out: its voxel is -1. Negative labels become -100.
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
    """Join samples into a batch, for a DataLoader's `collate_fn`.

    Coordinates gain the cloud's number as their first column, and "point_voxel" counts through
    the whole batch. "cloud_sizes" is added: each cloud's number of points.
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
    """Join clouds' rows of (x, y, z) into rows of (cloud, x, y, z)."""
    pad = torch.nn.functional.pad
    return torch.cat([pad(cloud, (1, 0), value=index) for index, cloud in enumerate(clouds)])


def _tensor(values: Tensor | ArrayLike) -> Tensor:
    # A copy, since torch can't share read-only or reversed arrays.
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
