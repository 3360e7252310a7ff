"""A loss that can't be computed until every replica's outputs are there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.batch.containers import entries, leaves
from dpengine.parallel.batch.join import Joiner
from dpengine.parallel.batch.markers import Marker, Shared
from dpengine.parallel.batch.registry import BatchType, batch_type_of, register_batch_type
from dpengine.parallel.device.resolve import CPU


@dataclass(frozen=True)
class Deferred:
    """`factor * function(*args, **kwargs)`, where the arguments are one shard's part."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    factor: Any = 1
    device: torch.device | None = None
    """Where to compute it. By default, where its first tensor is."""

    def __mul__(self, factor: Any) -> "Deferred":
        return replace(self, factor=self.factor * factor)


def compute(parts: Sequence[Deferred]) -> Tensor:
    """The first part's function of all parts' arguments, without its factor."""
    first = parts[0]
    devices = (x.device for x in leaves((first.args, first.kwargs)) if isinstance(x, Tensor))
    device = first.device or next(devices, CPU)
    arguments = [
        (tuple(map(_marked, part.args)), {key: _marked(x) for key, x in part.kwargs.items()})
        for part in parts
    ]
    args, kwargs = Joiner(device, 0).join(arguments, "WholeBatch's (args, kwargs)")
    value = first.function(*args, **kwargs)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise UsageError(f"WholeBatch's function must return a tensor of one number, not {found}.")
    return value.reshape(())


def _marked(argument: Any) -> Any:
    """An argument without a batch axis, such as a temperature, is a setting."""
    if isinstance(argument, Tensor):
        return argument if argument.ndim else Shared(argument)
    is_nested = isinstance(argument, Marker) or entries(argument) is not None
    return argument if is_nested or batch_type_of(argument) else Shared(argument)


# Its arguments move when they are joined, which needs their markers.
register_batch_type(Deferred, BatchType(move=lambda part, device: replace(part, device=device)))
