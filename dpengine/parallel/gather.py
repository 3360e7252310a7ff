"""`gather`: join the replicas' nested outputs on one device."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.containers import entries, path_to, rebuild
from dpengine.parallel.devices import Device, resolve_device
from dpengine.parallel.move import move
from dpengine.parallel.registry import batch_type_of


def gather(outputs: Sequence[Any], target_device: Device, dim: int = 0) -> Any:
    """Join one output per replica into one, keeping container types. Differentiable.

    Tensors and arrays are concatenated along `dim`, and 0-d ones stacked into a vector. A list
    inside a field holds samples and is concatenated. None stays None. Any other leaf becomes a
    list with one item per replica. The rules are the same for one replica as for many.
    """
    if not outputs:
        raise UsageError("gather got no outputs. Pass the list that parallel_apply returned.")
    device = resolve_device("cpu" if target_device == -1 else target_device)
    moved = [move(output, device) for output in outputs]
    join = _join_fields if isinstance(moved[0], list) else _join
    return join(moved, "output", dim)


def _join(values: Sequence[Any], path: str, dim: int) -> Any:
    first = values[0]
    _require_alike(values, path)
    if first is None:
        return None
    if batch_type := batch_type_of(first):
        if batch_type.join is None:
            raise UsageError(
                f"{path} is a {type(first).__name__}, which dpengine can't join. Give "
                "dp.register_batch_type its `join`, or return its tensors."
            )
        return batch_type.join(values)
    if isinstance(first, Tensor | np.ndarray):
        return _join_arrays(values, path, dim)
    if isinstance(first, list):
        return list(chain.from_iterable(values))
    if entries(first) is not None:
        return _join_fields(values, path, dim)
    return list(values)


def _require_alike(values: Sequence[Any], path: str) -> None:
    def kind(value: Any) -> object:
        if isinstance(value, Tensor):
            return Tensor
        return float if isinstance(value, int | float) else batch_type_of(value) or type(value)

    for index, value in enumerate(values):
        if kind(value) != kind(values[0]):
            raise UsageError(
                f"{path} is a {type(values[0]).__name__} on replica 0 but a "
                f"{type(value).__name__} on replica {index}. Return the same type from each."
            )


def _join_fields(containers: Sequence[Any], path: str, dim: int) -> Any:
    contents = [entries(container) or {} for container in containers]
    for index, own in enumerate(contents):
        for key in own.keys() ^ contents[0].keys():
            present, absent = (index, 0) if key in own else (0, index)
            raise UsageError(
                f"{path_to(path, containers[0], key)} comes from replica {present} but not from "
                f"replica {absent}. Return it from each, empty where there is nothing to say."
            )
    joined = {
        key: _join([own[key] for own in contents], path_to(path, containers[0], key), dim)
        for key in contents[0]
    }
    return rebuild(containers[0], joined)


def _join_arrays(arrays: Sequence[Any], path: str, dim: int) -> Any:
    library: Any = torch if isinstance(arrays[0], Tensor) else np
    if all(array.ndim == 0 for array in arrays):
        return library.stack(list(arrays))
    shapes = [tuple(array.shape) for array in arrays]
    rank = len(shapes[0])
    if not -rank <= dim < rank or any(
        len(shape) != rank or _without(shape, dim) != _without(shapes[0], dim) for shape in shapes
    ):
        raise UsageError(
            f"{path} has shapes {shapes}, which can't be joined along dim {dim}. Pad them to one "
            "size, or return a list with a tensor per sample."
        )
    return library.concatenate(list(arrays), dim)


def _without(shape: tuple[int, ...], dim: int) -> list[int]:
    return [size for axis, size in enumerate(shape) if axis != dim % len(shape)]
