"""Local and global pooling, and the broadcasts that bring a global result back to the rows."""

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.minkowski.base import KernelLayer, MinkowskiModuleBase, Target
from dpengine.minkowski.enums import PoolingMode
from dpengine.minkowski.kernel_generator import KernelGenerator, PerAxis
from dpengine.minkowski.missing import unsupported
from dpengine.minkowski.rows import Rows
from dpengine.minkowski.tensor import SparseTensor, on_grid, require_sparse
from dpengine.sparse.ops import groups
from dpengine.sparse.ops.pooling import pool, table_of


class MinkowskiPoolingBase(KernelLayer):
    """The base class of the local pooling layers, which defines their arguments.

    `kernel_size`, `stride` and `dilation` each take one number, or one for each axis. Local pooling
    has no double backward.

    Args:
        kernel_size: The kernel's length. It is required, unless you give a `kernel_generator`. If
            it equals the stride, the kernel covers exactly the output's voxel. Other odd sizes are
            centred.
        stride: The factor by which the output is coarser than the input, or finer in a transposed
            layer.
        dilation: The distance between the kernel's cells, in voxels.
        kernel_generator: A `KernelGenerator`, which replaces the other arguments.
        dimension: The number of spatial axes, such as 3. It is required, unless you give a
            `kernel_generator`.

    Raises:
        UsageError: `dimension` or `kernel_size` is missing, or a size is not a whole number above
            0.
    """

    reduction: groups.Reduction

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        )

    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """Pool each channel over the voxels under the kernel.

        Args:
            input: A sparse tensor.
            coordinates: The voxels at which to compute the output, as for a convolution.

        Returns:
            A sparse tensor with the same channels.

        Raises:
            UsageError: `input` is not a sparse tensor, or has another number of axes.
        """
        self._check(input)
        window = self.kernel_generator.window.for_pooling()
        grid = self._output_grid(input, window, coordinates)
        table = table_of(input.grid, grid, window, self.is_transpose)
        return input.with_features(pool(input.features, table, self.reduction), grid)


class MinkowskiSumPooling(MinkowskiPoolingBase):
    """Adds up the voxels under the kernel.

    `MinkowskiPoolingBase` describes the arguments.
    """

    reduction = "sum"


class MinkowskiAvgPooling(MinkowskiPoolingBase):
    """Averages the occupied voxels under the kernel.

    Empty voxels do not count. `MinkowskiPoolingBase` describes the arguments.
    """

    reduction = "mean"


class MinkowskiMaxPooling(MinkowskiPoolingBase):
    """Takes each channel's maximum over the occupied voxels under the kernel.

    If there are none, the result is 0. `MinkowskiPoolingBase` describes the arguments.
    """

    reduction = "max"


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Gives each finer voxel the sum of the coarser voxels whose kernels reach it.

    `MinkowskiPoolingBase` describes the other arguments.

    Args:
        expand_coordinates: Generate every voxel that the kernel reaches, in place of returning to
            the voxels that the input came from.
    """

    reduction, is_transpose = "sum", True

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        kernel_generator = kernel_generator or KernelGenerator(
            kernel_size,
            stride,
            dilation,
            expand_coordinates=expand_coordinates,
            dimension=dimension,
        )
        super().__init__(kernel_generator=kernel_generator)


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """Reduces each cloud to one row, by default with the mean.

    Args:
        mode: A member of `PoolingMode` whose name starts with `GLOBAL`. The default depends on the
            layer's class.

    Raises:
        UsageError: `mode` is not such a member.
    """

    default_mode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = self.default_mode if mode is None else mode
        if not getattr(self.pooling_mode, "name", "").startswith("GLOBAL"):
            raise UsageError(f"mode must be one of PoolingMode's GLOBAL members, not {mode!r}.")

    def forward(self, input: Rows, coordinates: Target = None) -> SparseTensor:
        """Pool each channel over each cloud.

        Args:
            input: A sparse tensor or a field.
            coordinates: Not supported.

        Returns:
            A sparse tensor with a row for each cloud, in the clouds' order.
        """
        if coordinates is not None:
            raise unsupported("Global pooling onto given coordinates")
        grid, clouds = input.origins()
        reduction = _REDUCTIONS[self.pooling_mode.name.split("_")[1]]
        return on_grid(
            groups.reduce(input.features, clouds, len(grid.coordinates), reduction), grid
        )


_REDUCTIONS: dict[str, groups.Reduction] = {"SUM": "sum", "AVG": "mean", "MAX": "max"}


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """A `MinkowskiGlobalPooling` that adds up each cloud's rows."""

    default_mode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """A `MinkowskiGlobalPooling` that averages each cloud's rows."""


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """A `MinkowskiGlobalPooling` that takes each channel's maximum over each cloud."""

    default_mode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Copies each cloud's global features to all rows of that cloud."""

    def forward(self, input: Rows, input_glob: SparseTensor) -> Rows:
        """Bring the result of global pooling back to the rows.

        Args:
            input: A sparse tensor or a field.
            input_glob: A sparse tensor with a row for each cloud, as global pooling returns.

        Returns:
            A tensor of the same kind as `input`, on its coordinates.

        Raises:
            UsageError: `input_glob` does not have one row for each cloud.
        """
        require_sparse(input_glob, self)
        origin, clouds = input.origins()
        if input_glob.coordinates is origin.coordinates:
            rows = clouds + 1
        elif len(input_glob) == len(origin.coordinates) and not input_glob.C[:, 1:].any():
            rows = input_glob.grid.rows_at(origin.coordinates)[clouds]
        else:
            raise UsageError(
                f"A broadcast takes a row for each of the {len(origin.coordinates)} clouds as its "
                f"second argument, as global pooling gives, not {input_glob}."
            )
        shared = groups.read(input_glob.features, rows)
        return input.with_features(self._combine(input.features, shared))

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return shared


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    """A `MinkowskiBroadcast` that adds the global features to each row's own."""

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return own + shared


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    """A `MinkowskiBroadcast` that multiplies each row's features by the global ones."""

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return own * shared


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    """A `MinkowskiBroadcast` that appends the global features to each row's own."""

    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return torch.cat([own, shared], dim=1)
