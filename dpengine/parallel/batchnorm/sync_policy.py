"""Which BatchNorm layers are synced, and setting them up for each round."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from dpengine.errors import UsageError
from dpengine.parallel.batchnorm.fused import FusedRound, kernel_fault
from dpengine.parallel.batchnorm.interception import watching_for_unsynced
from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.pooling import ambiguous_calls
from dpengine.parallel.batchnorm.synced import SyncedRound
from dpengine.parallel.collectives.schedule import Schedule
from dpengine.parallel.device.group import DeviceGroup
from dpengine.parallel.fast_path import FastPath
from dpengine.parallel.world import World


class SyncPolicy:
    """Syncs `all_layers`, or else only those that ask for it, as `nn.SyncBatchNorm` does."""

    def __init__(
        self, model: nn.Module, all_layers: bool, world: World, warn: Callable[[str], None]
    ) -> None:
        if all_layers:
            _require_python_norms(model)
        self.all_layers, self._world, self._warn = all_layers, world, warn
        self._fused = FastPath("Synced BatchNorm on fused kernels", "DPENGINE_FUSED_NORM")

    def is_synced(self, layer: Layer) -> bool:
        return self.all_layers or layer.asks_for_sync

    def layers_to_sync(self, layers: Sequence[Layer], shards: int) -> list[Layer]:
        # Even the statistics of a single shard must reach the other processes.
        return list(filter(self.is_synced, layers)) if shards > 1 or self._world.size > 1 else []

    def watching_for_unsynced(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """The step, with a warning if it takes batch statistics outside the synced layers."""

        def watched(*args: Any) -> Any:
            with watching_for_unsynced(self._warn):
                return step(*args)

        return watched if self.all_layers else step

    @contextmanager
    def round(
        self,
        layers: Sequence[Layer],
        devices: Sequence[torch.device],
        group: DeviceGroup,
        schedule: Schedule,
        is_compiled: bool,
    ) -> Iterator[None]:
        """Sync these layers inside the `with` block."""
        if self._world.size == 1 and self._can_fuse(devices):
            synced: SyncedRound = FusedRound(layers, devices, schedule, group)
        else:
            synced = SyncedRound(layers, devices[0], schedule)
        with synced.installed(is_compiled):
            yield
        for place, layer in enumerate(layers):
            if schedule.is_ambiguous((place,)):
                self._warn(ambiguous_calls(layer.name))

    def _can_fuse(self, devices: Sequence[torch.device]) -> bool:
        if not self._fused.is_on or any(device.type != "cuda" for device in devices):
            return False
        if fault := kernel_fault(devices[0]):
            self._fused.fail(fault)
        return not fault


def _require_python_norms(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name:
            raise UsageError(
                f"{name} is a BatchNorm in TorchScript, which can't be synced. Pass the Python "
                "module, or leave sync_bn off."
            )
