"""The convolutions."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.minkowski.base import KernelLayer, Target
from dpengine.minkowski.kernel_generator import KernelGenerator, PerAxis
from dpengine.minkowski.tensor import SparseTensor
from dpengine.sparse.ops.convolution import convolution
from dpengine.sparse.ops.pooling import channelwise_convolution, table_of


class MinkowskiConvolutionBase(KernelLayer):
    """`kernel` is [offsets, in, out], or [in, out] for size 1 and stride 1; `bias` is [1, out]."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        kernel_generator = copy.copy(  # other layers may share it
            kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        )
        # As in MinkowskiEngine, this one argument overrides a given generator's.
        kernel_generator.expand_coordinates = expand_coordinates
        super().__init__(kernel_generator)
        self.in_channels, self.out_channels = in_channels, out_channels
        volume = kernel_generator.kernel_volume
        self.use_mm = volume == max(kernel_generator.kernel_stride) == 1
        offsets = () if self.use_mm else (volume,)
        self.kernel = nn.Parameter(torch.empty(*offsets, in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(1, out_channels)) if bias else None
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        _initialize(self, self.out_channels if is_transpose else self.in_channels)

    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """As in MinkowskiEngine, a layer of size 1 and stride 1 ignores `coordinates`."""
        self._check(input, self.in_channels)
        if self.use_mm:
            grid, features = input.grid, input.features @ self.kernel
        else:
            window = self.kernel_generator.window
            grid = self._output_grid(input, window, coordinates)
            features = convolution(
                input.features, self.kernel, input.grid, grid, window, self.is_transpose
            )
        return input.with_features(_biased(features, self.bias), grid)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}"


class MinkowskiConvolution(MinkowskiConvolutionBase):
    """A convolution over occupied voxels. With stride 1 the output has the input's voxels."""


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """Writes onto the manager's first coordinates at the finer stride, or generates some."""

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution onto every voxel that its kernel reaches."""

    is_transpose = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        shape = in_channels, out_channels, kernel_size, stride, dilation
        super().__init__(*shape, bias, kernel_generator, True, convolution_mode, dimension)


class MinkowskiChannelwiseConvolution(KernelLayer):
    """Convolves each channel by itself. `kernel` is [offsets, channels]."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__(
            kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        )
        self.in_channels = in_channels
        self.kernel = nn.Parameter(torch.empty(self.kernel_generator.kernel_volume, in_channels))
        self.bias = nn.Parameter(torch.empty(1, in_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialize(self, self.in_channels)

    def forward(self, input: SparseTensor, coords: Target = None) -> SparseTensor:
        self._check(input, self.in_channels)
        window = self.kernel_generator.window
        grid = self._output_grid(input, window, coords)
        table = table_of(input.grid, grid, window)
        features = channelwise_convolution(input.features, self.kernel, table)
        return input.with_features(_biased(features, self.bias), grid)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, {super().extra_repr()}"


def _initialize(layer: KernelLayer, channels: int) -> None:
    bound = (channels * layer.kernel_generator.kernel_volume) ** -0.5
    for parameter in layer.parameters(recurse=False):
        nn.init.uniform_(parameter, -bound, bound)


def _biased(features: Tensor, bias: Tensor | None) -> Tensor:
    return features if bias is None else features + bias.to(features.dtype)
