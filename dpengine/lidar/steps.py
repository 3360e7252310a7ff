"""The Engine's step functions for training, scoring and predicting a segmentation.

They take a `PointVoxelNet`, or any model that maps `(features, coordinates)` to logits.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from dpengine.errors import UsageError
from dpengine.lidar.lovasz import lovasz_softmax
from dpengine.lidar.scoring import accuracy, class_iou, confusion_matrix, mean_iou
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.models.point_voxel import PointVoxelNet
from dpengine.sparse.padded import PaddedTensor
from dpengine.sparse.prebuilt import MapBuilder
from dpengine.sparse.voxels import IGNORED, to_points
from dpengine.training.losses.criteria import counted
from dpengine.training.losses.quantity import Mean, Quantity, Sum
from dpengine.training.step_functions import PreparedStep

Batch = Mapping[str, Tensor]
Views = Batch | Sequence[Batch]
"""A batch, or several of the same points, whose predictions are averaged."""


def training_step(
    model: nn.Module,
    batch: Batch,
    weight: Tensor | None = None,
    point_power: float = 0,
    lovasz: float = 0,
) -> Quantity:
    """A step function that computes the cross-entropy of a segmentation network.

    Pass it to the Engine as `step=`. To set its options, wrap it in `functools.partial`.

    Args:
        model: A `PointVoxelNet`, or any model that maps `(features, coordinates)` to a row of
            logits for each voxel.
        batch: A batch from `collate`, with labels.
        weight: A weight for each class, such as a data set's `class_weights` gives.
        point_power: Each voxel is also weighted by its number of points, raised to this power. At 0
            all voxels count equally. At 1 all points do, as in the scores. With a `PointVoxelNet`,
            the points of a voxel share its weight.
        lovasz: The factor of the Lovász-softmax loss, which is added. That loss is computed on each
            shard by itself.

    Returns:
        The loss, as a `dp.Mean` whose count is the sum of the weights.

    Raises:
        UsageError: The model is a `PointVoxelNet`, and the batch has no "point_features".

    Example:
        ```python
        from functools import partial
        import torch
        import dpengine as dp
        from dpengine import lidar

        points = torch.rand(100, 3) * 4
        sample = lidar.make_sample(points, points, 0.1, labels=(points[:, 2] > 2).long())
        batches = [lidar.collate([sample])]
        model = dp.sparse.MinkUNet(3, 2, plan="narrow")
        engine = dp.Engine(model, step=partial(lidar.training_step, point_power=1))
        engine.fit(batches)
        scores = engine.evaluate(batches, partial(lidar.scoring_step, classes=["low", "high"]))
        print(lidar.score_table(scores))
        ```
    """
    logits, sizes = _logits(model, batch), batch["points"].float()
    labels, shares = batch["labels"], sizes.pow(point_power)
    if isinstance(model, PointVoxelNet):
        labels = batch["point_labels"].where(batch["point_voxel"] >= 0, IGNORED)
        shares = to_points(shares / sizes, batch["point_voxel"], 0)
    shares = shares * (labels != IGNORED)
    if weight is not None:
        shares = shares * to_device(weight, labels.device)[labels.clamp(min=0)]
    loss = (cross_entropy(logits, labels, reduction="none") * shares).sum() / shares.sum()
    if lovasz:
        loss = loss + lovasz * lovasz_softmax(logits, labels)
    return Mean(loss, shares.sum())


def capturable_step(
    build_maps: MapBuilder, weight: Tensor | None = None, point_power: float = 0
) -> PreparedStep:
    """`training_step` for `cuda_graphs=True`. It builds the maps and pads the batch first."""

    def prepare(model: nn.Module, batch: Batch) -> dict[str, Any]:
        x = build_maps.padded(batch["features"], batch["coordinates"])
        padded = {"labels": x.pad(batch["labels"], IGNORED), "points": x.pad(batch["points"], 1)}
        own_weight = None if weight is None else to_device(weight, x.features.device)
        return padded | {"padded": x, "weight": own_weight}

    def step(model: nn.Module, batch: dict[str, Any]) -> Quantity:
        return training_step(model, batch, batch["weight"], point_power)

    return PreparedStep(prepare, step)


def scoring_step(
    model: nn.Module, batch: Views, classes: Sequence[str]
) -> dict[str, Quantity | Tensor]:
    """A step function that scores a segmentation network over the points, not the voxels.

    Give it the classes with `functools.partial`. The scores follow the SemanticKITTI benchmark: one
    confusion matrix counts every point of the evaluation.

    Args:
        model: A model as for `training_step`.
        batch: A batch from `collate`, with labels. It may also be a list of batches of the same
            points, such as mirror images, whose predictions are averaged.
        classes: The names of the classes.

    Returns:
        Terms that an evaluation turns into the scores "loss", "miou", "accuracy",
            "per_class_iou/<class>" and "confusion". That matrix has a row for each true class and a
            column for each predicted one. Its extra last column counts the points without a
            prediction.

    Raises:
        UsageError: The model has another number of classes.
    """
    logits, first = _point_logits(model, batch)
    if logits.shape[1] != len(classes):
        raise UsageError(
            f"The model has {logits.shape[1]} classes, not {len(classes)}. Give their names: "
            "functools.partial(scoring_step, classes=label_map.classes)."
        )
    truth, seen = first["point_labels"], first["point_voxel"] >= 0
    confusion = confusion_matrix(truth, logits.argmax(dim=1).where(seen, IGNORED), len(classes))
    return {
        "loss": counted(cross_entropy, logits, truth.where(seen, IGNORED)),
        "miou": Sum(confusion, finish=mean_iou),
        "accuracy": Sum(confusion, finish=accuracy),
        "per_class_iou": Sum(confusion, finish=partial(class_iou, names=classes)),
        "confusion": Sum(confusion),
    }


def prediction_step(model: nn.Module, batch: Views) -> Tensor:
    """A step function that predicts a class for every point, for `engine.predict`.

    Args:
        model: A model as for `training_step`.
        batch: A batch from `collate`, or a list of batches as for `scoring_step`.

    Returns:
        The classes, in the points' order. A point that was left out of the voxels gets `IGNORED`.
    """
    logits, first = _point_logits(model, batch)
    return logits.argmax(dim=1).where(first["point_voxel"] >= 0, IGNORED)


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    """A row for each point from a `PointVoxelNet`, else for each voxel."""
    if isinstance(padded := batch.get("padded"), PaddedTensor):
        return torch.as_tensor(model(padded.unpack()).F)
    inputs = [batch["features"], batch["coordinates"]]
    if not isinstance(model, PointVoxelNet):
        return torch.as_tensor(model(*inputs))
    if "point_features" not in batch:
        raise UsageError(
            'A PointVoxelNet needs "point_features" in its batch. They come from make_sample, or '
            "from SemanticKitti(..., point_features=True)."
        )
    return torch.as_tensor(model(*inputs, batch["point_features"], batch["point_voxel"])["logits"])


def _point_logits(model: nn.Module, batch: Views) -> tuple[Tensor, Batch]:
    """Each point's logits, and the first view. Several views give log(summed probabilities)."""

    def of_points(view: Batch) -> Tensor:
        logits = _logits(model, view).float()
        is_by_point = isinstance(model, PointVoxelNet)
        return logits if is_by_point else to_points(logits, view["point_voxel"], 0)

    if isinstance(batch, Mapping):
        return of_points(batch), batch
    views = torch.stack([of_points(view).log_softmax(dim=1) for view in batch])
    return views.logsumexp(dim=0), batch[0]
