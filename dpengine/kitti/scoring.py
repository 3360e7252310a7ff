"""The benchmark's scores, from one confusion matrix over every point of a split."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dpengine.kitti.labels import CLASSES, IGNORED

_COUNT = len(CLASSES)


def confusion_matrix(truth: Tensor, prediction: Tensor) -> Tensor:
    """Points by true class (19 rows) and predicted class (19 columns, then one for "ignored").

    Points whose truth is ignored are dropped.
    """
    rows, columns = (
        classes.long().where(classes != IGNORED, _COUNT) for classes in (truth, prediction)
    )
    cells = rows * (_COUNT + 1) + columns
    # Unlike bincount, this doesn't wait for a GPU.
    counts = cells.new_zeros((_COUNT + 1) ** 2).scatter_add_(0, cells, torch.ones_like(cells))
    return counts.view(_COUNT + 1, _COUNT + 1)[:_COUNT]


def class_iou(confusion: Tensor) -> dict[str, float]:
    """Intersection over union by class name; 0 for a class that is absent."""
    hits = confusion.diagonal().double()
    union = confusion.sum(dim=1) + confusion.sum(dim=0)[:_COUNT] - hits
    return dict(zip(CLASSES, (hits / union.clamp(min=1)).tolist(), strict=True))


def mean_iou(confusion: Tensor) -> float:
    """The mean over all 19 classes, present or not."""
    return sum(class_iou(confusion).values()) / _COUNT


def accuracy(confusion: Tensor) -> float:
    """Officially, points predicted as "ignored" are misses for IoU but don't count here."""
    return int(confusion.diagonal().sum()) / max(1, int(confusion[:, :_COUNT].sum()))


def score_table(scores: Mapping[str, float]) -> str:
    """The scores of an evaluation with `scoring_step`, a class a line."""
    rows = [(name, scores[f"per_class_iou/{name}"]) for name in CLASSES]
    rows += [("mIoU", scores["miou"]), ("accuracy", scores["accuracy"])]
    lines = [f"{name:<14}{score:.4f}" for name, score in rows]
    rule = "-" * len(lines[0])
    return "\n".join([f"{'class':<14}IoU", rule, *lines[:-2], rule, *lines[-2:]])
