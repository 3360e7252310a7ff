"""Layers that treat each row by itself. They take sparse tensors and fields alike."""

from typing import Any

import torch
from torch import nn

from dpengine.minkowski.base import MinkowskiModuleBase
from dpengine.minkowski.rows import Rows


class MinkowskiLinear(nn.Module):
    """Applies an `nn.Linear` to each row of a sparse tensor or a field.

    Args:
        in_features: The number of input channels.
        out_features: The number of output channels.
        bias: Whether to add a learned bias.

    Attributes:
        linear: The `nn.Linear` that holds the weights.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Rows) -> Rows:
        return input.with_features(self.linear(input.features))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """Computes `coef * sin(features @ kernel + bias)` for each row, and learns all three.

    Args:
        in_channel: The number of input channels.
        out_channel: The number of output channels.
    """

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel = nn.Parameter(torch.rand(in_channel, out_channel))
        self.bias = nn.Parameter(torch.rand(1, out_channel))
        self.coef = nn.Parameter(torch.rand(1, out_channel))

    def forward(self, input: Rows) -> Rows:
        return input.with_features(self.coef * torch.sin(input.features @ self.kernel + self.bias))


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """The base class of the layers that apply a `torch.nn` layer to the features.

    These layers take a sparse tensor or a field, and return one on the same coordinates.

    Args:
        *args: The arguments of the `torch.nn` layer.
        **kwargs: Its keyword arguments.

    Attributes:
        MODULE: The class of the `torch.nn` layer, which each subclass sets.
        module: The `torch.nn` layer.
    """

    MODULE: type[nn.Module]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Rows) -> Rows:
        return input.with_features(self.module(input.features))


class MinkowskiAlphaDropout(MinkowskiNonlinearityBase):
    """Applies `nn.AlphaDropout` to the features, and takes its arguments."""

    MODULE = nn.AlphaDropout


class MinkowskiCELU(MinkowskiNonlinearityBase):
    """Applies `nn.CELU` to the features, and takes its arguments."""

    MODULE = nn.CELU


class MinkowskiDropout(MinkowskiNonlinearityBase):
    """Applies `nn.Dropout` to the features, and takes its arguments."""

    MODULE = nn.Dropout


class MinkowskiELU(MinkowskiNonlinearityBase):
    """Applies `nn.ELU` to the features, and takes its arguments."""

    MODULE = nn.ELU


class MinkowskiGELU(MinkowskiNonlinearityBase):
    """Applies `nn.GELU` to the features, and takes its arguments."""

    MODULE = nn.GELU


class MinkowskiHardshrink(MinkowskiNonlinearityBase):
    """Applies `nn.Hardshrink` to the features, and takes its arguments."""

    MODULE = nn.Hardshrink


class MinkowskiHardsigmoid(MinkowskiNonlinearityBase):
    """Applies `nn.Hardsigmoid` to the features, and takes its arguments."""

    MODULE = nn.Hardsigmoid


class MinkowskiHardswish(MinkowskiNonlinearityBase):
    """Applies `nn.Hardswish` to the features, and takes its arguments."""

    MODULE = nn.Hardswish


class MinkowskiHardtanh(MinkowskiNonlinearityBase):
    """Applies `nn.Hardtanh` to the features, and takes its arguments."""

    MODULE = nn.Hardtanh


class MinkowskiLeakyReLU(MinkowskiNonlinearityBase):
    """Applies `nn.LeakyReLU` to the features, and takes its arguments."""

    MODULE = nn.LeakyReLU


class MinkowskiLogSigmoid(MinkowskiNonlinearityBase):
    """Applies `nn.LogSigmoid` to the features, and takes its arguments."""

    MODULE = nn.LogSigmoid


class MinkowskiLogSoftmax(MinkowskiNonlinearityBase):
    """Applies `nn.LogSoftmax` to the features, and takes its arguments."""

    MODULE = nn.LogSoftmax


class MinkowskiPReLU(MinkowskiNonlinearityBase):
    """Applies `nn.PReLU` to the features, and takes its arguments."""

    MODULE = nn.PReLU


class MinkowskiRReLU(MinkowskiNonlinearityBase):
    """Applies `nn.RReLU` to the features, and takes its arguments."""

    MODULE = nn.RReLU


class MinkowskiReLU(MinkowskiNonlinearityBase):
    """Applies `nn.ReLU` to the features, and takes its arguments."""

    MODULE = nn.ReLU


class MinkowskiReLU6(MinkowskiNonlinearityBase):
    """Applies `nn.ReLU6` to the features, and takes its arguments."""

    MODULE = nn.ReLU6


class MinkowskiSELU(MinkowskiNonlinearityBase):
    """Applies `nn.SELU` to the features, and takes its arguments."""

    MODULE = nn.SELU


class MinkowskiSiLU(MinkowskiNonlinearityBase):
    """Applies `nn.SiLU` to the features, and takes its arguments."""

    MODULE = nn.SiLU


class MinkowskiSigmoid(MinkowskiNonlinearityBase):
    """Applies `nn.Sigmoid` to the features, and takes its arguments."""

    MODULE = nn.Sigmoid


class MinkowskiSoftmax(MinkowskiNonlinearityBase):
    """Applies `nn.Softmax` to the features, and takes its arguments."""

    MODULE = nn.Softmax


class MinkowskiSoftmin(MinkowskiNonlinearityBase):
    """Applies `nn.Softmin` to the features, and takes its arguments."""

    MODULE = nn.Softmin


class MinkowskiSoftplus(MinkowskiNonlinearityBase):
    """Applies `nn.Softplus` to the features, and takes its arguments."""

    MODULE = nn.Softplus


class MinkowskiSoftshrink(MinkowskiNonlinearityBase):
    """Applies `nn.Softshrink` to the features, and takes its arguments."""

    MODULE = nn.Softshrink


class MinkowskiSoftsign(MinkowskiNonlinearityBase):
    """Applies `nn.Softsign` to the features, and takes its arguments."""

    MODULE = nn.Softsign


class MinkowskiTanh(MinkowskiNonlinearityBase):
    """Applies `nn.Tanh` to the features, and takes its arguments."""

    MODULE = nn.Tanh


class MinkowskiTanhshrink(MinkowskiNonlinearityBase):
    """Applies `nn.Tanhshrink` to the features, and takes its arguments."""

    MODULE = nn.Tanhshrink


class MinkowskiThreshold(MinkowskiNonlinearityBase):
    """Applies `nn.Threshold` to the features, and takes its arguments."""

    MODULE = nn.Threshold
