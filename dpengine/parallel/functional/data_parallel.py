"""`DataParallel`: torch's wrapper, without its faults."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from dpengine import _torch_compat as compat
from dpengine.errors import InexactWarning, UsageError
from dpengine.parallel.batch.join import Joiner
from dpengine.parallel.batch.move import cloned, move
from dpengine.parallel.batch.split import Shard, in_batch_order
from dpengine.parallel.batchnorm.layers import layers_of
from dpengine.parallel.batchnorm.running_stats import merging_statistics
from dpengine.parallel.device.resolve import Device, Devices, resolve_devices
from dpengine.parallel.device.transfer import read
from dpengine.parallel.functional import torch_rules
from dpengine.parallel.functional.apply import parallel_apply
from dpengine.parallel.functional.gather import target
from dpengine.parallel.functional.origin import origin_of
from dpengine.parallel.functional.replicate import replicate
from dpengine.parallel.replica import divergence
from dpengine.parallel.replica.hazards import COMPILED
from dpengine.parallel.replica.lazy import has_lazy_layers, materialize

M = TypeVar("M", bound=nn.Module)


class DataParallel(nn.Module, Generic[M]):
    """A drop-in for `torch.nn.DataParallel`: each call is split over the devices along `dim`.

    `device_ids` may also name CPU replicas, as in `["cpu", "cpu"]`. The module must be on the
    first device when it is called, and the outputs are gathered on `output_device`.
    """

    def __init__(
        self,
        module: M,
        device_ids: Devices = None,
        output_device: Device | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        devices = resolve_devices(device_ids)
        self.module = module
        self.dim = dim
        # As in torch: GPUs by index, and none at all on a machine without any.
        no_gpu = device_ids is None and devices[0].type == "cpu"
        self.device_ids = [] if no_gpu else list(map(_by_index, devices))
        self.output_device = _by_index(
            devices[0] if output_device is None else target(output_device)
        )
        self.src_device_obj = devices[0]
        if len(self.device_ids) == 1:
            module.to(devices[0])

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self.device_ids:
            return self.module(*move(inputs, self.src_device_obj), **kwargs)
        self._require_module_on_first_device()
        devices = resolve_devices(self.device_ids)
        if len(devices) == 1:
            inputs, kwargs = move((inputs, kwargs), devices[0])
            return self.module(*inputs, **kwargs)

        shards = torch_rules.split_arguments(_Call(inputs, kwargs), len(devices), self.dim)
        if has_lazy_layers(self.module):
            trials = (partial(_call, self.module, cloned(shard), devices[0]) for shard in shards)
            materialize(self.module, trials)
        outputs = self._apply_replicas(shards, devices)
        hold_samples = partial(torch_rules.hold_samples, shards, self.dim)
        joined = Joiner(target(self.output_device), self.dim, hold_samples).join(outputs)
        return in_batch_order(joined, shards)

    def _apply_replicas(self, shards: list[Shard], devices: Sequence[torch.device]) -> list[Any]:
        # Idle devices get a replica too, so that every collective spans the same GPUs.
        replicas = replicate(self.module, devices)[: len(shards)]
        is_plain = origin_of(self.module).hazard != COMPILED
        layers = layers_of(replicas) if is_plain else []
        is_first = not origin_of(self.module).behavior[self.module.training, _call.__code__].has_run
        exempt = {id(layer.master) for layer in layers}
        state = divergence.Divergence(replicas[0], exempt) if is_first else None
        with _kept_from(replicas[0], self.module), merging_statistics(layers):
            arguments = list(zip(replicas, shards, devices, strict=False))
            outputs = parallel_apply([_call] * len(shards), arguments, devices=devices)
        if state and len(replicas) > 1:
            flags = state.flags(replicas)
            if names := list(compress(flags, read(list(flags.values()), devices[0]))):
                warnings.warn(divergence.describe(names), InexactWarning, stacklevel=2)
        return outputs

    def _require_module_on_first_device(self) -> None:
        for name, tensor in chain(self.module.named_parameters(), self.module.named_buffers()):
            if tensor.device != self.src_device_obj:
                raise UsageError(
                    f"DataParallel's module must be on {self.src_device_obj}, the first device, "
                    f"but {name} is on {tensor.device}. Call .to('{self.src_device_obj}')."
                )


@dataclass
class _Call:
    """Names the two kinds of argument in error messages."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@contextmanager
def _kept_from(replica: nn.Module, module: nn.Module) -> Iterator[None]:
    """Hand back the buffers and numbers that forward assigns, as those that it edits are."""
    tables: list[tuple[Any, Any, Any, Any]] = [
        (own, original, dict(own), kinds)
        for copy, layer in zip(replica.modules(), module.modules(), strict=True)
        if not isinstance(layer, torch.jit.ScriptModule)
        for own, original, kinds in [
            (compat.own_buffers(copy), compat.own_buffers(layer), Tensor),
            (vars(copy), vars(layer), (int, float)),
        ]
    ]
    yield
    for own, original, before, kinds in tables:
        for name, value in own.items():
            if value is not before.get(name) and isinstance(value, kinds):
                original[name] = value.detach() if isinstance(value, Tensor) else value


def _call(module: nn.Module, shard: Shard, device: torch.device) -> Any:
    call = move(shard.batch, device)
    return module(*call.args, **call.kwargs)


def _by_index(device: torch.device) -> Any:
    return device if device.type == "cpu" else device.index
