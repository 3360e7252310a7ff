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
    """The base class of the convolutions, which defines their arguments and their weights.

    `kernel_size`, `stride` and `dilation` each take one number, or one for each axis. Convolutions
    have no double backward.

    Args:
        in_channels: The number of features of each input voxel.
        out_channels: The number of features of each output voxel.
        kernel_size: The kernel's length. It is required, unless you give a `kernel_generator`. Odd
            sizes are centred on the voxel, and even sizes start at it.
        stride: The factor by which the output is coarser than the input, or finer in a transposed
            layer.
        dilation: The distance between the kernel's cells, in voxels.
        bias: Whether to add a learned bias.
        kernel_generator: A `KernelGenerator`, which replaces `kernel_size`, `stride`, `dilation`
            and `dimension`.
        expand_coordinates: Give the output every voxel that the kernel reaches. This argument, even
            at its default, overrides that of the `kernel_generator`.
        convolution_mode: It is accepted and has no effect.
        dimension: The number of spatial axes, such as 3. It is required, unless you give a
            `kernel_generator`.

    Attributes:
        kernel: The weights, of shape (kernel cells, in_channels, out_channels). For size 1 and
            stride 1, the shape is (in_channels, out_channels).
        bias: The bias, of shape (1, out_channels), or None.

    Raises:
        UsageError: `dimension` or `kernel_size` is missing, or a size is not a whole number above
            0.
    """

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
        """Apply the convolution.

        Args:
            input: A sparse tensor with `in_channels` features.
            coordinates: The voxels at which to compute the output: a tensor of coordinates, a
                `CoordinateMapKey` or a `SparseTensor`. By default the layer chooses them. As in
                MinkowskiEngine, a layer of size 1 and stride 1 ignores this argument.

        Returns:
            A sparse tensor with `out_channels` features.

        Raises:
            UsageError: `input` is not a sparse tensor, or has other channels or axes.
        """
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
    """A convolution that computes only at occupied voxels.

    With stride 1, the output has the input's voxels. `MinkowskiConvolutionBase` describes the
    arguments.

    Example:
        ```python
        import torch
        import dpengine.minkowski as ME

        x = ME.SparseTensor(torch.rand(2, 4), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
        y = ME.MinkowskiConvolution(4, 8, kernel_size=3, stride=2, dimension=3)(x)
        assert y.F.shape == (1, 8) and y.tensor_stride == [2, 2, 2]
        ```
    """


class MinkowskiConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution, which returns to the finer voxels that its input came from.

    It writes onto the first coordinates that the coordinate manager has at the finer stride. If
    there are none, it generates new voxels. `MinkowskiConvolutionBase` describes the arguments.
    """

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """A transposed convolution that generates every voxel that its kernel reaches.

    `MinkowskiConvolutionBase` describes the arguments.
    """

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
    """A depthwise convolution, in which each channel has its own kernel.

    Call it as `layer(input, coords=None)`, where `coords` is the `coordinates` of the other
    convolutions.

    Args:
        in_channels: The number of channels, of both the input and the output.
        kernel_size: The kernel's length, as for `MinkowskiConvolutionBase`.
        stride: The factor by which the output is coarser than the input.
        dilation: The distance between the kernel's cells, in voxels.
        bias: Whether to add a learned bias.
        kernel_generator: A `KernelGenerator`, which replaces the kernel's other arguments.
        dimension: The number of spatial axes, such as 3.

    Attributes:
        kernel: The weights, of shape (kernel cells, in_channels).
        bias: The bias, of shape (1, in_channels), or None.
    """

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
