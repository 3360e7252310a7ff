"""Finding the state that forward left different from one replica to the next."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dpengine import _torch_compat as compat
from dpengine.parallel.device.transfer import as_bytes, to_device


class Divergence:
    """Made before forward, to tell a model's lasting state from results that it merely keeps."""

    def __init__(self, master: nn.Module, exempt: Container[int] = ()) -> None:
        """The buffers of modules whose ids are `exempt` are merged by other means."""
        self._names = {name for name, _ in _state(master, exempt)}

    def flags(self, replicas: Sequence[nn.Module]) -> dict[str, Tensor | bool]:
        """By name, whether any replica differs from the first. Nothing waits for a device."""
        first, *others = (dict(_state(replica)) for replica in replicas)
        flags: dict[str, Tensor | bool] = {}
        for name in filter(self._names.__contains__, first):
            each = [differs(first[name], other.get(name)) for other in others]
            on_device = [flag for flag in each if isinstance(flag, Tensor)]
            if any(flag is True for flag in each):
                flags[name] = True
            elif on_device:
                flags[name] = torch.stack(on_device).any()
        return flags


def differs(one: Any, other: Any, rounding: float = 100) -> Tensor | bool:
    """By more than `rounding` units in the last place of the largest value."""
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return type(one) is not type(other) or repr(one) != repr(other)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return True
    if not one.numel() or one.layout != torch.strided or one.is_quantized:
        return False
    one, other = one.detach(), to_device(other.detach(), one.device)
    if not one.is_floating_point() or one.itemsize == 1:  # many such types lack kernels
        one, other = as_bytes(one), as_bytes(other)
    if one.is_cpu and torch.equal(one, other):  # the usual case, and it takes no memory
        return False
    if not one.is_floating_point():
        return torch.any(one != other)
    # Other thread counts or cards may round differently. Equal infinities give NaN, which passes.
    size = one.nan_to_num(0, 0, 0).abs().max()
    return torch.gt(
        (one - other).abs(), rounding * min(torch.finfo(one.dtype).eps, 1e-4) * size
    ).any()


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def describe(names: Sequence[str]) -> str:
    return (
        f"Forward leaves different values on each replica in {listed(names)}. Only the first "
        "replica's are kept, and the others get them at the next step. To count or measure over "
        "all samples, return a dp.Sum or dp.Mean, and update the model from a hook."
    )


def _state(model: nn.Module, exempt: Container[int] = ()) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        buffers = {} if id(module) in exempt else compat.own_buffers(module)
        tables = (compat.own_parameters(module), buffers, vars(module))
        for name, value in (item for table in tables for item in table.items()):
            if isinstance(value, int | float) or (isinstance(value, Tensor) and value.is_leaf):
                yield f"{path}.{name}".removeprefix("."), value
