"""`gather`: join the replicas' nested outputs on one device."""

from collections.abc import Sequence
from typing import Any

import torch

from dpengine.errors import RuntimeUsageError, UsageError, raising_as
from dpengine.parallel.batch.join import Joiner
from dpengine.parallel.batch.markers import Fields
from dpengine.parallel.device.resolve import Device, resolve_device


def gather(outputs: Sequence[Any], target_device: Device, dim: int = 0) -> Any:
    """Join one output per replica into one, keeping container types. Differentiable.

    Tensors and arrays are concatenated along `dim`, padded with zeros where their other sizes
    differ; 0-d ones are stacked into a vector. A list inside a field holds samples and is
    concatenated. None stays None. Distributions are joined along their batch. Any other leaf
    becomes a list with one item per replica. The rules are the same for one replica as for many,
    and `scatter`'s markers override them.
    """
    if not outputs:
        raise UsageError("gather got no outputs. Pass the list that parallel_apply returned.")
    if type(outputs[0]) is list and len({len(output) for output in outputs}) == 1:
        outputs = list(map(Fields, outputs))
    with raising_as(RuntimeUsageError):
        return Joiner(target(target_device), dim).join(outputs)


def target(name: Device) -> torch.device:
    return resolve_device("cpu" if name == -1 else name)  # as in torch
