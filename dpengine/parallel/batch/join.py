"""`gather`: join the replicas' nested outputs on one device."""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from dpengine import _torch_compat as compat
from dpengine.errors import InexactWarning, UsageError
from dpengine.parallel.batch import clouds
from dpengine.parallel.batch.attributes import with_attributes
from dpengine.parallel.batch.containers import (
    entries,
    is_collated_text,
    path_to,
    rebuild,
    tensors_held_by,
)
from dpengine.parallel.batch.markers import Clouds, Fields, Marker, Samples, Shared, Zipped
from dpengine.parallel.batch.move import move
from dpengine.parallel.batch.registry import batch_type_of
from dpengine.parallel.batch.variants import splitting_of


@dataclass(frozen=True)
class Joiner:
    device: torch.device
    dim: int
    hold_samples: Callable[[Sequence[list[Any]], str], bool] = lambda lists, path: True
    """Whether these lists, one from each replica, hold samples and not fields."""

    def join(self, values: Sequence[Any], path: str = "output") -> Any:
        first = values[0]
        _require_alike(values, path)
        if first is None:
            return None
        if isinstance(first, Marker):
            return self._join_marked(first, [marker.value for marker in values], path)
        if batch_type := splitting_of(first, self.dim):
            if batch_type.join is None:
                raise UsageError(
                    f"{path} is a {type(first).__name__}, which dpengine can't join. Give "
                    "dp.register_batch_type its `join`, or return its tensors."
                )
            return batch_type.join(self._moved(values))
        if isinstance(first, Tensor | np.ndarray):
            joined = _join_arrays(self._moved(values), path, self.dim)
            is_tensor = isinstance(first, Tensor)
            return with_attributes(joined, values, self.dim, path) if is_tensor else joined
        if is_collated_text(first) or (isinstance(first, list) and self.hold_samples(values, path)):
            return self._join_items(values)
        if entries(first) is not None:
            return self._join_fields(values, path)
        return self._join_objects(values, path) if tensors_held_by(first) else self._moved(values)

    def _join_objects(self, values: Sequence[Any], path: str) -> Any:
        """Join objects of an unknown type that hold tensors."""
        first, cls = values[0], type(values[0])
        if isinstance(first, Distribution) and _can_join(first, self.dim):
            return self._join_distributions(values, path)
        # torch rebuilds any iterable from its joined items, which is right for a cache's layers.
        if isinstance(first, Iterable) and all(isinstance(item, tuple) for item in first):
            with suppress(TypeError, ValueError):
                layers = enumerate(zip(*values, strict=True))
                return cls([self.join(each, f"{path}[{index}]") for index, each in layers])
        warnings.warn(
            f"{path} is a {type(first).__name__}, which dpengine can't join, so it becomes a list "
            "with one for each replica. Return its tensors, or give dp.register_batch_type its "
            "`join`. To ask for that list, return dp.Samples([value]).",
            InexactWarning,
            stacklevel=2,
        )
        return self._moved(values)

    def _join_distributions(self, parts: Sequence[Distribution], path: str) -> Distribution:
        joined = copy.copy(parts[0])
        for name, value in vars(parts[0]).items():
            if not all(name in vars(part) for part in parts):  # a value that only some have cached
                delattr(joined, name)
            elif isinstance(value, Distribution) or (isinstance(value, Tensor) and value.ndim):
                vars(joined)[name] = self.join([vars(x)[name] for x in parts], f"{path}.{name}")
        if shape := list(joined.batch_shape):
            shape[self.dim] = sum(part.batch_shape[self.dim] for part in parts)
            compat.set_batch_shape(joined, shape)
        return joined

    def _join_marked(self, marker: Marker, values: list[Any], path: str) -> Any:
        if isinstance(marker, Shared):
            return move(values[0], self.device)
        if isinstance(marker, Clouds):
            return clouds.join(self._moved(values))
        if not isinstance(marker, Samples):
            return self._join_fields(values, path)
        if isinstance(values[0], list | tuple):
            return self._join_items(values)
        return replace(self, dim=marker.dim).join(values, path)

    def _join_items(self, lists: Sequence[Any]) -> Any:
        items = self._moved(list(chain.from_iterable(lists)))
        return tuple(items) if isinstance(lists[0], tuple) else items

    def _join_fields(self, containers: Sequence[Any], path: str) -> Any:
        contents = [entries(container) or {} for container in containers]
        if isinstance(containers[0], Zipped):  # a list at the top of a batch holds fields
            contents = [
                {k: Fields(x) if type(x) is list else x for k, x in own.items()} for own in contents
            ]
        for index, own in enumerate(contents):
            for key in own.keys() ^ contents[0].keys():
                present, absent = (index, 0) if key in own else (0, index)
                raise UsageError(
                    f"{path_to(path, containers[0], key)} comes from replica {present} but not "
                    f"from replica {absent}. Return it from each, with an empty value where a "
                    "replica has none."
                )
        joined = {
            key: self.join([own[key] for own in contents], path_to(path, containers[0], key))
            for key in contents[0]
        }
        return rebuild(containers[0], joined)

    def _moved(self, values: Sequence[Any]) -> list[Any]:
        return [move(value, self.device) for value in values]


def _can_join(distribution: Distribution, dim: int) -> bool:
    """Whether each of its tensors has all the axes of its batch, and none is hidden elsewhere."""
    shape = distribution.batch_shape

    def fits(value: Any) -> bool:
        if isinstance(value, Distribution):
            return value.batch_shape[: len(shape)] == shape and _can_join(value, dim)
        if isinstance(value, Tensor):
            return not value.ndim or value.shape[: len(shape)] == shape
        return not tensors_held_by(value)

    if hasattr(type(distribution), "scale_tril"):  # a matrix that all share could pass for a batch
        return False
    return 0 <= dim < len(shape) and all(map(fits, vars(distribution).values()))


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


def _join_arrays(arrays: Sequence[Any], path: str, dim: int) -> Any:
    library: Any = torch if isinstance(arrays[0], Tensor) else np
    if all(array.ndim == 0 for array in arrays):
        return library.stack(list(arrays))
    shapes = [tuple(array.shape) for array in arrays]
    rank = len(shapes[0])
    if not -rank <= dim < rank or any(len(shape) != rank for shape in shapes):
        raise UsageError(
            f"{path} has shapes {shapes}, which can't be joined along dim {dim}. Give them the "
            "same axes, or return a list with a tensor per sample."
        )
    largest = list(map(max, zip(*shapes, strict=True)))
    return library.concatenate([_padded(array, largest, dim % rank) for array in arrays], dim)


def _padded(array: Any, shape: Sequence[int], except_axis: int) -> Any:
    lacking = [wanted - size for wanted, size in zip(shape, array.shape, strict=True)]
    lacking[except_axis] = 0
    if not any(lacking):
        return array
    if isinstance(array, Tensor):
        return torch.nn.functional.pad(array, [n for after in lacking[::-1] for n in (0, after)])
    return np.pad(array, [(0, after) for after in lacking])
