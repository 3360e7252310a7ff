"""Joins clouds into a batch. Arrays may be torch's or NumPy's."""

import logging
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dpengine.errors import UsageError

Device = torch.device | str | None


def batched_coordinates(
    coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Device = None
) -> Tensor:
    """Join the coordinates of several clouds into those of one batch.

    Args:
        coords: For each cloud, a tensor or an array of shape (points, axes).
        dtype: The result's dtype. An integer dtype rounds down. Use a float for a `TensorField`.
        device: The result's device. The default is that of the clouds.

    Returns:
        Rows of (cloud, x, y, ...), with the clouds numbered from 0.

    Raises:
        UsageError: The clouds do not all have such a shape, with the same axes.
    """
    clouds = [as_tensor(cloud) for cloud in coords]
    if len({cloud.shape[1:] for cloud in clouds}) != 1 or clouds[0].ndim != 2:
        raise UsageError(
            "Expected a list of clouds, each of shape (points, axes) with the same axes, not "
            f"shapes {[tuple(cloud.shape) for cloud in clouds[:4]]}."
        )
    if not dtype.is_floating_point:
        clouds = [cloud.floor() if cloud.is_floating_point() else cloud for cloud in clouds]
    rows = [pad(cloud.to(dtype), (1, 0), value=number) for number, cloud in enumerate(clouds)]
    return torch.cat(rows).to(device)


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Device = None,
) -> tuple[Any, ...]:
    """Join the coordinates, the features and the labels of several clouds into a batch.

    Args:
        coords: For each cloud, a tensor or an array of shape (points, axes).
        feats: For each cloud, a tensor or an array of shape (points, channels).
        labels: The labels of each cloud.
        dtype: The dtype of the batch's coordinates, as for `batched_coordinates`.
        device: The device of the batch's coordinates. The features and the labels are not moved.

    Returns:
        `(coordinates, features)`, and then the labels if you gave any. Labels are concatenated if
            they are tensors or arrays, and otherwise stay a list.

    Raises:
        UsageError: A cloud has different numbers of coordinates and features.
    """
    if (sizes := list(map(len, coords))) != list(map(len, feats)):
        raise UsageError(
            f"The clouds have {sizes} coordinates but {list(map(len, feats))} rows of features."
        )
    batch = batched_coordinates(coords, dtype, device), _joined(feats)
    if labels is None:
        return batch
    are_arrays = all(isinstance(x, Tensor | np.ndarray) for x in labels)
    return *batch, _joined(labels) if are_arrays else list(labels)


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Device = None
) -> tuple[Any, ...]:
    """Join samples into a batch with `sparse_collate`. Use it as a DataLoader's `collate_fn`.

    Args:
        data: The samples, each of which is `(coordinates, features, labels)`. The labels may be
            left out.
        dtype: The dtype of the batch's coordinates.
        device: The device of the batch's coordinates.

    Returns:
        The result of `sparse_collate`.
    """
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """A `collate_fn` like `batch_sparse_collate`, with a limit on the points in a batch.

    The first cloud that would pass the limit is dropped, with all later clouds of that batch. A
    warning is logged when that happens.

    Args:
        limit_numpoints: The most points in a batch. With 0 or less, there is no limit.
        dtype: The dtype of the batch's coordinates.
        device: The device of the batch's coordinates.

    Raises:
        UsageError: When it is called, the batch's first cloud alone is over the limit.
    """

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Device = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        limit, totals = self.limit_numpoints, accumulate(len(sample[0]) for sample in list_data)
        kept = sum(total <= limit or limit <= 0 for total in totals)
        if not kept:
            raise UsageError(f"The batch's first cloud exceeds limit_numpoints={limit}. Raise it.")
        if kept < len(list_data):
            logging.getLogger(__name__).warning(
                "Only %d of %d clouds fit in limit_numpoints=%d.", kept, len(list_data), limit
            )
        return batch_sparse_collate(list_data[:kept], self.dtype, self.device)


def as_tensor(array: Any) -> Tensor:
    """`torch.as_tensor`, which also takes a flipped NumPy array, by copying it."""
    is_flipped = isinstance(array, np.ndarray) and any(step < 0 for step in array.strides)
    return torch.as_tensor(array.copy() if is_flipped else array)


def _joined(arrays: Sequence[Any]) -> Tensor:
    return torch.cat([torch.atleast_1d(as_tensor(array)) for array in arrays])
