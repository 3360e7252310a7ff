"""Batch norm, synced batch norm and instance norm."""

from typing import Any

import torch
from torch import nn

from dpengine.minkowski.base import MinkowskiModuleBase
from dpengine.minkowski.rows import Rows
from dpengine.sparse.ops.groups import standardize


class MinkowskiBatchNorm(nn.Module):
    """`nn.BatchNorm1d` over all rows, kept as `.bn`."""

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
    """Takes its statistics over all replicas."""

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
        """The module with each `MinkowskiBatchNorm` synced. It keeps its parameters."""
        if isinstance(module, MinkowskiBatchNorm):
            synced = cls(1).train(module.training)
            synced.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return synced
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises each channel over each cloud. `weight` and `bias` are [1, channels]."""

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
