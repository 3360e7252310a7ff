"""The tensor field: features on points with real-valued coordinates."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from dpengine.minkowski.enums import SparseTensorQuantizationMode as Mode
from dpengine.minkowski.kernel_generator import PerAxis, per_axis
from dpengine.minkowski.keys import CoordinateMapKey
from dpengine.minkowski.manager import CoordinateManager
from dpengine.minkowski.rows import Rows, read_arguments, reduction_of
from dpengine.minkowski.tensor import SparseTensor, on_grid
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.batching import register_sparse_type
from dpengine.sparse.grid import Grid, round_down
from dpengine.sparse.ops import grids, groups, interpolation
from dpengine.sparse.pyramid import Level
from dpengine.sparse.tensor import require_features


class TensorField(Rows):
    """A batch of points, with a row of features for each row of real-valued coordinates.

    `sparse()` merges the points into voxels, and `SparseTensor.slice` returns to the points. A
    field also has a `SparseTensor`'s `F`, `C`, `D`, `tensor_stride`, `coordinate_manager`, views of
    single clouds, `float`, `double` and `detach`. Arithmetic needs the same coordinates.

    Args:
        features: A tensor of shape (points, channels).
        coordinates: Rows of (cloud, x, y, ...), in units of the finest voxels. So divide the
            positions by the voxel size first.
        tensor_stride: The stride that is recorded in the field's key.
        coordinate_field_map_key: The key of another field, in place of `coordinates`. Give that
            field's `coordinate_manager` too.
        coordinate_manager: The manager that holds the coordinates. By default, a new one is made.
        quantization_mode: How `sparse()` merges the points of a voxel.
        allocator_type: It is accepted and has no effect.
        minkowski_algorithm: It is accepted and has no effect.
        requires_grad: If given, it is set on the features.
        device: The device to move the features and the coordinates to.

    Raises:
        UsageError: The shapes do not match, a coordinate is not finite, or you gave both or neither
            of `coordinates` and a key.

    Example:
        ```python
        import torch
        import dpengine.minkowski as ME

        points = torch.rand(100, 3)
        coordinates = ME.utils.batched_coordinates([points / 0.25], dtype=torch.float32)
        field = ME.TensorField(points, coordinates)
        voxels = ME.MinkowskiConvolution(3, 8, kernel_size=3, dimension=3)(field.sparse())
        assert voxels.slice(field).F.shape == (100, 8)
        ```
    """

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        key = coordinate_field_map_key
        features, coordinates, manager = read_arguments(
            features, coordinates, key, coordinate_manager, device
        )
        if coordinates is not None:
            key = manager.insert_field(coordinates, tensor_stride)
        assert key is not None
        require_features(features, manager.get_coordinate_field(key))
        self.features, self._pyramid, self._level = features, manager.pyramid, key.level
        self.quantization_mode = quantization_mode
        if requires_grad is not None:
            self.requires_grad_(requires_grad)

    @property
    def coordinates(self) -> Tensor:
        return self._pyramid.points[self._level]

    @property
    def tensor_stride(self) -> list[int]:
        return list(self._level.strides)

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return CoordinateManager.of(self._pyramid)

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        """The key under which the coordinate manager holds this field's coordinates."""
        return CoordinateMapKey(*self._level)

    coordinate_key = coordinate_field_map_key

    def with_features(self, features: Tensor) -> Self:
        require_features(features, self.coordinates)
        result = copy.copy(self)
        result.features = features
        return result

    def to(self, device: torch.device | str) -> Self:
        """A copy with a manager of its own, so that a kept batch doesn't keep a step's maps."""
        result = self.with_features(to_device(self.features, torch.device(device)))
        result._pyramid = self._pyramid.to(result.device)
        return result

    def origins(self) -> tuple[Grid, Tensor]:
        return grids.origins(self._pyramid, self.coordinates)

    def sparse(
        self,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """Merge the points of each voxel into one row.

        Args:
            tensor_stride: The size of the voxels to make.
            coordinate_map_key: The key of existing voxels to use instead. Points outside them are
                left out.
            quantization_mode: How to merge the features. The default is the field's own mode.

        Returns:
            A sparse tensor with the same coordinate manager.
        """
        reduction = reduction_of(quantization_mode or self.quantization_mode)
        if coordinate_map_key is None:
            level = Level(per_axis("tensor_stride", tensor_stride, self.D))
            cells = round_down(self.coordinates, level.strides)
            grid, _, places = grids.insert(self._pyramid, cells, level)
            rows = places + 1
        else:
            grid = self.coordinate_manager.grid(coordinate_map_key)
            rows = self.inverse_mapping(coordinate_map_key) + 1
        # Group 0 collects the points that have no voxel.
        features = groups.reduce(self.features, rows, len(grid.coordinates) + 1, reduction)
        return on_grid(features[1:], grid)

    def splat(self) -> SparseTensor:
        """Spread each point's features over the grid cells around it, by linear interpolation.

        Returns:
            A sparse tensor with the weighted sums.
        """
        return on_grid(*interpolation.splat(self.features, self.coordinates, self._pyramid))

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        """For each point the row of its voxel, or -1 if that key has none."""
        grid = self.coordinate_manager.grid(sparse_tensor_map_key)
        return grid.rows_at(round_down(self.coordinates, grid.level.strides)) - 1

    def __repr__(self) -> str:
        return f"TensorField({len(self)} points, {self.shape[1]} channels)"


register_sparse_type(
    TensorField,
    move=TensorField.to,
    build=lambda like, features, coordinates: TensorField(
        features,
        coordinates,
        like.tensor_stride,
        coordinate_manager=CoordinateManager(like.D),
        quantization_mode=like.quantization_mode,
    ),
)
