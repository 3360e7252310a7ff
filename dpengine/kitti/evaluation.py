"""The scoring step, with SemanticKITTI's classes as its default."""

from collections.abc import Sequence

from torch import Tensor, nn

from dpengine.kitti.classes import CLASSES
from dpengine.lidar import steps
from dpengine.training.losses.quantity import Quantity


def scoring_step(
    model: nn.Module, batch: steps.Views, classes: Sequence[str] = CLASSES
) -> dict[str, Quantity | Tensor]:
    """Over the points: "loss", "miou", "accuracy", "per_class_iou/<class>" and "confusion"."""
    return steps.scoring_step(model, batch, classes)
