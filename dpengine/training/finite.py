"""Noticing infinities and NaNs before they reach the weights, and finding where they began."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from dpengine.parallel.batch.containers import leaves
from dpengine.parallel.batch.move import move
from dpengine.parallel.device.resolve import CPU
from dpengine.parallel.world import World

_SMALL = 2**13


def size_of(tensors: Iterable[Tensor]) -> Tensor | float:
    """Their joint norm, left on the device. If it is finite then so is every value."""
    values = [_values(x) if x.is_sparse else x for x in tensors]
    if not values:
        return 0.0
    if not all(x.is_cpu for x in values):
        return torch.nn.utils.get_total_norm(values)
    # On the CPU, each norm has a fixed cost that joining the small tensors saves.
    parts = [x for x in values if x.numel() > _SMALL]
    if len(parts) < len(values):
        parts.append(_flatten_dense_tensors([x for x in values if x.numel() <= _SMALL]))
    return math.hypot(*map(torch.linalg.vector_norm, parts))


def are_finite(value: Any) -> bool:
    """Slow but sure, for anything nested: a norm can also overflow."""
    for leaf in leaves(value):
        leaf = getattr(leaf, "F", leaf)  # a sparse tensor's features
        if isinstance(leaf, float | Tensor) and not _values(torch.as_tensor(leaf)).isfinite().all():
            return False
    return True


def blame(
    batches: Sequence[tuple[int, Any]],
    losses: Sequence[tuple[int, Any]],
    gradients: Sequence[Sequence[Tensor]],
    world: World,
) -> list[int]:
    """The replicas that show the earliest sign, if any. `gradients` are of replicas 1 and on."""

    def failing(values: Iterable[tuple[int, Any]]) -> set[int]:
        own = [world.first_replica + replica for replica, value in values if not are_finite(value)]
        return set(chain(*world.exchange("tracing a fault", own)))

    suspects = failing(losses) or failing(enumerate(gradients, 1))
    # Synced BatchNorm spreads the fault to all, and a mask may be infinite on purpose.
    bad_input = failing((replica, move(batch, CPU)) for replica, batch in batches)
    return sorted(suspects & bad_input or suspects or bad_input)


def _values(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor
