"""`scatter`: split a nested batch into one shard per device."""

from typing import Any

from dpengine.errors import RuntimeUsageError, raising_as
from dpengine.parallel.batch.move import move
from dpengine.parallel.batch.split import split
from dpengine.parallel.device.resolve import Devices, resolve_devices
from dpengine.parallel.functional.keywords import with_torch_keywords


@with_torch_keywords(inputs="batch", target_gpus="devices")
def scatter(batch: Any, devices: Devices, dim: int = 0) -> list[Any]:
    """Split a batch by sample, in order, and put shard i on device i. Differentiable.

    Shards are even in samples, or for point clouds in points. With fewer samples than devices,
    the last devices get no shard. A top-level list or tuple holds fields; a list inside a field
    holds samples. `Shared`, `Samples`, `Fields` and `Clouds` override these rules.
    """
    with raising_as(RuntimeUsageError):
        places = resolve_devices(devices)
        shards = split(batch, len(places), dim)
    return [move(shard.batch, device) for shard, device in zip(shards, places, strict=False)]
