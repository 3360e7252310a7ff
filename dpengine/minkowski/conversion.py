"""Converts between dense arrays, sparse tensors, fields and plain features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.minkowski.base import MinkowskiModuleBase
from dpengine.minkowski.field import TensorField
from dpengine.minkowski.missing import unsupported
from dpengine.minkowski.rows import Rows
from dpengine.minkowski.tensor import SparseTensor, require_sparse


def dense_coordinates(shape: Sequence[int]) -> Tensor:
    """List the coordinates of every cell of a dense tensor.

    Args:
        shape: The tensor's shape, as (clouds, channels, x, y, ...).

    Returns:
        An int32 row of (cloud, x, y, ...) for each cell.
    """
    axes = [torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:])]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).flatten(0, -2)


def to_sparse(
    x: Tensor,
    format: str | None = None,
    coordinates: Tensor | None = None,
    device: torch.device | str | None = None,
) -> SparseTensor:
    """Convert a dense tensor to a sparse one, without the cells whose channels are all zero.

    Args:
        x: The dense tensor.
        format: A letter for each axis: "B" for the clouds, which come first, "C" for the channels,
            and "X" for each spatial axis. An example is "BXXC". By default, the channels are
            second.
        coordinates: Not supported. Use `to_sparse_all`.
        device: The device of the result. The default is that of `x`.

    Returns:
        A sparse tensor with stride 1.

    Raises:
        UsageError: `format` does not fit `x`, or `coordinates` is given.
    """
    if coordinates is not None:
        raise unsupported("to_sparse(coordinates=...)")
    format = format or "BC" + "X" * (x.ndim - 2)
    if x.ndim < 3 or format.count("C") != 1 or format.replace("C", "") != "B" + "X" * (x.ndim - 2):
        raise UsageError(
            f"The format {format!r} doesn't describe an array of shape {tuple(x.shape)}. It needs "
            "B first, one C for the channels, and an X for each of the one or more other axes."
        )
    x = x.movedim(format.index("C"), -1)
    cells = (x != 0).any(dim=-1).nonzero()
    return SparseTensor(x[cells.unbind(1)], cells.int(), device=device)


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    """Convert a dense tensor to a sparse one that keeps every cell.

    Args:
        dense_tensor: A tensor of shape (clouds, channels, x, y, ...).
        coordinates: The result of `dense_coordinates` for that shape, to save computing it again.

    Returns:
        A sparse tensor with stride 1.
    """
    if coordinates is None:
        coordinates = dense_coordinates(dense_tensor.shape)
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """A layer that converts a dense tensor or a `TensorField` to a sparse tensor.

    Args:
        remove_zeros: Whether to leave out a dense tensor's cells whose channels are all zero.
        coordinates: As for `to_sparse_all`. If they are given, every cell is kept.
    """

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if self.remove_zeros and self.coordinates is None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    """A layer that converts a sparse tensor to a dense one, with `SparseTensor.dense`.

    Args:
        shape: The shape of the result, as (clouds, channels, x, y, ...). By default it is just
            large enough.
    """

    def __init__(self, shape: torch.Size | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        require_sparse(input, self)
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    """A layer that returns the features of a sparse tensor or a field, as a plain tensor."""

    def forward(self, x: Rows) -> Tensor:
        return x.features
