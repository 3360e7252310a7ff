"""How `torch.nn.DataParallel` splits and joins, kept wherever its result is right."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn

from dpengine.errors import InexactWarning
from dpengine.parallel.batch.containers import entries, is_collated_text, leaves, rebuild
from dpengine.parallel.batch.markers import Fields, Marker, Proportional, Samples, Shared
from dpengine.parallel.batch.registry import batch_type_of
from dpengine.parallel.batch.split import Shard, split
from dpengine.parallel.batch.variants import splitting_of


def split_arguments(arguments: Any, parts: int, dim: int) -> list[Shard]:
    """Mark up the arguments as torch would treat them, and split by that."""
    if not sum(map(_can_be_split, leaves(arguments))):
        return [Shard(arguments, 1)]
    marked = _Marking(*_count_samples(arguments, dim), parts, dim).mark(arguments)
    return split(marked, parts, dim, as_chunks=True) or [Shard(arguments, 0)]


def hold_samples(shards: Sequence[Shard], dim: int, lists: Sequence[list[Any]], path: str) -> bool:
    """torch joins lists item by item, which is wrong where they have an item per sample."""
    if len({len(own) for own in lists}) > 1:
        return True
    if all(isinstance(item, Tensor) and not item.ndim for item in lists[0]):  # several losses
        return False
    pairs = list(zip(lists, (int(shard.weight) for shard in shards), strict=True))
    fits = all(len(own) == samples for own, samples in pairs)
    if fits and all(_is_batched(own, samples, dim) for own, samples in pairs):
        warnings.warn(
            f"{path} has as many items as each replica has samples, and each item has that many "
            "rows. As in torch, the items are joined one by one. Return dp.Samples(value) if each "
            "item is a sample, or a tuple or dp.Fields(value) to say that this is right.",
            InexactWarning,
            stacklevel=2,
        )
        return False
    return fits


@dataclass(frozen=True)
class _Marking:
    samples: int | None
    """None where only lists of unequal tensors, or the user's markers, can tell."""
    is_by_lists: bool
    """Whether only the tensors inside lists have given that number."""
    parts: int
    dim: int

    def mark(self, value: Any) -> Any:
        if isinstance(value, Marker) or splitting_of(value, self.dim):
            return value
        if isinstance(value, Tensor):
            return Proportional(value, self.dim) if self._divides_alike(value) else value
        if isinstance(value, np.ndarray):
            return value if _length(value, self.dim) == self.samples else Shared(value)
        if (isinstance(value, list) or is_collated_text(value)) and self._holds_samples(value):
            return Samples(value)
        if (contents := entries(value)) is None:
            return Shared(value) if isinstance(value, nn.Module) else value
        return Fields(rebuild(value, {key: self.mark(item) for key, item in contents.items()}))

    def _divides_alike(self, tensor: Tensor) -> bool:
        length, samples = _length(tensor, self.dim), self.samples
        if not length or not samples or length == samples:
            return False
        return length % samples == 0 or length % self.parts == samples % self.parts == 0

    def _holds_samples(self, items: Sequence[Any]) -> bool:
        if self.samples is None:
            return any(isinstance(leaf, Tensor) for leaf in leaves(items))
        if _is_batched(items, self.samples, self.dim):
            if self.dim == 0 and self._may_be_images(items):
                warnings.warn(
                    "A list holds tensors that look like single images. As in torch, each is cut "
                    "along its first axis. Wrap it in dp.Samples(value) if each item is a sample, "
                    "or in dp.Fields(value) to say that this is right.",
                    InexactWarning,
                    stacklevel=2,
                )
            return False
        if len(items) != self.samples:
            return False
        if all(isinstance(item, Number) for item in items):
            if self.samples > 1:
                warnings.warn(
                    "A list has as many numbers as the batch has samples. As in torch, every "
                    "replica gets all of it. Wrap it in dp.Samples(value) to split it, or in "
                    "dp.Shared(value) to say that this is right.",
                    stacklevel=2,
                )
            return False
        return True

    def _may_be_images(self, items: Sequence[Any]) -> bool:
        has_channels = self.samples in (2, 3, 4) and (
            self.is_by_lists or len(items) == self.samples
        )
        return has_channels and all(isinstance(x, Tensor) and x.ndim == 3 for x in items)


def _count_samples(arguments: Any, dim: int) -> tuple[int | None, bool]:
    for in_lists in (False, True):
        lengths = [n for n in _lengths(arguments, dim, in_lists) if n is not None]
        if lengths and (not in_lists or len(set(lengths)) == 1):
            return lengths[0], in_lists
    return None, True


def _lengths(value: Any, dim: int, in_lists: bool) -> Iterator[int | None]:
    if (batch_type := splitting_of(value, dim)) and batch_type.size:
        yield batch_type.size(value)
    elif isinstance(value, Samples) and isinstance(value.value, list | tuple):
        yield len(value.value)
    elif isinstance(value, Tensor):
        yield _length(value, dim)
    elif in_lists or not isinstance(value, list):
        for item in (entries(value) or {}).values():
            yield from _lengths(item, dim, in_lists)


def _is_batched(items: Sequence[Any], samples: int, dim: int) -> bool:
    """Whether each item is itself a batch, as a list of views or of feature maps is."""
    lengths = {_length(leaf, dim) for leaf in leaves(items) if isinstance(leaf, Tensor)}
    return lengths - {None} == {samples}


def _length(array: Any, dim: int) -> int | None:
    if getattr(array, "is_nested", False):
        return int(array.size(0))
    return array.shape[dim] if -array.ndim <= dim < array.ndim else None


def _can_be_split(leaf: Any) -> bool:
    if isinstance(leaf, Marker):
        return not isinstance(leaf, Shared)
    return bool(batch_type_of(leaf) or (isinstance(leaf, Tensor) and leaf.ndim))
