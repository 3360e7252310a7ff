"""Engine steps for a model that maps `(features, coordinates)` to a row of logits per voxel."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dpengine.kitti.labels import IGNORED
from dpengine.kitti.scoring import accuracy, class_iou, confusion_matrix, mean_iou
from dpengine.training.criteria import counted
from dpengine.training.quantity import Quantity, Sum

Batch = Mapping[str, Tensor]


def training_step(model: nn.Module, batch: Batch) -> Quantity | Tensor:
    """Cross-entropy, as a mean over the labelled voxels."""
    return _loss(_logits(model, batch), batch)


def scoring_step(model: nn.Module, batch: Batch) -> dict[str, Quantity | Tensor]:
    """The loss, and the official "miou", "accuracy" and "iou/<class>" over the original points."""
    logits = _logits(model, batch)
    confusion = confusion_matrix(batch["point_labels"], _point_classes(logits, batch))
    return {
        "loss": _loss(logits, batch),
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


def _loss(logits: Tensor, batch: Batch) -> Quantity | Tensor:
    return counted(nn.functional.cross_entropy, logits, batch["labels"])


def _point_classes(logits: Tensor, batch: Batch) -> Tensor:
    voxel = batch["point_voxel"]
    return torch.where(voxel >= 0, logits.argmax(dim=1)[voxel], IGNORED)
