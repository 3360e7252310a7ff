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
    """A replacement for `torch.nn.DataParallel`, which splits each call over the devices.

    It is a subclass of torch's class, with the same arguments and state dict keys. It builds its
    replicas again at every call, whereas the Engine keeps them.

    A loss that the module computes comes back as one value for each replica, and the mean of those
    values is wrong if the shards differ in size. Return `dp.Mean(loss, count)` from the module, and
    call `output.value.backward()`.

    A subclass may override `scatter`, `replicate`, `parallel_apply` or `gather`. Only then does
    `forward` call these methods, and BatchNorm's running statistics then come from the first shard.

    Args:
        module: The model. It must be on the first device when it is called.
        device_ids: The devices, such as `[0, 1]` or `["cpu", "cpu"]`. The default is every GPU. If
            there is no GPU, the default is to call the module directly.
        output_device: The device on which outputs are gathered. The default is the first device.
        dim: The axis along which inputs are split and outputs are joined.

    Attributes:
        module (torch.nn.Module): The model.
        dim (int): The axis of the samples.
        device_ids (list[int | torch.device]): The devices, with each GPU as its index. The list is
            empty if no devices were given and there is no GPU.
        output_device (int | torch.device): The device of the outputs, in the same form.
        src_device_obj (torch.device): The first device.

    Raises:
        UsageError: If a device does not exist.

    Example:
        ```python
        import torch

        import dpengine as dp

        model = dp.DataParallel(torch.nn.Linear(8, 3), device_ids=["cpu", "cpu"])
        model(torch.randn(5, 8)).sum().backward()
        ```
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
        """Split the arguments, run one replica on each shard, and join the outputs.

        Args:
            *inputs: The module's positional arguments.
            **kwargs: The module's keyword arguments, which are split too.

        Returns:
            The outputs, joined on `output_device` by the rules of `dp.gather`.

        Raises:
            UsageError: If the module is not on the first device, or if the arguments cannot be
                split or the outputs cannot be joined.
        """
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
        """Split the arguments of one call over the devices.

        Args:
            inputs: The positional arguments, as a tuple.
            kwargs: The keyword arguments, or None.
            device_ids: The devices.

        Returns:
            Two tuples, with each shard's positional arguments and each shard's keyword arguments.
        """
        devices = resolve_devices(device_ids)
        shards = shards_of(inputs, kwargs or {}, len(devices), self.dim)
        calls = [move(shard.batch, device) for shard, device in zip(shards, devices, strict=False)]
        return tuple(call.args for call in calls), tuple(call.kwargs for call in calls)

    def replicate(self, module: M, device_ids: Sequence[Device]) -> list[M]:
        """Copy the module to the devices, with `dp.replicate`.

        Args:
            module: The model.
            device_ids: The devices.

        Returns:
            One replica for each device.
        """
        return replicate(module, device_ids)

    def parallel_apply(
        self, replicas: Sequence[M], inputs: Sequence[Any], kwargs: Any
    ) -> list[Any]:
        """Run the replicas, with `dp.parallel_apply`.

        Args:
            replicas: The result of `replicate`.
            inputs: Each replica's positional arguments.
            kwargs: Each replica's keyword arguments.

        Returns:
            Each replica's output.
        """
        return parallel_apply(replicas, inputs, kwargs, self.device_ids[: len(replicas)])

    def gather(self, outputs: Any, output_device: Device) -> Any:
        """Join the replicas' outputs along `dim`, with `dp.gather`.

        Args:
            outputs: The result of `parallel_apply`.
            output_device: The device for the result.

        Returns:
            The output for the whole batch.
        """
        return gather(outputs, output_device, self.dim)


def data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: Devices = None,
    output_device: Device | None = None,
    dim: int = 0,
    module_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Call a module once on several devices. This is the function form of `DataParallel`.

    Args:
        module: The model, which must be on the first device.
        inputs: A tuple of positional arguments, or None if there are none. Any other value is the
            only positional argument.
        device_ids: The devices. The default is every GPU, or the CPU if there is no GPU.
        output_device: The device on which outputs are gathered. The default is the first device.
        dim: The axis along which inputs are split and outputs are joined.
        module_kwargs: The module's keyword arguments.

    Returns:
        The module's output for the whole batch.

    Raises:
        UsageError: If a device does not exist, or for the same reasons as `DataParallel.forward`.
    """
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
