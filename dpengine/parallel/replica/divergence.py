"""Finding the state that forward left different from one replica to the next."""

from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import chain, compress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from dpengine import _torch_compat as compat
from dpengine.parallel.device.transfer import as_bytes, read, to_device
from dpengine.parallel.replica.introspection import is_record

K = TypeVar("K")

_BUILT_IN = frozenset(vars(nn.Module()))
_DEPTH, _MOST_ITEMS = 3, 1000  # of the containers that are searched


class Divergence:
    """Compares the replicas' numbers and tensors by name, and remembers which it has compared."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._results: set[str] = set()  # they have had a gradient history
        self._compared: set[str] = set()

    def note_state(self, master: nn.Module) -> None:
        """Before forward, to tell the model's lasting state from results that it merely keeps."""
        names = {name for name, x in state_of(master) if _is_lasting(x)}
        if not torch.is_grad_enabled():  # a kept result then looks like any other tensor
            registered = dict(chain(master.named_parameters(), master.named_buffers()))
            tensors = {name for name, x in state_of(master) if isinstance(x, Tensor)}
            names -= tensors - registered.keys() - self._names
        self._names = names - self._results

    def flags(
        self,
        replicas: Sequence[nn.Module],
        exempt: Container[int] = (),
        unwritten: Container[int] | None = None,
    ) -> dict[str, Tensor | bool]:
        """By name, whether any replica differs from the first. Nothing waits for a device.

        The buffers of modules whose ids are `exempt` are merged by other means. Given the ids of
        the `unwritten` tensors, it compares only the others, and each of those only once.
        """
        states = [dict(state_of(replica, exempt)) for replica in replicas]
        flags: dict[str, Tensor | bool] = {}
        for name in filter(self._names.__contains__, states[0]):
            first, *others = values = [state.get(name) for state in states]
            if not _is_lasting(first):
                self._results.add(name)
                continue
            if unwritten is not None and isinstance(first, Tensor):
                if name in self._compared or all(id(x) in unwritten for x in values):
                    continue
                self._compared.add(name)
            each = [differs(first, other) for other in others]
            on_device = [flag for flag in each if isinstance(flag, Tensor)]
            if any(flag is True for flag in each):
                flags[name] = True
            elif on_device:
                flags[name] = torch.stack(on_device).any()
        return flags


class CounterWatch:
    """Notices a model's tensors and numbers that accumulate, without waiting for a device."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tensors, self._numbers = self._read()
        self._changed: set[str] | None = None

    def accumulating(self) -> list[str]:
        """Call it after each round. A cache is filled once, whereas these change in every round.

        A number must have risen twice, and by more than one, which would only count calls.
        """
        (tensors, numbers), is_first = self._read(), self._changed is None
        written = {
            name
            for name, (shape, mark) in self._tensors.items()
            if name in tensors and tensors[name][0] == shape and tensors[name][1] != mark
        }
        risen = {name for name, x in self._numbers.items() if numbers.get(name, x) > x + 1}
        changed = written | risen
        self._changed = changed if self._changed is None else changed & self._changed
        self._tensors, self._numbers = tensors, numbers
        return sorted(x.removeprefix("model.") for x in (written if is_first else self._changed))

    def _read(self) -> tuple[dict[str, tuple[torch.Size, object]], dict[str, float]]:
        """An assignment to a tensor that is no buffer is taken for a kept result."""
        buffers, state = set(map(id, self._model.buffers())), dict(state_of(self._model))
        tensors: dict[str, tuple[torch.Size, object]] = {
            name: (x.shape, (id(x) if id(x) in buffers else None, compat.version(x)))
            for name, x in state.items()
            if isinstance(x, Tensor)
            and not (isinstance(x, nn.Parameter) or x.is_inference() or x.is_nested)
        }
        return tensors, {name: x for name, x in state.items() if not isinstance(x, Tensor)}


def flagged(flags: Mapping[K, Tensor | bool], device: torch.device) -> list[K]:
    """The keys of the flags that are set. It waits for the device if any flag is there."""
    return list(compress(flags, read(list(flags.values()), device)))


def differs(one: Any, other: Any, rounding: float = 100) -> Tensor | bool:
    """Whether they differ by more than `rounding` units in the last place of the largest value."""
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
        "all samples, return a dp.Sum or dp.Mean. If the model needs the value, compute it from "
        "dp.all_gather or dp.all_sum."
    )


def state_of(model: nn.Module, exempt: Container[int] = ()) -> Iterator[tuple[str, Any]]:
    """The numbers and tensors that a model holds, each with its name."""
    for path, module in model.named_modules():
        buffers = {} if id(module) in exempt else compat.own_buffers(module)
        attributes = {name: x for name, x in vars(module).items() if name not in _BUILT_IN}
        for table in (compat.own_parameters(module), buffers, attributes):
            for name, value in table.items():
                yield from _values_in(value, f"{path}.{name}".removeprefix("."), _DEPTH)


def _is_lasting(value: Any) -> bool:
    return not isinstance(value, Tensor) or value.is_leaf


def _values_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, int | float | Tensor):
        yield path, value
    elif depth and isinstance(value, dict | list | tuple | deque) and len(value) <= _MOST_ITEMS:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _values_in(item, f"{path}[{key!r}]", depth - 1)
    elif depth and is_record(type(value)) and not isinstance(value, nn.Module):
        for name, item in getattr(value, "__dict__", {}).items():
            yield from _values_in(item, f"{path}.{name}", depth - 1)
