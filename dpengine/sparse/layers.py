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
    """A 3D convolution over occupied voxels. With stride 1 the output has the input's voxels.

    `kernel` is [size**3, in, out], or [in, out] for size 1 and stride 1; `bias` is [1, out].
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
    """A strided convolution run backwards, onto the finer coordinates that the input came from."""

    def _fan_channels(self) -> int:
        return self.out_channels

    def _route(self, grid: Grid) -> tuple[Grid, AnyMap]:
        output = grid.finer(self.stride)
        return output, output.map_to(grid, self.kernel_size, self.dilation).reversed()


class BatchNorm(nn.Module):
    """`nn.BatchNorm1d` over all rows, kept as `.bn`. Takes that layer's arguments."""

    def __init__(self, num_features: int, **options: Any) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, **options)

    def forward(self, x: SparseTensor) -> SparseTensor:
        if padding := x.grid.pyramid.padding_at(x.grid.stride):
            return x.with_features(call_masked(self.bn, x.features, padding))
        return x.with_features(self.bn(x.features))


class ReLU(nn.Module):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, x: SparseTensor) -> SparseTensor:
        return x.with_features(nn.functional.relu(x.features, self.inplace))
