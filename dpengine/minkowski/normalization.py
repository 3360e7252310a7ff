"""Batch norm, synced batch norm and instance norm."""

from typing import Any

import torch
from torch import nn

from dpengine.minkowski.base import MinkowskiModuleBase
from dpengine.minkowski.rows import Rows
from dpengine.sparse.ops.groups import standardize


class MinkowskiBatchNorm(nn.Module):
    """Batch normalisation over all rows of a sparse tensor or a field.

    Args:
        num_features: The number of channels.
        eps: The number that is added to the variance.
        momentum: The weight of each batch in the running statistics, as in `nn.BatchNorm1d`.
        affine: Whether to learn a scale and a shift.
        track_running_stats: Whether to keep running statistics for eval mode.

    Attributes:
        bn: The `nn.BatchNorm1d` that holds the weights and the statistics.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn: nn.Module = nn.BatchNorm1d(
            num_features, eps, momentum, affine, track_running_stats
        )

    def forward(self, input: Rows) -> Rows:
        return input.with_features(self.bn(input.features))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """A `MinkowskiBatchNorm` that takes its statistics over all replicas.

    `MinkowskiBatchNorm` describes the other arguments.

    Args:
        process_group: It is passed on to `nn.SyncBatchNorm`. dpengine does not need it.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.bn = nn.SyncBatchNorm.convert_sync_batchnorm(self.bn, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replace each `MinkowskiBatchNorm` in a model with a synced one.

        Args:
            module: The model, which is changed in place. It keeps its parameters.
            process_group: It is passed on to `nn.SyncBatchNorm`. dpengine does not need it.

        Returns:
            The model, or a new layer if `module` is itself a `MinkowskiBatchNorm`.
        """
        if isinstance(module, MinkowskiBatchNorm):
            synced = cls(1).train(module.training)
            synced.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return synced
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises each channel over each cloud of a sparse tensor or a field.

    Args:
        num_features: The number of channels.

    Attributes:
        weight: The learned scale, of shape (1, num_features).
        bias: The learned shift, of the same shape.
    """

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Rows) -> Rows:
        grid, clouds = input.origins()
        standard = standardize(input.features, clouds, len(grid.coordinates), eps=1e-8)
        return input.with_features((standard * self.weight + self.bias).to(input.dtype))

    def extra_repr(self) -> str:
        return str(self.num_features)
