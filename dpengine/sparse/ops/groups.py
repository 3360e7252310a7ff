"""Reductions over groups of rows, such as a voxel's points or a cloud's voxels."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from dpengine.sparse import voxels
from dpengine.sparse.kernels.indexing import select_rows, sum_rows

Reduction = Literal["sum", "mean", "max", "first"]


def precise(values: Tensor) -> Tensor:
    """In at least single precision, which long sums need."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def reduce(values: Tensor, groups: Tensor, count: int, reduction: Reduction) -> Tensor:
    """A row for each of `count` groups, in the values' dtype; zeros for an empty group."""
    if reduction == "mean":
        means = voxels.pool(values, groups, count)
        return means.to(values.dtype) if values.is_floating_point() else means
    if reduction == "sum":
        addends = precise(values) if values.is_floating_point() else values
        return sum_rows(addends, groups, count).to(values.dtype)
    # A minimum or a maximum is the same in any order, and each value is then read at most once.
    none, index = len(values), groups[:, None].expand_as(values)
    rows = torch.arange(none, device=values.device)[:, None].expand_as(values)
    if reduction == "max":
        plain = values.detach()
        largest = plain.new_zeros(count, values.shape[1])
        largest.scatter_reduce_(0, index, plain, "amax", include_self=False)
        rows = rows.where((plain == largest[groups]) | plain.isnan(), none)
    chosen = rows.new_full((count, values.shape[1]), none).scatter_reduce_(0, index, rows, "amin")
    return pad(values, (0, 0, 0, 1)).gather(0, chosen)


def read(values: Tensor, rows: Tensor) -> Tensor:
    """The given rows, counted from 1, with zeros for row 0. Backward sums in single precision."""
    source = precise(values) if values.requires_grad else values
    return select_rows(pad(source, (0, 0, 1, 0)), rows).to(values.dtype)


def standardize(values: Tensor, groups: Tensor, count: int, eps: float) -> Tensor:
    """Gives each channel of each group mean 0 and variance 1, in at least single precision."""
    values = precise(values)
    centred = values - select_rows(voxels.pool(values, groups, count), groups)
    variance = voxels.pool(centred.square(), groups, count)
    return centred * select_rows((variance + eps).rsqrt(), groups)
