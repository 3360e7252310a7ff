"""`DataParallel`: torch's wrapper, without its faults."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import nn

from dpengine.errors import AssertionUsageError, RuntimeUsageError, raising_as
from dpengine.parallel.batch.move import move
from dpengine.parallel.device.resolve import Device, Devices, resolve_devices
from dpengine.parallel.functional.apply import parallel_apply
from dpengine.parallel.functional.gather import gather, target
from dpengine.parallel.functional.replicate import replicate
from dpengine.parallel.functional.split_call import call_in_shards, shards_of

M = TypeVar("M", bound=nn.Module)

_STAGES = ("scatter", "replicate", "parallel_apply", "gather")


class DataParallel(nn.DataParallel[M]):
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
        nn.Module.__init__(self)  # torch's own constructor knows only accelerators
        with raising_as(AssertionUsageError):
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
        _require_on(self.src_device_obj, self.module)
        if any(getattr(type(self), name) is not getattr(DataParallel, name) for name in _STAGES):
            return super().forward(*inputs, **kwargs)  # which calls the subclass's methods
        devices = resolve_devices(self.device_ids)
        return call_in_shards(
            self.module, inputs, kwargs, devices, target(self.output_device), self.dim
        )

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Sequence[Device]) -> Any:
        """Each device's positional arguments, and each device's keyword arguments."""
        devices = resolve_devices(device_ids)
        shards = shards_of(inputs, kwargs or {}, len(devices), self.dim)
        calls = [move(shard.batch, device) for shard, device in zip(shards, devices, strict=False)]
        return tuple(call.args for call in calls), tuple(call.kwargs for call in calls)

    def replicate(self, module: M, device_ids: Sequence[Device]) -> list[M]:
        return replicate(module, device_ids)

    def parallel_apply(
        self, replicas: Sequence[M], inputs: Sequence[Any], kwargs: Any
    ) -> list[Any]:
        return parallel_apply(replicas, inputs, kwargs, self.device_ids[: len(replicas)])

    def gather(self, outputs: Any, output_device: Device) -> Any:
        return gather(outputs, output_device, self.dim)


def data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: Devices = None,
    output_device: Device | None = None,
    dim: int = 0,
    module_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """One call of `DataParallel`. `inputs` is a tuple of arguments, or else the only one."""
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    with raising_as(AssertionUsageError):
        devices = resolve_devices(device_ids)
    _require_on(devices[0], module)
    return DataParallel(module, devices, output_device, dim)(*inputs, **module_kwargs or {})


def _require_on(device: torch.device, module: nn.Module) -> None:
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if tensor.device != device:
            raise RuntimeUsageError(
                f"DataParallel's module must have its parameters and buffers on device {device}, "
                f"but {name} is on {tensor.device}. Call .to('{device}')."
            )


def _by_index(device: torch.device) -> Any:
    return device if device.type == "cpu" else device.index
