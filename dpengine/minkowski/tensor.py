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
    """A batch of voxels, with a row of features for each distinct row of integer coordinates.

    Give either `coordinates`, or the `coordinate_map_key` and the `coordinate_manager` of another
    tensor. The rows keep their order.

    `+`, `-`, `*` and `/` take another sparse tensor, a plain tensor or a number. If two sparse
    tensors have different coordinates, the result has the voxels of both. Rows that only the left
    one has stay as they are, even in a product.

    `C` is the manager's own tensor, so clone it before you edit it.

    Args:
        features: A tensor of shape (rows, channels).
        coordinates: Rows of (cloud, x, y, ...), with any number of axes. Real numbers are rounded
            down. `utils.batched_coordinates` makes such rows.
        tensor_stride: The size of the voxels: one number, or one for each axis.
        coordinate_map_key: The key of existing coordinates, in place of `coordinates`.
        coordinate_manager: The manager that holds the coordinates. By default, a new one is made.
        quantization_mode: How rows with the same coordinates are merged. By default, the first is
            kept.
        allocator_type: It is accepted and has no effect.
        minkowski_algorithm: It is accepted and has no effect.
        requires_grad: If given, it is set on the features.
        device: The device to move the features and the coordinates to.

    Attributes:
        features: The features, with a row for each voxel.
        unique_index: For each voxel, the first of the given rows that lies in it. It is None unless
            the tensor was made from `coordinates`.
        inverse_mapping: For each given row, the row of its voxel. It is None in the same cases.

    Raises:
        UsageError: The shapes do not match, a coordinate is not finite or does not fit in 32 bits,
            or you gave both or neither of `coordinates` and a key.

    Example:
        ```python
        import torch
        import dpengine.minkowski as ME

        clouds = [torch.tensor([[0, 0, 0], [1, 0, 0]]), torch.tensor([[5, 5, 5]])]
        x = ME.SparseTensor(torch.rand(3, 4), ME.utils.batched_coordinates(clouds))
        assert [len(each) for each in x.decomposed_features] == [2, 1]
        ```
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
        """The size of the voxels along each axis, in units of the finest voxels."""
        return list(self.grid.level.strides)

    @property
    def coordinate_manager(self) -> CoordinateManager:
        """The manager that holds this tensor's coordinates."""
        return CoordinateManager.of(self.grid.pyramid)

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        """The key under which the coordinate manager holds this tensor's coordinates."""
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
        """Convert to a dense tensor, with zeros in the empty cells.

        Args:
            shape: The shape of the result, as (clouds, channels, x, y, ...). By default it is just
                large enough.
            min_coordinate: The coordinates of the first cell. The default is 0, so you must give
                this if any coordinate is negative.
            contract_stride: Make each voxel one cell. Otherwise the cells have the finest size, and
                those between multiples of the stride are zeros.

        Returns:
            Three tensors: the dense one, the lowest coordinates, and the stride. The second is
                `min_coordinate`, if you gave it.

        Raises:
            UsageError: A voxel lies outside the dense tensor, or `min_coordinate` is not a multiple
                of the stride.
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
        """Give each original point the features of its voxel in this tensor.

        Args:
            X: The field or the sparse tensor that was the network's input.

        Returns:
            A field with a row for each point that `X` was made from. A point whose voxel is missing
                here gets zeros.
        """
        field = _as_field(X)
        # A tensor's given coordinates need not be multiples of its stride, so they aren't rounded.
        is_alike = isinstance(X, SparseTensor) and X.tensor_stride == self.tensor_stride
        cells = field.C if is_alike else round_down(field.C, self.grid.level.strides)
        return field.with_features(groups.read(self.features, self.grid.rows_at(cells)))

    def cat_slice(self, X: "TensorField | SparseTensor") -> "TensorField":  # noqa: N803
        """Do the same as `slice`, and append each point's own features.

        Args:
            X: The field or the sparse tensor that was the network's input.

        Returns:
            A field with this tensor's channels, followed by those of `X`.
        """
        field = self.slice(X)
        return field.with_features(torch.cat([field.features, _as_field(X).features], dim=1))

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Interpolate the features linearly, at any points. Empty voxels count as zeros.

        Args:
            query_coordinates: Rows of (cloud, x, y, ...), which may be real numbers.

        Returns:
            A plain tensor with a row for each point.
        """
        return interpolation.interpolate(self.features, *self.corners_of(query_coordinates))

    def interpolate(self, X: "TensorField") -> "TensorField":  # noqa: N803
        """Interpolate the features linearly, at the points of a field.

        Args:
            X: The field.

        Returns:
            A field on the same points.
        """
        return X.with_features(self.features_at_coordinates(X.coordinates))

    def corners_of(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of the voxels around each point, counted from 1 (0: none), and their weights."""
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
