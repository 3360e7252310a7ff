"""Putting a nested batch on a device."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from dpengine.errors import UsageError
from dpengine.parallel.batch.containers import CONTAINS_ITSELF, entries, map_leaves, rebuild
from dpengine.parallel.batch.markers import Marker, ZippedDict, ZippedTuple
from dpengine.parallel.batch.registry import batch_type_of
from dpengine.parallel.batch.variants import in_class_of, is_bound_to_a_device
from dpengine.parallel.device.transfer import to_device


def move(value: Any, device: torch.device) -> Any:
    """The value on `device`, without markers, in containers that no other replica holds."""
    if isinstance(value, Marker):
        return move(value.value, device)
    if isinstance(value, ZippedTuple | ZippedDict):
        return move(dict(value) if isinstance(value, dict) else tuple(value), device)
    if batch_type := batch_type_of(value):
        return batch_type.move(value, device)
    if isinstance(value, Tensor):
        moved = to_device(value, device)
        return moved if type(value) is Tensor else in_class_of(value, moved)
    try:
        if type(value) in (list, tuple):
            return type(value)([move(item, device) for item in value])
        if (contents := entries(value)) is not None and not is_bound_to_a_device(value):
            return rebuild(value, {key: move(item, device) for key, item in contents.items()})
    except RecursionError:
        raise UsageError(CONTAINS_ITSELF) from None
    if callable(getattr(value, "to", None)) and not isinstance(value, nn.Module | type):
        return copy.copy(value).to(device)  # some move themselves in place
    return value


def cloned(batch: Any) -> Any:
    """A batch whose tensors can be edited in place without touching this one's."""
    return map_leaves(lambda x: in_class_of(x, x.clone()) if isinstance(x, Tensor) else x, batch)


def detached(batch: Any) -> Any:
    return map_leaves(lambda x: in_class_of(x, x.detach()) if isinstance(x, Tensor) else x, batch)
