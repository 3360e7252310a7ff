"""The built-in sparse layers, with MinkowskiEngine's parameter names and weight layout."""

from typing import Any

import torch
from torch import nn

from dpengine.errors import UsageError, require_positive
from dpengine.parallel.batchnorm.masked import call_masked
from dpengine.sparse.grid import Grid
from dpengine.sparse.kernel_map import AnyMap
from dpengine.sparse.kernels.convolution import convolve
from dpengine.sparse.tensor import SparseTensor


class Convolution(nn.Module):
    """A 3D convolution that computes only at occupied voxels.

    With stride 1, the output has the input's voxels. With a larger stride, the coordinates are
    rounded down to multiples of the output's `tensor_stride`. The layer follows autocast, and has
    no double backward.

    Args:
        in_channels: The number of features of each input voxel.
        out_channels: The number of features of each output voxel.
        kernel_size: The kernel's length along each axis. Odd sizes are centred on the voxel, and
            even sizes start at it.
        stride: The factor by which the output is coarser than the input.
        dilation: The distance between the kernel's cells, in voxels of the input.
        bias: Whether to add a learned bias.

    Attributes:
        kernel: The weights, of shape (kernel_size ** 3, in_channels, out_channels), with x varying
            fastest. For size 1 and stride 1, the shape is (in_channels, out_channels).
        bias: The bias, of shape (1, out_channels), or None.

    Raises:
        UsageError: `kernel_size`, `stride` or `dilation` is below 1.

    Example:
        ```python
        import torch
        from dpengine import sparse

        coordinates = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [0, 5, 0, 0]])
        x = sparse.SparseTensor(torch.rand(3, 4), coordinates)
        coarse = sparse.Convolution(4, 8, kernel_size=2, stride=2)(x)
        fine = sparse.ConvolutionTranspose(8, 4, kernel_size=2, stride=2)(coarse)
        assert (len(coarse), len(fine)) == (2, 3)
        ```
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        dilation: int = 1,
        bias: bool = False,
    ) -> None:
        super().__init__()
        require_positive("kernel_size", kernel_size)
        require_positive("stride", stride)
        require_positive("dilation", dilation)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        offsets = () if kernel_size == stride == 1 else (kernel_size**3,)
        self.kernel = nn.Parameter(torch.empty(*offsets, in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(1, out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (self._fan_channels() * self.kernel_size**3) ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Apply the convolution.

        Args:
            x: A sparse tensor with `in_channels` features.

        Returns:
            A sparse tensor with `out_channels` features.

        Raises:
            UsageError: `x` has another number of channels.
        """
        if x.features.shape[1] != self.in_channels:
            raise UsageError(f"{self} takes {self.in_channels} channels, but was given {x}.")
        if self.kernel.ndim == 2:
            grid, features = x.grid, x.features @ self.kernel
        else:
            grid, pairs = self._route(x.grid)
            features = convolve(x.features, self.kernel, pairs)
        if self.bias is not None:
            features = features + self.bias.to(features.dtype)
        return x.with_features(features, grid)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, dilation={self.dilation}"
        )

    def _fan_channels(self) -> int:
        return self.in_channels

    def _route(self, grid: Grid) -> tuple[Grid, AnyMap]:
        output = grid.coarser(self.stride)
        return output, grid.map_to(output, self.kernel_size, self.dilation)


class ConvolutionTranspose(Convolution):
    """A transposed 3D convolution, which returns to the finer voxels that its input came from.

    It makes no new voxels, so its input must come from a strided `Convolution`. It has that layer's
    arguments, weights and `forward`, but `stride` is the factor by which the output is finer.
    """

    def _fan_channels(self) -> int:
        return self.out_channels

    def _route(self, grid: Grid) -> tuple[Grid, AnyMap]:
        output = grid.finer(self.stride)
        return output, output.map_to(grid, self.kernel_size, self.dilation).reversed()


class BatchNorm(nn.Module):
    """Batch normalisation over all voxels of a sparse tensor.

    Args:
        num_features: The number of channels.
        **options: The other arguments of `nn.BatchNorm1d`, such as `momentum`.

    Attributes:
        bn: The `nn.BatchNorm1d` that holds the weights and the statistics.
    """

    def __init__(self, num_features: int, **options: Any) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, **options)

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Normalise each channel. The rows that `MapBuilder.padded` adds do not count.

        Args:
            x: A sparse tensor with `num_features` features.

        Returns:
            A sparse tensor on the same coordinates.
        """
        if padding := x.grid.pyramid.padding_at(x.grid.stride):
            return x.with_features(call_masked(self.bn, x.features, padding))
        return x.with_features(self.bn(x.features))


class ReLU(nn.Module):
    """Applies ReLU to the features of a sparse tensor.

    Args:
        inplace: Overwrite the input's features, to save memory.
    """

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Set the negative features to zero.

        Args:
            x: A sparse tensor.

        Returns:
            A sparse tensor on the same coordinates.
        """
        return x.with_features(nn.functional.relu(x.features, self.inplace))
