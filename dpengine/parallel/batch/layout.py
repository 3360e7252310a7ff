"""Where each field of a batch keeps its samples."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpengine.errors import InexactWarning, UsageError
from dpengine.parallel.batch import clouds
from dpengine.parallel.batch.containers import (
    CONTAINS_ITSELF,
    entries,
    is_collated_text,
    path_to,
    rebuild,
    tensors_held_by,
)
from dpengine.parallel.batch.markers import Clouds, Fields, Proportional, Samples, Shared
from dpengine.parallel.batch.registry import BatchType
from dpengine.parallel.batch.variants import in_class_of, splitting_of

Cut = Callable[[int, int], Any]
"""Gives samples `start` to `stop` of some part of a batch."""


class Layout:
    """How many `samples` a batch has, and how to cut out a range of them."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        self._array_lengths: dict[str, int] = {}
        self.row_samples: dict[int, Tensor] = {}  # of the ragged fields, by number of rows
        self._unmarked_coordinates: dict[str, torch.dtype] = {}
        self._unknown: dict[str, Any] = {}

    def read(self, batch: Any, dim: int, path: str) -> Cut:
        """The result is not kept here, because that cycle would keep the batch in memory."""
        try:
            cut = self._visit(Fields(batch) if type(batch) is list else batch, path, dim)
        except RecursionError:
            raise UsageError(CONTAINS_ITSELF) from None
        self._question_coordinates()
        self.samples = self._count_samples()
        self._question_unknown_objects(dim)
        return cut

    def _visit(self, value: Any, path: str, dim: int) -> Cut:
        if isinstance(value, Shared):
            return lambda start, stop: value
        if isinstance(value, Fields):
            return self._visit_fields(value.value, path, dim)
        if isinstance(value, Clouds):
            return self._visit_registered(value.value, path, clouds.COORDINATES)
        if isinstance(value, Proportional):
            return partial(self._fraction, value.value, value.dim)
        if isinstance(value, Samples):
            if isinstance(value.value, list | tuple):
                return self._visit_items(value.value, path)
            if isinstance(value.value, Tensor) and not splitting_of(value.value, value.dim):
                return self._visit_array(value.value, path, value.dim)
            return self._visit(value.value, path, value.dim)
        if batch_type := splitting_of(value, dim):
            return self._visit_registered(value, path, batch_type)
        if isinstance(value, Tensor | np.ndarray) and value.ndim:
            if isinstance(value, Tensor) and clouds.look_like_coordinates(value, path):
                self._unmarked_coordinates[path] = value.dtype
            return self._visit_array(value, path, dim)
        if isinstance(value, list) or is_collated_text(value):
            return self._visit_items(value, path)
        if entries(value) is not None:
            return self._visit_fields(value, path, dim)
        if hasattr(value, "to") and not isinstance(value, Tensor):
            raise _cannot_split(value, path)
        self._unknown[path] = value
        return lambda start, stop: value

    def _visit_fields(self, container: Any, path: str, dim: int) -> Cut:
        contents = entries(container)
        if contents is None:
            raise UsageError(f"{path} is marked as Fields, but is no container. Remove the marker.")
        cuts = {
            key: self._visit(item, path_to(path, container, key), dim)
            for key, item in contents.items()
        }
        return lambda start, stop: rebuild(
            container, {key: cut(start, stop) for key, cut in cuts.items()}
        )

    def _visit_items(self, items: list[Any] | tuple[Any, ...], path: str) -> Cut:
        self._sizes[path] = len(items)
        return lambda start, stop: items[start:stop]

    def _visit_registered(self, value: Any, path: str, batch_type: BatchType) -> Cut:
        size, select = batch_type.size, batch_type.select
        if size is None or select is None:
            raise _cannot_split(value, path)
        self._sizes[path] = size(value)
        if batch_type.row_samples:
            rows = batch_type.row_samples(value).cpu()
            if not torch.equal(self.row_samples.setdefault(len(rows), rows), rows):
                raise UsageError(
                    f"{path} has as many rows as another sparse field, but other clouds, so fields "
                    "of that length could belong to either. Use one batch per device instead."
                )
        return lambda start, stop: select(value, start, stop)

    def _visit_array(self, array: Any, path: str, dim: int) -> Cut:
        if not -array.ndim <= dim < array.ndim:
            raise UsageError(
                f"{path} has shape {tuple(array.shape)}, so it can't be split along dim {dim}. "
                "Give its own axis with dp.Samples(value, dim), or wrap it in dp.Shared(value)."
            )
        length = self._array_lengths[path] = array.shape[dim]
        before = (slice(None),) * (dim % array.ndim)

        def cut(start: int, stop: int) -> Any:
            if length != self.samples:
                rows = clouds.rows_of(self.row_samples[length], start, stop)
                return array[*before, rows if isinstance(array, Tensor) else rows.numpy()]
            part = array[*before, start:stop]
            return in_class_of(array, _unshared(part)) if isinstance(part, Tensor) else part

        return cut

    def _fraction(self, tensor: Tensor, dim: int, start: int, stop: int) -> Tensor:
        first, last = (bound * tensor.shape[dim] // self.samples for bound in (start, stop))
        return _unshared(tensor.narrow(dim, first, last - first))

    def _question_coordinates(self) -> None:
        for path, dtype in () if self.row_samples else self._unmarked_coordinates.items():
            message = (
                f"{path} looks like point-cloud coordinates, and splitting it by rows would cut a "
                "cloud in two. Wrap it in dp.Clouds(value), or in dp.Samples(value) if each row "
                "is a sample."
            )
            if dtype == torch.int32:  # what sparse collate functions give, so there is little doubt
                raise UsageError(message)
            warnings.warn(message, InexactWarning, stacklevel=2)

    def _question_unknown_objects(self, dim: int) -> None:
        for path, value in self._unknown.items() if self.samples > 1 else ():
            held = [] if isinstance(value, Tensor) else tensors_held_by(value)
            if any(-x.ndim <= dim < x.ndim and x.size(dim) == self.samples for x in held):
                warnings.warn(
                    f"{path} is a {type(value).__name__} that seems to hold samples, but every "
                    "device gets all of it. Give its type to dp.register_batch_type, or wrap it in "
                    "dp.Shared(value) to say that this is right.",
                    InexactWarning,
                    stacklevel=2,
                )

    def _count_samples(self) -> int:
        sizes = {
            path: length
            for path, length in self._array_lengths.items()
            if length not in self.row_samples
        } | self._sizes
        if not sizes:
            raise UsageError(
                "The batch has nothing to split: it holds no tensor and no list of samples. "
                "If the batch itself is a list of samples, wrap it in dp.Samples(batch)."
            )
        first, samples = next(iter(sizes.items()))
        for path, size in sizes.items():
            if size != samples:
                raise UsageError(
                    f"Can't split the batch: {first} holds {samples} samples but {path} holds "
                    f"{size}. Wrap a field in dp.Shared(value) if every device needs all of it, "
                    "in dp.Samples(value, dim) if its samples lie along another axis, or in "
                    "dp.Fields(value) if it is a list of fields."
                )
        return samples


def _unshared(part: Tensor) -> Tensor:
    """Views share a version counter: one replica's in-place edit would fail another's backward."""
    return part.clone() if part.requires_grad else part.contiguous().data


def _cannot_split(value: Any, path: str) -> UsageError:
    return UsageError(
        f"{path} is a {type(value).__name__}, which dpengine can move but not split. Use one "
        "batch per device, wrap it in dp.Shared(value), or give dp.register_batch_type its "
        "`size` and `select`."
    )
