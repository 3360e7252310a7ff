"""The scoring step, with SemanticKITTI's classes as its default."""

from collections.abc import Sequence

from torch import Tensor, nn

from dpengine.kitti.classes import CLASSES
from dpengine.lidar import steps
from dpengine.training.losses.quantity import Quantity


def scoring_step(
    model: nn.Module, batch: steps.Views, classes: Sequence[str] = CLASSES
) -> dict[str, Quantity | Tensor]:
    """`lidar.scoring_step`, with SemanticKITTI's classes as the default.

    Args:
        model: A model as for `training_step`.
        batch: A batch from `collate`, or the list that `SemanticKitti.mirrored` returns.
        classes: The names of the classes.

    Returns:
        Terms for the scores "loss", "miou", "accuracy", "per_class_iou/<class>" and "confusion".

    Raises:
        UsageError: The model has another number of classes.
    """
    return steps.scoring_step(model, batch, classes)
