"""Engine steps for a model that maps `(features, coordinates)` to a row of logits per voxel."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from dpengine.kitti.labels import IGNORED
from dpengine.kitti.scoring import accuracy, class_iou, confusion_matrix, mean_iou
from dpengine.parallel.transfer import to_device
from dpengine.training.criteria import counted
from dpengine.training.quantity import Quantity, Sum

Batch = Mapping[str, Tensor]


def training_step(
    model: nn.Module, batch: Batch, per_point: bool = False, weight: Tensor | None = None
) -> Quantity | Tensor:
    """Cross-entropy, as a mean over the labelled voxels, with a `weight` for each class.

    `per_point` takes it over the points instead, as the scores do. Near ones then count for more.
    """
    logits, labels = _logits(model, batch), batch["labels"]
    if per_point:
        voxel = batch["point_voxel"]
        logits = logits.index_select(0, voxel.clamp(min=0))
        labels = batch["point_labels"].where(voxel >= 0, IGNORED)
    weight = None if weight is None else to_device(weight, logits.device)
    return counted(partial(cross_entropy, weight=weight), logits, labels)


def scoring_step(model: nn.Module, batch: Batch) -> dict[str, Quantity | Tensor]:
    """The loss, and the official "miou", "accuracy" and "iou/<class>" over the original points."""
    logits = _logits(model, batch)
    confusion = confusion_matrix(batch["point_labels"], _point_classes(logits, batch))
    return {
        "loss": counted(cross_entropy, logits, batch["labels"]),
        "miou": Sum(confusion, finish=mean_iou),
        "accuracy": Sum(confusion, finish=accuracy),
        "iou": Sum(confusion, finish=class_iou),
    }


def prediction_step(model: nn.Module, batch: Batch) -> Tensor:
    """A class for every original point; `IGNORED` for those that the network didn't see."""
    return _point_classes(_logits(model, batch), batch)


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    logits: Tensor = model(batch["features"], batch["coordinates"])
    return logits


def _point_classes(logits: Tensor, batch: Batch) -> Tensor:
    voxel = batch["point_voxel"]
    return torch.where(voxel >= 0, logits.argmax(dim=1)[voxel], IGNORED)
