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
    """A batch of voxels, with a row of features for each row of integer coordinates.

    The rows keep their order. If several have the same coordinates, only the first is kept, as in
    MinkowskiEngine. `+` and `+=` add tensors that have the same coordinates, and `len` counts the
    rows.

    Args:
        features: A tensor of shape (voxels, channels).
        coordinates: Integer rows of (cloud, x, y, z), in units of the finest voxels.
        tensor_stride: The size of these voxels, in the same units. Each x, y and z must be a
            multiple of it.

    Attributes:
        features: The features of the rows that were kept.
        unique_index: The indices of the given rows that were kept, or None without duplicates.
        inverse_mapping: For each given row, the row that it became, or None without duplicates.

    Raises:
        UsageError: The shapes do not match, the coordinates are not as described or do not fit in
            32 bits, or the box around them has 2 ** 63 cells or more.

    Example:
        ```python
        import torch
        from dpengine import sparse

        coordinates = torch.tensor([[0, 1, 2, 3], [0, 1, 2, 3], [1, 0, 0, 0]])
        x = sparse.SparseTensor(torch.rand(3, 8), coordinates)
        assert x.F.shape == (2, 8) and x.inverse_mapping.tolist() == [0, 0, 1]
        ```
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
        """Make a tensor without the search for duplicates, which would wait for the device."""
        x = object.__new__(cls)
        x.features, x.grid, x.unique_index, x.inverse_mapping = features, grid, None, None
        return x

    @property
    def coordinates(self) -> Tensor:
        """The same as `C`."""
        return self.grid.coordinates

    @property
    def tensor_stride(self) -> int:
        """The size of this tensor's voxels, in units of the finest voxels."""
        return self.grid.stride

    @property
    def F(self) -> Tensor:  # noqa: N802
        """The features, with a row for each voxel."""
        return self.features

    @property
    def C(self) -> Tensor:  # noqa: N802
        """The integer coordinates, with a row for each voxel. The cloud's number comes first."""
        return self.coordinates

    def with_features(self, features: Tensor, grid: Grid | None = None) -> Self:
        """Put other features on the same coordinates. Use it to write a layer of your own.

        Args:
            features: A row for each voxel, with any number of channels.
            grid: Other coordinates, which only the built-in layers give. Leave it out.

        Returns:
            A new sparse tensor, which shares this one's kernel maps.

        Raises:
            UsageError: `features` has another number of rows.
        """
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
        """Move the features and the coordinates to a device.

        Args:
            device: The device.

        Returns:
            A copy on that device, or this tensor if it is already there.
        """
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
    """Concatenate the channels of sparse tensors that have the same coordinates.

    Args:
        first: The tensor whose channels come first.
        *others: The other tensors, in order.

    Returns:
        A sparse tensor on those coordinates.

    Raises:
        UsageError: The coordinates differ.
    """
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
