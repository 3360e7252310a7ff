"""Checks and scores arrays that hold a class for each point."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from dpengine.errors import UsageError
from dpengine.lidar.label_map import UNKNOWN
from dpengine.lidar.scoring import confusion_matrix, named_scores
from dpengine.sparse.voxels import IGNORED


def score_classes(
    truth: ArrayLike, prediction: ArrayLike, classes: Sequence[str]
) -> dict[str, float]:
    """Score an array of predicted classes against the true ones, as `scoring_step` does.

    Args:
        truth: The true class of each point. Points with `IGNORED` do not count.
        prediction: The predicted class of each point. `IGNORED` counts as a miss for the
            intersection over union (IoU), and is left out of the accuracy.
        classes: The names of the classes.

    Returns:
        The scores "miou", "accuracy" and "per_class_iou/<class>". The mean IoU is over all classes,
            and a class that is absent has an IoU of 0.

    Raises:
        UsageError: The lengths differ, or a value is not a class.

    Example:
        ```python
        from dpengine import lidar

        scores = lidar.score_classes([0, 0, 1, 1], [0, 1, 1, 1], ["ground", "plants"])
        assert scores["accuracy"] == 0.75 and scores["per_class_iou/ground"] == 0.5
        ```
    """
    true = checked_classes(truth, "The true classes", len(classes))
    predicted = checked_classes(prediction, "The predicted classes", len(classes))
    if len(true) != len(predicted):
        raise UsageError(f"There are {len(true)} true classes but {len(predicted)} predicted ones.")
    confusion = confusion_matrix(torch.from_numpy(true), torch.from_numpy(predicted), len(classes))
    return named_scores(confusion, classes)


def checked_classes(values: ArrayLike, what: str, count: int | None = None) -> NDArray[np.int64]:
    """A copy of `values`, each of which must be `IGNORED` or one of `count` classes."""
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UsageError(
            f"{what} must be one integer for each point, not {array.dtype} of shape {array.shape}."
        )
    array = array.astype(np.int64)
    if unknown := np.count_nonzero(array == UNKNOWN):
        raise UsageError(
            f"{what} hold {UNKNOWN} for {unknown} points, which marks a raw id that the label map "
            "lacks. Give every raw id of the files a class, or list it as ignored."
        )
    is_wrong = (array != IGNORED) & ((array < 0) | (array >= (count or np.inf)))
    if is_wrong.any():
        raise UsageError(
            f"{what} hold {array[is_wrong][0]}, which is neither a class nor IGNORED ({IGNORED}). "
            "Convert raw ids with `label_map.to_classes`."
        )
    return array
