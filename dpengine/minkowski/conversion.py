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
    """The coordinates of every cell of an array of [clouds, channels, x, y, ...]."""
    axes = [torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:])]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).flatten(0, -2)


def to_sparse(
    x: Tensor,
    format: str | None = None,
    coordinates: Tensor | None = None,
    device: torch.device | str | None = None,
) -> SparseTensor:
    """The cells that aren't all zeros. `format` names the axes, as in "BCXX" or "BXXC"."""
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
    """Every cell. `coordinates` saves making `dense_coordinates` again."""
    if coordinates is None:
        coordinates = dense_coordinates(dense_tensor.shape)
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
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
    def __init__(self, shape: torch.Size | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        require_sparse(input, self)
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Rows) -> Tensor:
        return x.features
