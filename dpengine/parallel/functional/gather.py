"""`gather`: join the replicas' nested outputs on one device."""

from collections.abc import Sequence
from typing import Any

import torch

from dpengine.errors import RuntimeUsageError, UsageError, raising_as
from dpengine.parallel.batch.join import Joiner
from dpengine.parallel.batch.markers import Fields
from dpengine.parallel.device.resolve import Device, resolve_device


def gather(outputs: Sequence[Any], target_device: Device, dim: int = 0) -> Any:
    """Join the replicas' outputs into one output on one device. The result is differentiable.

    The rules are the same for any number of replicas. Markers such as `dp.Samples` override them.

    - Tensors and arrays are concatenated along `dim`, and padded with zeros where their other
      sizes differ. 0-d tensors are stacked into a vector.
    - Terms such as `dp.Mean` are merged. The `value` of the result is the loss.
    - Mappings, tuples, dataclasses and a top-level list are joined field by field.
    - A list inside a field holds samples, so it is concatenated.
    - Distributions are joined along their batch axis, and None stays None.
    - Any other value becomes a list with one item for each replica.

    Args:
        outputs: One output for each replica, as `parallel_apply` returns them.
        target_device: The device for the result. As in torch, -1 means the CPU.
        dim: The axis along which tensors are concatenated.

    Returns:
        The output for the whole batch, in the same container types.

    Raises:
        UsageError: If there are no outputs, or if they do not match, as when only some replicas
            return a key.
    """
    if not outputs:
        raise UsageError("gather got no outputs. Pass the list that parallel_apply returned.")
    if type(outputs[0]) is list and len({len(output) for output in outputs}) == 1:
        outputs = list(map(Fields, outputs))
    with raising_as(RuntimeUsageError):
        return Joiner(target(target_device), dim).join(outputs)


def target(name: Device) -> torch.device:
    return resolve_device("cpu" if name == -1 else name)  # as in torch
