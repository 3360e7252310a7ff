"""`scatter`: split a nested batch into one shard per device."""

from typing import Any

from dpengine.errors import RuntimeUsageError, raising_as
from dpengine.parallel.batch.move import move
from dpengine.parallel.batch.split import split
from dpengine.parallel.device.resolve import Devices, resolve_devices
from dpengine.parallel.functional.keywords import with_torch_keywords


@with_torch_keywords(inputs="batch", target_gpus="devices")
def scatter(batch: Any, devices: Devices, dim: int = 0) -> list[Any]:
    """Split a batch by sample, and move each shard to its device. The result is differentiable.

    The samples stay in order. The shards have about equal numbers of samples, or of points for
    point clouds. A top-level list or tuple holds fields, and a list inside a field holds samples.
    The markers `dp.Shared`, `dp.Samples`, `dp.Fields` and `dp.Clouds` override these rules.

    Args:
        batch: A tensor, or mappings, lists, tuples and dataclasses that hold the batch's fields.
            torch's keyword `inputs` works too.
        devices: The devices, in any form that `resolve_devices` accepts. torch's keyword
            `target_gpus` works too.
        dim: The axis along which tensors are split.

    Returns:
        The shards, in the batch's container types. With fewer samples than devices, the last
            devices get no shard, and the list is shorter.

    Raises:
        UsageError: If a device does not exist, if the fields disagree on the number of samples, or
            if a field cannot be split.
    """
    with raising_as(RuntimeUsageError):
        places = resolve_devices(devices)
        shards = split(batch, len(places), dim)
    return [move(shard.batch, device) for shard, device in zip(shards, places, strict=False)]
