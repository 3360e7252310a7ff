"""The arithmetic of BatchNorm over several shards, on torch's own kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.device.transfer import to_device

AverageOverShards = Callable[[Tensor | None], Tensor | None]
"""Adds up every shard's sums and divides by all their rows. None where no shard has any."""


def rows_of(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def moments(x: Tensor) -> Tensor:
    """For each channel the mean, the biased variance and the count, in at least float32."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    result = torch.zeros(3, x.shape[1], dtype=dtype, device=x.device)
    if not x.numel():
        return result
    # The running statistics are scratch space, which sets the precision.
    mean, variance = torch.batch_norm_update_stats(x.detach(), result[0], result[1], 0.0)
    return torch.stack([mean, variance, torch.full_like(mean, rows_of(x))])


def pooled(shards: Sequence[Tensor]) -> Tensor:
    """The mean and variance of all shards. Unlike sums of squares, this loses no digits."""
    means, variances, counts = torch.stack(list(shards), dim=1)
    shares = counts / counts.sum(0).clamp(min=1)
    mean = (shares * means).sum(0)
    return torch.stack([mean, (shares * (variances + (means - mean) ** 2)).sum(0)])


class Normalize(torch.autograd.Function):
    """BatchNorm of one shard by the `statistics` of all.

    Other shards' losses depend on this shard through the statistics, so its backward must run
    even if its own output counts for nothing. The second output is a handle to start it from.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        eps: float,
        average: AverageOverShards,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        ctx.statistics, ctx.eps, ctx.average = statistics, eps, average
        return normalized(x, weight, bias, statistics, eps), statistics.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, handle: object) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, weight = ctx.saved_tensors
        mean, variance = ctx.statistics
        inverse_std = (variance + ctx.eps).rsqrt()
        scale = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]

        # The weight's and the bias's gradients are also the two sums that shards exchange.
        grad_x = sums = None
        if grad is not None and x.numel():
            _, *both = torch.ops.aten.native_batch_norm_backward(
                grad,
                x,
                scale,
                mean,
                variance,
                mean,
                inverse_std,
                False,
                ctx.eps,
                [False, True, True],
            )
            sums = torch.stack(both)
        averages = ctx.average(sums)
        if wants_x and averages is not None:
            gain = scale * inverse_std
            slope, offset = to_device(averages, x.device) * -gain
            grad_x = normalized(x, slope, offset, ctx.statistics, ctx.eps)  # by the statistics
            if grad is not None:
                grad_x.addcmul_(grad, gain.view(-1, *[1] * (x.ndim - 2)))
        grad_weight = sums[0] if wants_weight and sums is not None else None
        grad_bias = sums[1] if wants_bias and sums is not None else None
        return grad_x, grad_weight, grad_bias, None, None, None


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise UsageError(
            "Synced BatchNorm has no double backward. For a gradient penalty, use GroupNorm or "
            "LayerNorm, or leave sync_bn off."
        )


def normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor, eps: float
) -> Tensor:
    mean, variance = statistics
    weight, bias = (None if each is None else each.to(mean.dtype) for each in (weight, bias))
    return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, False)
