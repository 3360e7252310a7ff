"""Joining the attributes of a tensor subclass, such as the file name of each of its rows."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpengine import _torch_compat as compat
from dpengine.errors import InexactWarning
from dpengine.parallel.batch.containers import entries, path_to, rebuild
from dpengine.parallel.batch.variants import in_class_of


def with_attributes(joined: Tensor, parts: Sequence[Tensor], dim: int, path: str) -> Tensor:
    """Give a concatenation the class of its parts, and the attributes of all of them."""
    joined, first = in_class_of(parts[0], joined), parts[0]
    if len(parts) > 1 and compat.is_plain_subclass(first):
        rows = [part.size(dim) if part.ndim else 1 for part in parts]
        for name, value in vars(first).items():
            if _are_equal(vars(joined)[name], value):  # otherwise the class has joined it
                values = [vars(part).get(name) for part in parts]
                vars(joined)[name] = _joined(values, rows, f"{path}.{name}")
    return joined


def _joined(values: Sequence[Any], rows: list[int], path: str) -> Any:
    first = values[0]
    if all(value is first for value in values):
        return first
    if all(isinstance(x, Mapping) and x.keys() == first.keys() for x in values):
        columns = {key: [value[key] for value in values] for key in first}
        joined = {key: _joined(x, rows, path_to(path, first, key)) for key, x in columns.items()}
        return rebuild(first, joined)
    if list(map(_length, values)) == rows and len(set(map(type, values))) == 1:
        if type(first) in (list, tuple):
            return type(first)(chain(*values))
        if len({value.shape[1:] for value in values}) == 1:
            if isinstance(first, Tensor):
                return torch.cat([value.to(first.device) for value in values])
            return np.concatenate(values)
    if not all(_are_equal(value, first) for value in values):
        warnings.warn(
            f"{path} differs between the replicas, and has no item for each row, so only the first "
            "replica's is kept. Give dp.register_batch_type the class's `join`.",
            InexactWarning,
            stacklevel=2,
        )
    return first


def _length(value: Any) -> int | None:
    is_array = isinstance(value, Tensor | np.ndarray) and value.ndim
    return len(value) if is_array or type(value) in (list, tuple) else None


def _are_equal(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Tensor):
        return torch.equal(one, other.to(one.device))
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if (own := entries(one)) is not None and (others := entries(other)) is not None:
        return own.keys() == others.keys() and all(_are_equal(own[k], others[k]) for k in own)
    # Copies of an object that can't be compared are given the benefit of the doubt.
    can_compare = any("__eq__" in vars(cls) for cls in type(one).__mro__[:-1])
    return not can_compare or (one == other) is not False
