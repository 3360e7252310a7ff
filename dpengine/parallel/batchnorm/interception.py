"""Taking over a layer's call of `F.batch_norm`, which leaves a subclass the rest of its forward."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dpengine import _torch_compat as compat
from dpengine.errors import InexactWarning
from dpengine.parallel.batchnorm.layers import Layer
from dpengine.parallel.batchnorm.padding import padding_of


class Call(NamedTuple):
    """The arguments of `F.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


def plain_forward(layer: nn.Module) -> Callable[..., Any]:
    """The layer class's forward. For SyncBatchNorm, it is BatchNorm's, which doesn't sync."""
    forward = type(layer).forward
    return MethodType(
        compat.BatchNorm.forward if forward is nn.SyncBatchNorm.forward else forward, layer
    )


def intercepted(
    layer: Layer,
    normalize: Callable[[Call], Tensor],
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call a layer's forward, with `normalize` wherever it takes statistics of the batch."""
    with Interception(normalize) as interception:
        output = forward(*args, **kwargs)
    if not interception.seen and layer.uses_batch_statistics:
        warnings.warn(
            f"{layer.name} doesn't call F.batch_norm, so it can't be synced. "
            "If it takes statistics of the batch, leave that to its parent class's forward.",
            InexactWarning,
            stacklevel=3,
        )
    return output


def watching_for_unsynced(warn: Callable[[str], None]) -> AbstractContextManager[Any]:
    """Around a whole forward: notices batch statistics that are taken outside the synced layers."""

    def normalize(call: Call) -> Tensor:
        warn("F.batch_norm is called outside a BatchNorm layer, where it can't be synced.")
        return F.batch_norm(*call)

    return Interception(normalize)


class Interception(TorchFunctionMode):
    """Replaces `F.batch_norm` in this thread."""

    def __init__(self, normalize: Callable[[Call], Tensor], takes_padding: bool = False) -> None:
        self._normalize, self._takes_padding = normalize, takes_padding
        self.seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            self.seen = True
            if (call := Call(*args, **kwargs or {})).training:
                return self._without_padding(call)
        return func(*args, **kwargs or {})

    def _without_padding(self, call: Call) -> Tensor:
        if self._takes_padding or not (padding := padding_of(call.input)):
            return self._normalize(call)
        output = self._normalize(call._replace(input=call.input[: int(padding.rows)]))
        return F.pad(output, (0, 0, 0, len(call.input) - len(output)))
