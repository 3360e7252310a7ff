"""Keeps one point of each voxel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dpengine.errors import UsageError
from dpengine.minkowski.manager import CoordinateManager, dimension_of
from dpengine.minkowski.utils.collation import as_tensor


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: torch.device | str = "cpu",
) -> Any:
    """Put one cloud's points into voxels, and keep the first point of each voxel.

    Args:
        coordinates: A tensor or an array of shape (points, axes), without cloud numbers.
        features: A row for each point.
        labels: A label for each point.
        ignore_label: The label of a voxel whose points have different labels. If the labels' dtype
            can't hold it, they become int64.
        return_index: Also return the index of each voxel's first point.
        return_inverse: Also return the voxel of each point.
        return_maps_only: Return only the index, and the inverse if you asked for it.
        quantization_size: The length of a voxel's edge: one number, or one for each axis. The
            default is 1.
        device: The device on which to compute, and to return the coordinates and the indices.

    Returns:
        The voxels' integer coordinates. If you gave or asked for more, the result is a tuple in the
            order coordinates, features, labels, index, inverse. Features and labels stay arrays if
            they were arrays, and the rest are tensors.

    Raises:
        UsageError: The shapes do not match, a coordinate is not finite, or `quantization_size` is
            not above 0.

    Example:
        ```python
        import torch
        import dpengine.minkowski as ME

        points = torch.tensor([[0.1, 0.1, 0.1], [0.2, 0.2, 0.2], [0.7, 0.1, 0.1]])
        voxels, features = ME.utils.sparse_quantize(points, points, quantization_size=0.5)
        assert voxels.tolist() == [[0, 0, 0], [1, 0, 0]]
        ```
    """
    points = as_tensor(coordinates)
    if points.ndim != 2 or any(x is not None and len(x) != len(points) for x in (features, labels)):
        raise UsageError(
            "sparse_quantize takes coordinates of shape (points, axes), here "
            f"{tuple(points.shape)}, and a row of features and a label for each point."
        )
    if quantization_size is not None:
        if isinstance(coordinates, np.ndarray) and not points.is_floating_point():
            points = points.double()  # as NumPy would divide them
        size = torch.as_tensor(quantization_size, dtype=torch.float64, device=points.device)
        if not (size > 0).all() or size.numel() not in (1, points.shape[1]):
            raise UsageError(
                "quantization_size must be a number above zero, or one for each axis, not "
                f"{quantization_size}."
            )
        points = points / size.to(torch.promote_types(points.dtype, torch.float32))
    manager = CoordinateManager(points.shape[1])
    key, (first, inverse) = manager.insert_and_map(pad(points.to(device), (1, 0)))
    if return_maps_only:
        return (first, inverse) if return_inverse else first
    results = [manager.get_coordinates(key)[:, 1:].contiguous()]
    if features is not None:
        results.append(_take(features, first))
    if labels is not None:
        given = as_tensor(labels).to(first.device)
        is_disputed = (given != given[first][inverse]).reshape(len(given), given.shape[1:].numel())
        results.append(voted := _able_to_hold(_take(labels, first), ignore_label))
        voted[_as_index(inverse[is_disputed.any(dim=1)], voted)] = ignore_label
    results += [first] * return_index + [inverse] * return_inverse
    return tuple(results) if len(results) > 1 else results[0]


def unique_coordinate_map(coordinates: Tensor, tensor_stride: int = 1) -> tuple[Tensor, Tensor]:
    """Find the distinct rows of a batch's coordinates.

    Args:
        coordinates: A tensor with rows of (cloud, x, y, ...).
        tensor_stride: The size of the voxels. It does not change the result.

    Returns:
        `(unique_index, inverse_mapping)`, as in `SparseTensor`.
    """
    manager = CoordinateManager(dimension_of(coordinates))
    return manager.insert_and_map(coordinates, tensor_stride)[1]


def _able_to_hold(labels: Any, value: int) -> Any:
    dtype = torch.as_tensor(labels).dtype
    if dtype.is_floating_point:
        return labels
    if dtype != torch.bool and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
        return labels
    return labels.long() if isinstance(labels, Tensor) else labels.astype(np.int64)


def _take(array: Any, rows: Tensor) -> Any:
    return array[_as_index(rows, array)]


def _as_index(rows: Tensor, array: Any) -> Any:
    return rows.to(array.device) if isinstance(array, Tensor) else rows.cpu().numpy()
