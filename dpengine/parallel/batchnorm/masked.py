"""BatchNorm that ignores padding, with no wait for the device and no shape that depends on it."""

from functools import partial

import torch
from torch import Tensor, nn

from dpengine.parallel.batchnorm.interception import Call, Interception
from dpengine.parallel.batchnorm.normalize import Normalize, moments
from dpengine.parallel.batchnorm.padding import Padding, marked


def call_masked(layer: nn.Module, x: Tensor, padding: Padding) -> Tensor:
    """`layer(x)`, with the statistics of the true rows. The loss must ignore the other rows."""
    with Interception(partial(_normalize, padding), takes_padding=True):
        output: Tensor = layer(marked(x, padding))
    return output


def _normalize(padding: Padding, call: Call) -> Tensor:
    # Padding that repeats a true row lies near the mean, so taking its share out loses no digits.
    first = call.input[0].detach()
    filled = torch.where(padding.is_true, call.input, first)
    # Sums are taken in float32 or more, which for half precision has digits to spare.
    is_shifted = filled.itemsize > 2
    mean, variance, _ = moments(filled.detach() - first if is_shifted else filled)
    count = padding.total.to(mean.dtype)
    ratio, offset = len(filled) / count, mean if is_shifted else mean - first
    variance = (ratio * (variance + (1 - ratio) * offset.square())).clamp_min_(0)
    mean = first + ratio * offset
    if call.running_mean is not None and call.running_var is not None:
        unbiased = variance * (count / (count - 1).clamp_min(1))
        for running, value in ((call.running_mean, mean), (call.running_var, unbiased)):
            running.lerp_(value.to(running.dtype), call.momentum)

    def average(sums: Tensor | None) -> Tensor | None:
        return None if sums is None else sums / count

    statistics = torch.stack([mean, variance])
    outputs: tuple[Tensor, Tensor] = Normalize.apply(  # type: ignore[no-untyped-call]
        filled, call.weight, call.bias, statistics, call.eps, average
    )
    return outputs[0]
