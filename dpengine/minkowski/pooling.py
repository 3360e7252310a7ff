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
        self._check(input)
        window = self.kernel_generator.window.for_pooling()
        grid = self._output_grid(input, window, coordinates)
        table = table_of(input.grid, grid, window, self.is_transpose)
        return input.with_features(pool(input.features, table, self.reduction), grid)


class MinkowskiSumPooling(MinkowskiPoolingBase):
    reduction = "sum"


class MinkowskiAvgPooling(MinkowskiPoolingBase):
    """The mean over the occupied voxels under the kernel."""

    reduction = "mean"


class MinkowskiMaxPooling(MinkowskiPoolingBase):
    reduction = "max"


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """Gives each finer voxel the sum of the coarse ones whose kernels reach it."""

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
    """A row for each cloud, in the clouds' order. It takes a sparse tensor or a field."""

    default_mode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = self.default_mode if mode is None else mode
        if not getattr(self.pooling_mode, "name", "").startswith("GLOBAL"):
            raise UsageError(f"mode must be one of PoolingMode's GLOBAL members, not {mode!r}.")

    def forward(self, input: Rows, coordinates: Target = None) -> SparseTensor:
        if coordinates is not None:
            raise unsupported("Global pooling onto given coordinates")
        grid, clouds = input.origins()
        reduction = _REDUCTIONS[self.pooling_mode.name.split("_")[1]]
        return on_grid(
            groups.reduce(input.features, clouds, len(grid.coordinates), reduction), grid
        )


_REDUCTIONS: dict[str, groups.Reduction] = {"SUM": "sum", "AVG": "mean", "MAX": "max"}


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    default_mode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    default_mode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each row of `input` its cloud's row of `input_glob`."""

    def forward(self, input: Rows, input_glob: SparseTensor) -> Rows:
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
    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return own + shared


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return own * shared


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _combine(self, own: Tensor, shared: Tensor) -> Tensor:
        return torch.cat([own, shared], dim=1)
