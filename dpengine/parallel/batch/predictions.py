"""Joining the outputs of one batch's shards, whose sizes tell a list of samples from fields."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dpengine.errors import InexactWarning
from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.batch.markers import Samples
from dpengine.parallel.batch.split import Shard


def with_samples_marked(outputs: Sequence[Any], shards: Sequence[Shard]) -> Sequence[Any]:
    """Mark outputs that have an item for each sample, as a detector's list of dicts does."""
    if not all(map(_has_an_item_a_sample, outputs, shards)):
        return outputs
    if len(outputs) > 1 and _may_be_fields(outputs):
        if type(outputs[0]) is list:
            warnings.warn(
                "The output is a list with as many items as each device has samples, but the items "
                "look like fields, so they are joined one by one. Return dp.Samples(value) if each "
                "item is a sample, or dp.Fields(value) to say that this is right.",
                InexactWarning,
                stacklevel=2,
            )
        return outputs
    return list(map(Samples, outputs))


def _has_an_item_a_sample(output: Any, shard: Shard) -> bool:
    if type(output) not in (list, tuple) or len(output) != shard.weight:
        return False
    kinds = {(type(item), getattr(item, "ndim", None)) for item in output}
    return len(kinds) == 1 and (type(output) is list or isinstance(output[0], Mapping))


def _may_be_fields(outputs: Sequence[Sequence[Any]]) -> bool:
    """Whether each output's tensors could all have a row for each of its samples, or its points."""
    rows = [{shape[0] for shape in _shapes(output)} for output in outputs]
    if len(set(map(len, outputs))) > 1 or any(len(own) != 1 for own in rows):
        return False
    if all(own == {len(outputs[0])} for own in rows):
        return True
    are_unlike = len({tuple(_shapes(item)) for item in outputs[0]}) > 1
    return len(outputs[0]) > 1 and (are_unlike or any(own != rows[0] for own in rows))


def _shapes(value: Any) -> list[torch.Size]:
    return [x.shape for x in leaves(value) if isinstance(x, Tensor) and x.ndim and not x.is_nested]
