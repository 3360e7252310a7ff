"""The base classes of networks and layers."""

from operator import mul

from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.minkowski.kernel_generator import KernelGenerator
from dpengine.minkowski.keys import CoordinateMapKey
from dpengine.minkowski.tensor import SparseTensor, require_sparse
from dpengine.sparse.grid import Grid
from dpengine.sparse.ops import grids
from dpengine.sparse.window import Window

Target = Tensor | CoordinateMapKey | SparseTensor | None
"""Where a layer is asked to put its outputs. None leaves that to the layer."""


class MinkowskiNetwork(nn.Module):
    """A base class for networks, which only stores the number of spatial axes.

    Args:
        D: The number of spatial axes, such as 3. It becomes the attribute `D`.
    """

    def __init__(self, D: int) -> None:  # noqa: N803
        super().__init__()
        self.D = D


class MinkowskiModuleBase(nn.Module):
    """A base class for layers, which adds nothing to `nn.Module`."""


class KernelLayer(MinkowskiModuleBase):
    """A layer that slides a kernel over its input: a convolution or a local pool."""

    is_transpose = False

    def __init__(self, kernel_generator: KernelGenerator) -> None:
        super().__init__()
        self.kernel_generator, self.dimension = kernel_generator, kernel_generator.dimension

    def extra_repr(self) -> str:
        return repr(self.kernel_generator)

    def _check(self, x: SparseTensor, channels: int | None = None) -> None:
        require_sparse(x, self)
        if x.dimension != self.dimension:
            raise UsageError(f"{self} has dimension={self.dimension}, but {x} has {x.D} axes.")
        if channels not in (None, x.shape[1]):
            raise UsageError(f"{self} takes {channels} channels, but was given {x}.")

    def _output_grid(self, x: SparseTensor, window: Window, target: Target) -> Grid:
        if target is None:
            find = grids.upsampled if self.is_transpose else grids.downsampled
            return find(x.grid, window, self.kernel_generator.expand_coordinates)
        if isinstance(target, SparseTensor):
            return grids.adopt(x.grid.pyramid, target.grid)
        if not isinstance(target, CoordinateMapKey):
            strides = tuple(map(mul, x.tensor_stride, window.stride))
            if self.is_transpose:
                strides = grids.finer_strides(x.grid, window)
            # The name keeps later layers from taking these for the ordinary level of that stride.
            name = f"given#{len(x.grid.pyramid.coordinates)}"
            target = x.coordinate_manager.insert_and_map(target, strides, name)[0]
        return x.coordinate_manager.grid(target)
