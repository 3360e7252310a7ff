"""Pooling and channelwise convolution over tables of neighbours.

A table gives, for each offset and output row, the input row counted from 1, or 0 for none. Backward
reads through the inverse table, so nothing is added with atomics.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from dpengine.sparse.grid import Grid
from dpengine.sparse.kernel_map import inverse_table
from dpengine.sparse.ops.groups import Reduction, precise
from dpengine.sparse.window import Window


def table_of(source: Grid, target: Grid, window: Window, transposed: bool = False) -> Tensor:
    if not transposed:
        return source.table_through(target, window.offsets(source.level.strides))
    offsets = window.offsets(target.level.strides)
    return source.table_through(target, tuple(tuple(-x for x in offset) for offset in offsets))


def pool(features: Tensor, table: Tensor, reduction: Reduction) -> Tensor:
    """Reduces each output's neighbours. Empty cells don't count; with none, the result is 0."""
    if reduction == "max":
        largest: Tensor = _Maximum.apply(features, table)  # type: ignore[no-untyped-call]
        return largest
    sums: Tensor = _WeightedSum.apply(features, None, table)  # type: ignore[no-untyped-call]
    if reduction == "mean":
        sums = sums / (table > 0).sum(0).clamp(min=1)[:, None]
    return sums.to(features.dtype)


def channelwise_convolution(features: Tensor, kernel: Tensor, table: Tensor) -> Tensor:
    """`kernel` is [offsets, channels]. Follows autocast."""
    kind = features.device.type
    if torch.is_autocast_enabled(kind) and features.dtype != torch.float64:
        features = features.to(torch.get_autocast_dtype(kind))
    sums: Tensor = _WeightedSum.apply(features, kernel, table)  # type: ignore[no-untyped-call]
    return sums.to(features.dtype)


class _WeightedSum(torch.autograd.Function):
    """Keeps only its input for backward. Autograd would keep a gathered copy for every offset."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weights: Tensor | None, table: Tensor) -> Tensor:
        ctx.save_for_backward(None if weights is None else features, weights)
        ctx.table, ctx.rows = table, len(features)
        return _weighted_sum(features, weights, table)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weights = ctx.saved_tensors
        by_features = by_weights = None
        if ctx.needs_input_grad[0]:
            by_features = _weighted_sum(grad, weights, inverse_table(ctx.table, ctx.rows))
        if ctx.needs_input_grad[1]:
            padded = _padded(features)
            by_weights = torch.stack([(padded.index_select(0, x) * grad).sum(0) for x in ctx.table])
        return by_features, by_weights, None


class _Maximum(torch.autograd.Function):
    """On a tie, the first offset gets the gradient."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, table: Tensor) -> Tensor:
        padded = _padded(features, -torch.inf)
        largest = padded.index_select(0, table[0])
        winners = torch.zeros_like(largest, dtype=torch.int32)
        for offset in range(1, len(table)):
            values = padded.index_select(0, table[offset])
            winners.masked_fill_(values > largest, offset)
            largest = torch.maximum(largest, values)
        ctx.save_for_backward(winners)
        ctx.table, ctx.rows = table, len(features)
        return largest.masked_fill_((table == 0).all(0)[:, None], 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        winners, grad = _padded(ctx.saved_tensors[0]), _padded(precise(grad))
        sums = grad.new_zeros(ctx.rows, grad.shape[1])
        for offset, outputs in enumerate(inverse_table(ctx.table, ctx.rows)):
            has_won = winners.index_select(0, outputs) == offset
            sums += grad.index_select(0, outputs).where(has_won, 0)
        return sums, None


def _weighted_sum(rows: Tensor, weights: Tensor | None, table: Tensor) -> Tensor:
    padded = _padded(precise(rows))
    sums = padded.new_zeros(table.shape[1], rows.shape[1])
    for offset, sources in enumerate(table):
        gathered = padded.index_select(0, sources)
        sums += gathered if weights is None else gathered.mul_(weights[offset])
    return sums


def _padded(rows: Tensor, value: float = 0) -> Tensor:
    return pad(rows, (0, 0, 1, 0), value=value)
