"""Computes intersection over union (IoU) and accuracy from a confusion matrix.

The definitions are the SemanticKITTI benchmark's: one matrix counts every point of a split.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpengine.sparse.voxels import IGNORED


def confusion_matrix(truth: Tensor, prediction: Tensor, classes: int) -> Tensor:
    """Points by true class (rows) and predicted class (columns, with a last one for "ignored").

    Points whose truth is ignored are dropped.
    """
    rows, columns = (x.long().where(x != IGNORED, classes) for x in (truth, prediction))
    cells = rows * (classes + 1) + columns
    # Unlike bincount, this doesn't wait for a GPU.
    counts = cells.new_zeros((classes + 1) ** 2).scatter_add_(0, cells, torch.ones_like(cells))
    return counts.view(classes + 1, classes + 1)[:classes]


def named_scores(confusion: Tensor, names: Sequence[str]) -> dict[str, float]:
    """The scores of a confusion matrix, under the names that `scoring_step` uses."""
    per_class = {f"per_class_iou/{name}": x for name, x in class_iou(confusion, names).items()}
    return {"miou": mean_iou(confusion), "accuracy": accuracy(confusion), **per_class}


def class_iou(confusion: Tensor, names: Sequence[str]) -> dict[str, float]:
    return dict(zip(names, _ious(confusion), strict=True))


def mean_iou(confusion: Tensor) -> float:
    """The mean over all classes, present or not."""
    return sum(_ious(confusion)) / len(confusion)


def accuracy(confusion: Tensor) -> float:
    """Officially, points predicted as "ignored" are misses for IoU but don't count here."""
    return int(confusion.diagonal().sum()) / max(1, int(confusion[:, :-1].sum()))


def _ious(confusion: Tensor) -> list[float]:
    """Intersection over union; 0 for a class that is absent."""
    hits = confusion.diagonal().double()
    union = confusion.sum(dim=1) + confusion.sum(dim=0)[:-1] - hits
    return (hits / union.clamp(min=1)).tolist()
