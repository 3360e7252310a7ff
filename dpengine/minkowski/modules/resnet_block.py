"""The two residual blocks of ResNet."""

from functools import partial
from typing import Any

from torch import nn

from dpengine.minkowski.convolution import MinkowskiConvolution
from dpengine.minkowski.normalization import MinkowskiBatchNorm
from dpengine.minkowski.pointwise import MinkowskiReLU
from dpengine.minkowski.tensor import SparseTensor


class BasicBlock(nn.Module):
    """A residual block of two convolutions of size 3, each followed by batch normalisation.

    Args:
        inplanes: The number of input channels.
        planes: The number of output channels.
        stride: The stride of the first convolution.
        dilation: The dilation of both convolutions.
        downsample: The layer on the shortcut. Give one if the channels or the stride change.
        bn_momentum: The momentum of the batch normalisation.
        dimension: The number of spatial axes, such as 3. It is required.
    """

    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        convolution = partial(MinkowskiConvolution, dimension=dimension)
        self.conv1 = convolution(inplanes, planes, 3, stride, dilation)
        self.norm1 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv2 = convolution(planes, planes, 3, 1, dilation)
        self.norm2 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> Any:
        y = self.relu(self.norm1(self.conv1(x)))
        y = self.norm2(self.conv2(y))
        return self.relu(y + (x if self.downsample is None else self.downsample(x)))


class Bottleneck(nn.Module):
    """A residual block of three convolutions, of sizes 1, 3 and 1.

    Args:
        inplanes: The number of input channels.
        planes: The number of channels inside the block. The output has four times as many.
        stride: The stride of the middle convolution.
        dilation: The dilation of the middle convolution.
        downsample: The layer on the shortcut. Give one if the channels or the stride change.
        bn_momentum: The momentum of the batch normalisation.
        dimension: The number of spatial axes, such as 3. It is required.
    """

    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        convolution = partial(MinkowskiConvolution, dimension=dimension)
        self.conv1 = convolution(inplanes, planes, 1)
        self.norm1 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv2 = convolution(planes, planes, 3, stride, dilation)
        self.norm2 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv3 = convolution(planes, planes * self.expansion, 1)
        self.norm3 = MinkowskiBatchNorm(planes * self.expansion, momentum=bn_momentum)
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> Any:
        y = self.relu(self.norm1(self.conv1(x)))
        y = self.relu(self.norm2(self.conv2(y)))
        y = self.norm3(self.conv3(y))
        return self.relu(y + (x if self.downsample is None else self.downsample(x)))
