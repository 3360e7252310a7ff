"""Combines several tensors: channel by channel on the same coordinates, or on their union."""

from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.minkowski.rows import Rows
from dpengine.minkowski.tensor import SparseTensor, require_sparse
from dpengine.sparse.ops import grids, groups


def cat(*sparse_tensors: Any) -> Any:
    """Concatenate the channels of tensors that have the same coordinates.

    Args:
        *sparse_tensors: Sparse tensors or fields, or one list of them.

    Returns:
        A tensor of the same kind, on the same coordinates.

    Raises:
        UsageError: The coordinates differ.
    """
    first, features = _aligned(sparse_tensors)
    return first.with_features(torch.cat(features, dim=1))


def sum(*sparse_tensors: Any) -> Any:
    """Add up the features of tensors that have the same coordinates.

    Args:
        *sparse_tensors: Sparse tensors or fields, or one list of them.

    Returns:
        A tensor of the same kind, on the same coordinates.

    Raises:
        UsageError: The coordinates differ. Use `+` or `MinkowskiUnion` for such tensors.
    """
    first, features = _aligned(sparse_tensors)
    return first.with_features(torch.stack(features).sum(dim=0))


def mean(*sparse_tensors: Any) -> Any:
    """Average the features of tensors that have the same coordinates.

    Args:
        *sparse_tensors: Sparse tensors or fields, or one list of them.

    Returns:
        A tensor of the same kind, on the same coordinates.

    Raises:
        UsageError: The coordinates differ.
    """
    first, features = _aligned(sparse_tensors)
    return first.with_features(torch.stack(features).mean(dim=0))


def var(*sparse_tensors: Any) -> Any:
    """Compute the variance of each feature across tensors that have the same coordinates.

    Args:
        *sparse_tensors: Sparse tensors or fields, or one list of them.

    Returns:
        A tensor of the same kind. The variance divides by the number of tensors, n, not by n - 1.

    Raises:
        UsageError: The coordinates differ.
    """
    first, features = _aligned(sparse_tensors)
    return first.with_features(torch.stack(features).var(dim=0, correction=0))


class MinkowskiStackCat(nn.Sequential):
    """Gives its input to each of its modules, and joins their outputs with `cat`.

    Construct it like an `nn.Sequential`. The outputs must have the same coordinates.
    """

    def forward(self, x: Rows) -> Any:
        return cat([module(x) for module in self])


class MinkowskiStackSum(nn.Sequential):
    """Like `MinkowskiStackCat`, but adds up the outputs."""

    def forward(self, x: Rows) -> Any:
        return sum([module(x) for module in self])


class MinkowskiStackMean(nn.Sequential):
    """Like `MinkowskiStackCat`, but averages the outputs."""

    def forward(self, x: Rows) -> Any:
        return mean([module(x) for module in self])


class MinkowskiStackVar(nn.Sequential):
    """Like `MinkowskiStackCat`, but takes the variance of the outputs."""

    def forward(self, x: Rows) -> Any:
        return var([module(x) for module in self])


class MinkowskiUnion(nn.Module):
    """Adds up sparse tensors that may have different coordinates."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        """Add the tensors. A voxel that one of them lacks counts as zeros there.

        Args:
            *inputs: Sparse tensors with the same stride and the same number of channels.

        Returns:
            A sparse tensor with every voxel that any input has.

        Raises:
            UsageError: The inputs are not as described.
        """
        for x in inputs:
            require_sparse(x, self)
        if len({x.shape[1] for x in inputs}) != 1:
            raise UsageError(f"A union takes tensors with equally many channels, not {inputs}.")
        grid, places = grids.union([x.grid for x in inputs])
        rows = torch.cat([x.features for x in inputs])
        sums = groups.reduce(rows, torch.cat(list(places)), len(grid.coordinates), "sum")
        return inputs[0].with_features(sums, grid)


def _aligned(given: tuple[Any, ...]) -> tuple[Rows, list[Tensor]]:
    tensors = given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given
    if not tensors or not all(isinstance(x, Rows) and tensors[0].has_rows_of(x) for x in tensors):
        raise UsageError(
            f"Expected sparse tensors or fields on the same coordinates, not {list(tensors)}. "
            "For different coordinates, use + or MinkowskiUnion."
        )
    return tensors[0], [x.features for x in tensors]
