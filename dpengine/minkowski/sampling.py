"""Layers that take a sparse tensor's features at other places: pruning and interpolation."""

from typing import Any

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.minkowski.base import MinkowskiModuleBase
from dpengine.minkowski.tensor import SparseTensor, require_sparse
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.ops.grids import pruned
from dpengine.sparse.ops.interpolation import interpolate


class MinkowskiPruning(MinkowskiModuleBase):
    """Removes voxels from a sparse tensor."""

    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        """Keep only the rows where the mask is true.

        Args:
            input: A sparse tensor.
            mask: A boolean for each row.

        Returns:
            A sparse tensor with those rows, in their order.

        Raises:
            UsageError: `mask` has another shape or dtype.
        """
        require_sparse(input, self)
        if mask.dtype not in (torch.bool, torch.uint8) or mask.shape != (len(input),):
            raise UsageError(
                f"Pruning {input} takes a boolean mask of shape ({len(input)},), not {mask.dtype} "
                f"of shape {tuple(mask.shape)}."
            )
        rows = to_device(mask.nonzero()[:, 0], input.device)
        return input.with_features(input.features[rows], pruned(input.grid, rows))


class MinkowskiInterpolation(MinkowskiModuleBase):
    """Interpolates a sparse tensor's features linearly, at any points.

    Args:
        return_kernel_map: Also return which voxels contribute to which points, as a pair of
            tensors: the rows of the voxels, and the rows of the points.
        return_weights: Also return the weight of each such contribution.
    """

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        """Compute the features at the points. Empty voxels count as zeros.

        Args:
            input: A sparse tensor.
            tfield: A plain tensor with rows of (cloud, x, y, ...), which may be real numbers.

        Returns:
            A plain tensor with a row for each point. If you asked for the kernel map or the
                weights, the result is a tuple in which they follow it.
        """
        require_sparse(input, self)
        rows, weights = input.corners_of(tfield)
        results: list[Any] = [interpolate(input.features, rows, weights)]
        if self.return_kernel_map:
            results.append(((rows[rows > 0] - 1).int(), rows.nonzero()[:, 1].int()))
        if self.return_weights:
            results.append(weights[rows > 0])
        return tuple(results) if len(results) > 1 else results[0]
