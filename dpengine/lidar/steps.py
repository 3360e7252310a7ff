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
    """Cross-entropy as a weighted mean, plus `lovasz` times the batch's Lovász loss.

    A voxel counts for its class's `weight` times its number of points to the `point_power`. At 1,
    near voxels matter as much as they do in the scores. A `PointVoxelNet`'s points share theirs.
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
    """Over the points: "loss", "miou", "accuracy", "per_class_iou/<class>" and "confusion"."""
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
    """A class for every original point; `IGNORED` for those that the network didn't see."""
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
        raise UsageError("A PointVoxelNet needs SemanticKitti(..., point_features=True).")
    return torch.as_tensor(model(*inputs, batch["point_features"], batch["point_voxel"])["logits"])


def _point_logits(model: nn.Module, batch: Views) -> tuple[Tensor, Batch]:
    """With the first view. Several give the logarithm of their summed probabilities."""

    def of_points(view: Batch) -> Tensor:
        logits = _logits(model, view).float()
        is_by_point = isinstance(model, PointVoxelNet)
        return logits if is_by_point else to_points(logits, view["point_voxel"], 0)

    if isinstance(batch, Mapping):
        return of_points(batch), batch
    views = torch.stack([of_points(view).log_softmax(dim=1) for view in batch])
    return views.logsumexp(dim=0), batch[0]
