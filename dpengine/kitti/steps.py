"""Engine steps for a model that maps `(features, coordinates)` to a row of logits per voxel."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from dpengine.kitti.labels import IGNORED
from dpengine.kitti.scoring import accuracy, class_iou, confusion_matrix, mean_iou
from dpengine.parallel.transfer import to_device
from dpengine.training.criteria import counted
from dpengine.training.quantity import Mean, Quantity, Sum

Batch = Mapping[str, Tensor]


def training_step(
    model: nn.Module, batch: Batch, weight: Tensor | None = None, point_power: float = 0
) -> Quantity:
    """Cross-entropy, as a weighted mean over the labelled voxels.

    A voxel counts for its class's `weight` times its number of points to the `point_power`. At 1,
    near voxels matter as much as they do in the scores.
    """
    labels = batch["labels"]
    shares = batch["points"].float().pow(point_power) * (labels != IGNORED)
    if weight is not None:
        shares = shares * to_device(weight, labels.device)[labels.clamp(min=0)]
    losses = cross_entropy(_logits(model, batch), labels, reduction="none")
    return Mean((losses * shares).sum() / shares.sum(), shares.sum())


def scoring_step(model: nn.Module, batch: Batch) -> dict[str, Quantity | Tensor]:
    """The loss, and over the points the official "miou", "accuracy" and "per_class_iou/<class>"."""
    logits = _logits(model, batch)
    confusion = confusion_matrix(batch["point_labels"], _point_classes(logits, batch))
    return {
        "loss": counted(cross_entropy, logits, batch["labels"]),
        "miou": Sum(confusion, finish=mean_iou),
        "accuracy": Sum(confusion, finish=accuracy),
        "per_class_iou": Sum(confusion, finish=class_iou),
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
