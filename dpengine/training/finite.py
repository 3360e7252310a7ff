"""Noticing infinities and NaNs before they reach the weights, and finding where they began."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dpengine.parallel.containers import leaves
from dpengine.parallel.move import move


def size_of(tensors: Iterable[Tensor]) -> Tensor | float:
    """Their joint norm, left on the device. If it is finite then so is every value."""
    values = list(map(_values, tensors))
    return torch.nn.utils.get_total_norm(values) if values else 0.0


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
) -> list[int]:
    """The replicas at fault, by the earliest sign. `gradients` are those of replicas 1 and on."""
    suspects = {replica for replica, loss in losses if not are_finite(loss)}
    suspects = suspects or {i for i, own in enumerate(gradients, 1) if not are_finite(own)}
    # Synced BatchNorm spreads the fault to all, and a mask may be infinite on purpose.
    cpu = torch.device("cpu")
    bad_input = {replica for replica, batch in batches if not are_finite(move(batch, cpu))}
    return sorted(suspects & bad_input or suspects or bad_input or {0})


def _values(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor
