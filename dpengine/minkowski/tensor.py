"""MinkowskiEngine's sparse tensor, as a subclass of the built-in one."""

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.minkowski.enums import SparseTensorQuantizationMode as Mode
from dpengine.minkowski.kernel_generator import PerAxis, per_axis
from dpengine.minkowski.keys import CoordinateMapKey
from dpengine.minkowski.manager import CoordinateManager, key_of
from dpengine.minkowski.missing import unsupported
from dpengine.minkowski.rows import Operation, Rows, read_arguments, reduction_of
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse import tensor as builtin
from dpengine.sparse.batching import register_sparse_type
from dpengine.sparse.grid import Grid, round_down
from dpengine.sparse.ops import grids, groups, interpolation
from dpengine.sparse.ops.dense import to_dense

if TYPE_CHECKING:
    from dpengine.minkowski.field import TensorField


class SparseTensor(builtin.SparseTensor, Rows):
    """A row of features for each distinct row of integer coordinates (cloud, x, y, ...).

    Give either `coordinates`, or the `coordinate_map_key` and `coordinate_manager` of another
    tensor. Rows keep their order, and `quantization_mode` says how duplicates are merged:
    `unique_index` lists the first of each, and `inverse_mapping` gives each given row's place.
    """

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        key, reduction = coordinate_map_key, reduction_of(quantization_mode)
        features, coordinates, manager = read_arguments(
            features, coordinates, key, coordinate_manager, device
        )
        self.unique_index = self.inverse_mapping = None
        if coordinates is not None:
            key, (first, places) = manager.insert_and_map(coordinates, tensor_stride)
            self.unique_index, self.inverse_mapping = first, places
            if len(first) < len(features) and reduction == "first":
                features = features[first]
            elif len(first) < len(features):
                features = groups.reduce(features, places, len(first), reduction)
        assert key is not None
        self.features, self.grid = features, manager.grid(key)
        self.quantization_mode = quantization_mode
        builtin.require_features(features, self.coordinates)
        if requires_grad is not None:
            self.requires_grad_(requires_grad)

    @property
    def tensor_stride(self) -> list[int]:  # type: ignore[override]
        return list(self.grid.level.strides)

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return CoordinateManager.of(self.grid.pyramid)

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        return key_of(self.grid)

    coordinate_key = coordinate_map_key

    __add__, __iadd__ = Rows.__add__, Rows.__iadd__

    def origins(self) -> tuple[Grid, Tensor]:
        return grids.grid_origins(self.grid)

    def dense(
        self,
        shape: torch.Size | None = None,
        min_coordinate: PerAxis | None = None,
        contract_stride: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """An array of [clouds, channels, x, y, ...], the lowest coordinates, and the stride.

        The array starts at `min_coordinate`, or else at 0. `contract_stride` leaves out the cells
        between multiples of the stride.
        """
        strides = self.grid.level.strides
        given = min_coordinate.flatten() if isinstance(min_coordinate, Tensor) else min_coordinate
        start = per_axis("min_coordinate", 0 if given is None else given, self.D, least=-(2**31))
        steps = [max(stride, 1) if contract_stride else 1 for stride in strides]
        array = to_dense(self.features, self.coordinates, start, steps, shape)
        lowest = torch.tensor([start], dtype=torch.int32)
        if given is None and len(self):
            lowest = self.coordinates[:, 1:].amin(dim=0, keepdim=True)
        return array, lowest, torch.tensor(strides, dtype=torch.int32)

    def sparse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported("SparseTensor.sparse()")

    def slice(self, X: "TensorField | SparseTensor") -> "TensorField":  # noqa: N803
        """For each point that `X` was made of, the features of its voxel here, or else zeros."""
        field = _as_field(X)
        # A tensor's given coordinates need not be multiples of its stride, so they aren't rounded.
        is_alike = isinstance(X, SparseTensor) and X.tensor_stride == self.tensor_stride
        cells = field.C if is_alike else round_down(field.C, self.grid.level.strides)
        return field.with_features(groups.read(self.features, self.grid.rows_at(cells)))

    def cat_slice(self, X: "TensorField | SparseTensor") -> "TensorField":  # noqa: N803
        """As `slice`, followed by the points' own features."""
        field = self.slice(X)
        return field.with_features(torch.cat([field.features, _as_field(X).features], dim=1))

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Interpolates between the voxels around each row of (cloud, x, y, ...)."""
        return interpolation.interpolate(self.features, *self.corners_of(query_coordinates))

    def interpolate(self, X: "TensorField") -> "TensorField":  # noqa: N803
        return X.with_features(self.features_at_coordinates(X.coordinates))

    def corners_of(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """By corner and point: the row here counted from 1 (0 for none), and its weight."""
        if points.shape[1:] != self.coordinates.shape[1:]:
            raise UsageError(
                f"Points must be rows of a cloud's number and {self.D} coordinates, not of shape "
                f"{tuple(points.shape)}."
            )
        return interpolation.corner_rows(self.grid, to_device(points, self.device))

    def has_rows_of(self, other: Rows) -> bool:
        is_alike = isinstance(other, SparseTensor) and other.tensor_stride == self.tensor_stride
        return is_alike and super().has_rows_of(other)

    def _merged(self, other: Rows, operation: Operation) -> Rows:
        """On the union. Rows that only this tensor has stay as they are, even in a product."""
        if not isinstance(other, SparseTensor):
            return super()._merged(other, operation)
        grid, (mine, theirs) = grids.union([self.grid, other.grid])
        features = groups.reduce(self.features, mine, len(grid.coordinates), "sum")
        results = operation(features[theirs], other.features)
        return self.with_features(features.to(results.dtype).index_put((theirs,), results), grid)


def on_grid(features: Tensor, grid: Grid) -> SparseTensor:
    return SparseTensor(features, None, 1, key_of(grid), CoordinateManager.of(grid.pyramid))


def require_sparse(x: object, layer: object) -> None:
    if not isinstance(x, SparseTensor):
        raise UsageError(
            f"{type(layer).__name__} takes a SparseTensor of dpengine.minkowski, not "
            f"{type(x).__module__}.{type(x).__name__}. A TensorField gives one by sparse()."
        )


def _as_field(x: "TensorField | SparseTensor") -> "TensorField":
    from dpengine.minkowski.field import TensorField  # each class makes the other

    if isinstance(x, TensorField):
        return x
    if x.inverse_mapping is None:
        return TensorField(x.features, x.coordinates, coordinate_manager=x.coordinate_manager)
    features = groups.read(x.features, x.inverse_mapping + 1)
    points = x.coordinates[x.inverse_mapping]
    return TensorField(features, points, coordinate_manager=x.coordinate_manager)


register_sparse_type(
    SparseTensor,
    move=builtin.move,
    build=lambda like, features, coordinates: SparseTensor(
        features, coordinates, like.tensor_stride, coordinate_manager=CoordinateManager(like.D)
    ),
    count=lambda x: x.grid.box.high[0] + 1,
)
