"""The built-in sparse tensor."""

import copy
from typing import Self

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.batching import register_sparse_type
from dpengine.sparse.grid import Grid
from dpengine.sparse.keys import Box, first_occurrences
from dpengine.sparse.pyramid import Pyramid


class SparseTensor:
    """A row of features for each integer coordinate row (cloud, x, y, z).

    Rows keep their order. Of rows with the same coordinates only the first is kept, as in
    MinkowskiEngine: `unique_index` lists the kept rows, and `inverse_mapping` gives each given
    row's place among them. Both are None if there were no duplicates.
    """

    def __init__(self, features: Tensor, coordinates: Tensor, tensor_stride: int = 1) -> None:
        require_rows(features, coordinates)
        coordinates = to_device(coordinates.int(), features.device)
        if tensor_stride != 1 and (coordinates[:, 1:] % tensor_stride).any():
            raise UsageError(f"At stride {tensor_stride}, coordinates must be multiples of it.")
        self.unique_index: Tensor | None = None
        self.inverse_mapping: Tensor | None = None
        box = Box.around(coordinates)
        first, inverse = first_occurrences(coordinates, box)
        if len(first) < len(coordinates):
            self.unique_index, self.inverse_mapping = first, inverse
            features, coordinates = features[first], coordinates[first]
        self.features = features
        self.grid = Grid(Pyramid(box, {tensor_stride: coordinates}), tensor_stride)

    @classmethod
    def _on_grid(cls, features: Tensor, grid: Grid) -> Self:
        """On coordinates that are known to be distinct, so nothing waits for the device."""
        x = object.__new__(cls)
        x.features, x.grid, x.unique_index, x.inverse_mapping = features, grid, None, None
        return x

    @property
    def coordinates(self) -> Tensor:
        return self.grid.coordinates

    @property
    def tensor_stride(self) -> int:
        return self.grid.stride

    @property
    def F(self) -> Tensor:  # noqa: N802
        """The features, by MinkowskiEngine's name."""
        return self.features

    @property
    def C(self) -> Tensor:  # noqa: N802
        """The coordinates, by MinkowskiEngine's name."""
        return self.coordinates

    def with_features(self, features: Tensor, grid: Grid | None = None) -> Self:
        """Other features on the same coordinates, sharing the maps that were built for them."""
        grid = grid or self.grid
        if features.shape[:1] != grid.coordinates.shape[:1]:
            raise UsageError(
                f"{len(grid.coordinates)} coordinates need as many rows of features, not shape "
                f"{tuple(features.shape)}. For other rows, make a new SparseTensor."
            )
        result = object.__new__(type(self))  # every layer does this, and copy.copy is slow
        vars(result).update(vars(self))
        result.features, result.grid = features, grid
        result.unique_index = result.inverse_mapping = None
        return result

    def to(self, device: torch.device | str) -> Self:
        features = to_device(self.features, torch.device(device))
        if features.device == self.features.device:
            return self
        result = self.with_features(features, self.grid.to(features.device))
        if self.unique_index is not None and self.inverse_mapping is not None:
            result.unique_index = to_device(self.unique_index, features.device)
            result.inverse_mapping = to_device(self.inverse_mapping, features.device)
        return result

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        _require_same_coordinates(self, other)
        return self.with_features(self.features + other.features)

    def __iadd__(self, other: "SparseTensor") -> "SparseTensor":
        _require_same_coordinates(self, other)
        self.features += other.features
        return self

    def __len__(self) -> int:
        return len(self.features)

    def __repr__(self) -> str:
        rows, channels = self.features.shape
        return f"SparseTensor({rows} rows, {channels} channels, stride {self.tensor_stride})"


def cat(first: SparseTensor, *others: SparseTensor) -> SparseTensor:
    """Join the channels of tensors on the same coordinates."""
    for other in others:
        _require_same_coordinates(first, other)
    return first.with_features(torch.cat([x.features for x in (first, *others)], dim=1))


def require_rows(features: Tensor, coordinates: Tensor) -> None:
    if coordinates.is_floating_point() or coordinates.ndim != 2 or coordinates.shape[1] != 4:
        raise UsageError(
            f"Coordinates must be integer rows of (cloud, x, y, z), not {coordinates.dtype} of "
            f"shape {tuple(coordinates.shape)}. Features come first, then coordinates; "
            "voxelize() and batch_coordinates() make them from points."
        )
    require_features(features, coordinates)
    require_32_bits(coordinates)


def require_features(features: Tensor, coordinates: Tensor) -> None:
    if features.ndim != 2 or len(features) != len(coordinates):
        raise UsageError(
            f"{len(coordinates)} coordinates need features of shape ({len(coordinates)}, "
            f"channels), not {tuple(features.shape)}."
        )


def require_32_bits(coordinates: Tensor) -> None:
    if coordinates.dtype == torch.int64 and not torch.equal(coordinates, coordinates.int().long()):
        raise UsageError("Coordinates must fit in 32 bits. Centre the cloud, or use larger voxels.")


def _require_same_coordinates(x: SparseTensor, y: SparseTensor) -> None:
    if x.coordinates is not y.coordinates and not torch.equal(x.coordinates, y.coordinates):
        raise UsageError(f"{x} and {y} have different coordinates. Combine tensors of one level.")


def move(x: SparseTensor, device: torch.device) -> SparseTensor:
    moved = copy.copy(x.to(device))
    # A batch that the loader keeps must not keep the maps that the step builds.
    moved.grid = moved.grid.to(moved.features.device)
    return moved


register_sparse_type(
    SparseTensor,
    move=move,
    build=lambda like, features, coordinates: SparseTensor(
        features, coordinates, like.tensor_stride
    ),
)
