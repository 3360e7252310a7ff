"""The coordinate manager, which is MinkowskiEngine's interface to a `Pyramid`."""

from collections.abc import Sequence
from operator import mul
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.minkowski.enums import RegionType
from dpengine.minkowski.kernel_generator import KernelGenerator, PerAxis, per_axis
from dpengine.minkowski.keys import CoordinateMapKey
from dpengine.minkowski.missing import no_attribute
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.grid import Grid, round_down
from dpengine.sparse.ops import grids
from dpengine.sparse.ops.groups import precise
from dpengine.sparse.ops.pooling import table_of
from dpengine.sparse.pyramid import Level, Pyramid
from dpengine.sparse.tensor import require_32_bits


class CoordinateManager:
    """Holds the coordinates of related tensors, and the maps between them.

    A tensor makes its own manager, and the layers pass it on to their outputs. Compare managers
    with `==`, not with `is`. The methods raise `UsageError` for a key that the manager lacks.

    Args:
        D: The number of spatial axes, such as 3. It is required.
        num_threads: It is accepted and has no effect.
        coordinate_map_type: It is accepted and has no effect.
        allocator_type: It is accepted and has no effect.
        minkowski_algorithm: It is accepted and has no effect.

    Raises:
        UsageError: `D` is below 1.
    """

    def __init__(
        self,
        D: int = 0,  # noqa: N803
        num_threads: int = -1,
        coordinate_map_type: Any = None,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
    ) -> None:
        if D < 1:
            raise UsageError(f"D must be the number of spatial axes, such as 3, not {D}.")
        self.pyramid = grids.empty_pyramid(D)

    @classmethod
    def of(cls, pyramid: Pyramid) -> "CoordinateManager":
        manager = object.__new__(cls)
        manager.pyramid = pyramid
        return manager

    @property
    def D(self) -> int:  # noqa: N802
        return len(self.pyramid.box.low) - 1

    def grid(self, key: CoordinateMapKey | PerAxis) -> Grid:
        """The grid of a key, or the unnamed one of a tensor stride."""
        level = key.level if isinstance(key, CoordinateMapKey) else self._level(key)
        grid = Grid.at(self.pyramid, level)
        if not grid.exists:
            raise UsageError(
                f"This coordinate manager has no coordinates for {key}. Take the key and the "
                "manager from the same tensor."
            )
        return grid

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """Add a set of voxels, without its duplicates.

        Args:
            coordinates: Rows of (cloud, x, y, ...). Real numbers are rounded down.
            tensor_stride: The size of the voxels.
            string_id: A name for the key.

        Returns:
            `(key, (unique_index, inverse_mapping))`, with the last two as in `SparseTensor`.
        """
        cells = round_down(self._checked(coordinates), (1,) * self.D)
        grid, *maps = grids.insert(self.pyramid, cells, self._level(tensor_stride, string_id))
        return key_of(grid), (maps[0], maps[1])

    def insert_field(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> CoordinateMapKey:
        """Add the coordinates of a field's points.

        Args:
            coordinates: Rows of (cloud, x, y, ...), which may be real numbers.
            tensor_stride: The stride to record in the key.
            string_id: A name for the key.

        Returns:
            The key of the points.
        """
        level, points = self._level(tensor_stride, string_id), self.pyramid.points
        if level in points:
            level = level._replace(name=f"{string_id}#{len(points)}")
        given = self._checked(coordinates)
        # Integers stay integers: float32 would move those beyond 2**24 into other voxels.
        points[level] = precise(given) if given.is_floating_point() else given.int()
        return CoordinateMapKey(*level)

    def get_coordinates(self, coords_key_or_tensor_strides: CoordinateMapKey | PerAxis) -> Tensor:
        """Look up a set of voxels.

        Args:
            coords_key_or_tensor_strides: Its key, or the stride of a set that has no name.

        Returns:
            Its rows of (cloud, x, y, ...). This is the manager's own tensor, so do not edit it.
        """
        return self.grid(coords_key_or_tensor_strides).coordinates

    def get_coordinate_field(self, key: CoordinateMapKey) -> Tensor:
        """Look up the points of a field.

        Args:
            key: The field's key.

        Returns:
            Its rows of (cloud, x, y, ...).
        """
        if key.level not in self.pyramid.points:
            raise UsageError(
                f"This coordinate manager has no field for {key}. Take the key and the manager "
                "from the same TensorField."
            )
        return self.pyramid.points[key.level]

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        """Count the voxels of a set.

        Args:
            coordinate_map_key: The set's key.

        Returns:
            Its number of rows.
        """
        return len(self.get_coordinates(coordinate_map_key))

    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: PerAxis, string_id: str = ""
    ) -> CoordinateMapKey:
        """Find or make the coarser voxels that contain a set of voxels.

        Args:
            coordinate_map_key: The key of the finer voxels.
            stride: The factor by which the new voxels are larger.
            string_id: A name for the new key.

        Returns:
            The key of the coarser voxels.
        """
        grid, factors = self.grid(coordinate_map_key), per_axis("stride", stride, self.D)
        if not string_id:
            return key_of(grid.coarser(factors))
        level = Level(tuple(map(mul, grid.level.strides, factors)), string_id)
        if not Grid.at(self.pyramid, level).exists:
            grids.insert(self.pyramid, round_down(grid.coordinates, level.strides), level)
        return CoordinateMapKey(*level)

    def origin(self) -> CoordinateMapKey:
        """Find the coordinates on which global pooling puts its results.

        Returns:
            The key of a set with one row for each cloud.
        """
        inputs = [*self.pyramid.points.values(), *self.pyramid.coordinates.values()]
        if not inputs:
            raise UsageError("This coordinate manager has no clouds yet. Insert coordinates first.")
        return key_of(grids.origins(self.pyramid, inputs[0])[0])

    def number_of_unique_batch_indices(self) -> int:
        """Count the clouds.

        Returns:
            The number of distinct clouds in the manager's first input.
        """
        return self.size(self.origin())

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """Group the rows of a set of voxels by cloud.

        Args:
            key: The set's key.

        Returns:
            The clouds' numbers, and a list with the row indices of each cloud from 0 to the last.
        """
        grid = self.grid(key)
        origin = grids.grid_origins(grid)[0]
        return origin.coordinates[:, 0].long(), grids.rows_by_cloud(grid.coordinates, origin)

    def kernel_map(
        self,
        in_key: CoordinateMapKey,
        out_key: CoordinateMapKey,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """List the pairs of input and output voxels that a kernel connects.

        Args:
            in_key: The key of the input voxels.
            out_key: The key of the output voxels.
            stride: The kernel's stride, as for `KernelGenerator`.
            kernel_size: The kernel's length.
            dilation: The distance between the kernel's cells.
            region_type: The kernel's shape.
            region_offset: Not supported, unless it is empty.
            is_transpose: Whether the layer is transposed.
            is_pool: Whether the layer is a pooling layer.

        Returns:
            A tensor of shape (2, pairs) for each index of a kernel cell that has any pairs. Its
                first row holds the input rows, and its second the output rows.
        """
        shape = kernel_size, stride, dilation, is_transpose, region_type, region_offset
        window = KernelGenerator(*shape, dimension=self.D).window
        used = window.for_pooling() if is_pool else window
        table = table_of(self.grid(in_key), self.grid(out_key), used, is_transpose)
        pairs = {}
        for offset, sources in enumerate(table):
            if len(targets := sources.nonzero()[:, 0]):
                pairs[offset] = torch.stack([sources[targets] - 1, targets.int()])
        return {0: torch.cat(list(pairs.values()), 1)} if pairs and used != window else pairs

    get_kernel_map = kernel_map

    def stride_map(
        self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """Find the coarser voxel that contains each finer voxel.

        Args:
            in_key: The key of the finer voxels.
            stride_key: The key of the coarser voxels.

        Returns:
            The rows of the finer voxels that lie in a coarser one, and the rows of those.
        """
        coarse = self.grid(stride_key)
        cells = coarse.rows_at(round_down(self.get_coordinates(in_key), coarse.level.strides))
        rows = cells.nonzero()[:, 0]
        return rows, cells[rows] - 1

    def union_map(
        self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey
    ) -> list[Tensor]:
        """Make the union of several sets of voxels.

        Args:
            in_keys: The keys of the sets, which must have the same stride.
            out_key: A key that is changed in place, to name the union.

        Returns:
            For each set, a tensor of shape (2, rows): its own rows, and their rows in the union.
        """
        merged, places = grids.union([self.grid(key) for key in in_keys])
        out_key.set_key(*merged.level)
        return [torch.stack([torch.arange(len(x), device=x.device), x]) for x in places]

    def _level(self, tensor_stride: PerAxis, name: str = "") -> Level:
        return Level(per_axis("tensor_stride", tensor_stride, self.D, least=0), name)

    def _checked(self, coordinates: Tensor) -> Tensor:
        if dimension_of(coordinates) != self.D:
            raise UsageError(
                f"Coordinates of shape {tuple(coordinates.shape)} don't fit a coordinate manager "
                f"with {self.D} axes. Give each row its cloud's number and {self.D} coordinates."
            )
        require_32_bits(coordinates)
        if coordinates.is_floating_point() and not (coordinates.abs() < 2**31).all():
            raise UsageError(
                "Some coordinates are NaN, infinite or beyond 2**31. Drop those points, centre "
                "the cloud, or use larger voxels."
            )
        coordinates = coordinates.detach().clone()  # the caller may go on to edit its own
        for known in (*self.pyramid.coordinates.values(), *self.pyramid.points.values()):
            return to_device(coordinates, known.device)
        return coordinates

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateManager) and self.pyramid is other.pyramid

    def __hash__(self) -> int:
        return id(self.pyramid)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise no_attribute("CoordinateManager", name)


def key_of(grid: Grid) -> CoordinateMapKey:
    return CoordinateMapKey(*grid.level)


def dimension_of(coordinates: Tensor) -> int:
    if not isinstance(coordinates, Tensor) or coordinates.ndim != 2 or coordinates.shape[1] < 2:
        raise UsageError(
            "Coordinates must be a torch tensor with rows of (cloud, x, y, ...), not "
            f"{type(coordinates).__name__} of shape {tuple(getattr(coordinates, 'shape', ()))}. "
            "utils.batched_coordinates() makes them."
        )
    return coordinates.shape[1] - 1
