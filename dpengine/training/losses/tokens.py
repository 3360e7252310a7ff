"""Noticing a plain mean over labelled tokens, of which the shards have different numbers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from dpengine.parallel.batch.containers import leaves

IGNORED_LABEL = -100

UNEQUAL_TOKENS = (
    "The batches have different numbers of labelled tokens, or of other targets, but their losses "
    "are averaged as equals. Pass a step function that returns dp.Mean(loss, count). For tokens, "
    "the count is (labels != -100).sum(), or that of labels[:, 1:] if the model predicts the next "
    "token."
)


def token_mark(batch: Any) -> Tensor | int:
    """A number that differs between two batches whose numbers of labelled tokens differ.

    Under the key "labels", it counts the labels. Elsewhere labels can be known only by their
    padding, so it counts that.
    """
    if isinstance(batch, Mapping) and _is_table(labels := batch.get("labels")):
        return (labels != IGNORED_LABEL).sum()
    return sum((x == IGNORED_LABEL).sum() for x in leaves(batch) if _is_table(x))


def are_unequal(marks_per_weight: Sequence[float]) -> bool:
    return not all(math.isclose(each, marks_per_weight[0]) for each in marks_per_weight)


def _is_table(value: Any) -> TypeGuard[Tensor]:
    is_dense = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return is_dense and value.ndim > 1 and value.dtype is torch.long
