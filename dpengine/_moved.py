"""Keeps the former paths of moved classes and functions importable.

A pickle names each class and function by its module, so a saved model or a fault file loads only
while those paths exist. Whoever moves or renames something that users may have pickled adds a row.
"""

import pkgutil
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

MOVED = {
    "hooks.tensorboard.TensorBoard": "hooks.TensorBoard",
    "kitti.augmentation.Augmentation": "kitti.Augmentation",
    "kitti.augmentation.Augmenter": "lidar.augmentation.Augmenter",
    "kitti.labels.LabelMap": "kitti.LabelMap",
    "kitti.pictures.Pictures": "kitti.Pictures",
    "kitti.scoring.accuracy": "lidar.scoring.accuracy",
    "kitti.scoring.class_iou": "lidar.scoring.class_iou",
    "kitti.scoring.mean_iou": "lidar.scoring.mean_iou",
    "kitti.steps.prediction_step": "kitti.prediction_step",
    "kitti.steps.scoring_step": "kitti.scoring_step",
    "kitti.steps.training_step": "kitti.training_step",
    "kitti.tables.score_table": "kitti.score_table",
    "parallel.apply.parallel_apply": "parallel_apply",
    "parallel.data_parallel.DataParallel": "DataParallel",
    "parallel.devices.resolve_devices": "resolve_devices",
    "parallel.gather.gather": "gather",
    "parallel.markers.Clouds": "Clouds",
    "parallel.markers.Fields": "Fields",
    "parallel.markers.Samples": "Samples",
    "parallel.markers.Shared": "Shared",
    "parallel.registry.BatchType": "BatchType",
    "parallel.registry.register_batch_type": "register_batch_type",
    "parallel.replicate.replicate": "replicate",
    "parallel.scatter.scatter": "scatter",
    "parallel.turns.one_at_a_time": "one_at_a_time",
    "sparse.minkunet.MinkUNet": "sparse.MinkUNet",
    "sparse.minkunet.Plan": "sparse.Plan",
    "sparse.minkunet._Block": "sparse.models.minkunet._Block",
    "sparse.point_voxel.PointVoxelNet": "sparse.PointVoxelNet",
    "sparse.route.Shape": "sparse.kernels.route.Shape",
    "training.check_report.CheckReport": "CheckReport",
    "training.criteria.counted": "counted",
    "training.deferred.Deferred": "training.losses.deferred.Deferred",
    "training.loaders.Capped": "Capped",
    "training.loaders.Sharded": "Sharded",
    "training.metric.Metric": "Metric",
    "training.precision.Precision": "Precision",
    "training.quantity.Mean": "Mean",
    "training.quantity.Quantity": "training.losses.quantity.Quantity",
    "training.quantity.Sum": "Sum",
    "training.quantity.Term": "training.losses.quantity.Term",
    "training.schedules.warmup_and_decay": "warmup_and_decay",
    "training.weights.load_weights": "load_weights",
    "training.whole_batch.WholeBatch": "WholeBatch",
}
"""From the former path to the present one, both within `dpengine`."""


def keep_old_paths() -> None:
    """Register a stand-in for each former module, which imports nothing until a name is read.

    Call this after the package's own imports: where a real module has a former name, it is kept.
    """
    for name in {f"dpengine.{path.rpartition('.')[0]}" for path in MOVED}:
        module = sys.modules.setdefault(name, module_from_spec(ModuleSpec(name, None)))
        vars(module)["__getattr__"] = partial(_find, name)


def _find(module: str, name: str) -> Any:
    if present := MOVED.get(f"{module.removeprefix('dpengine.')}.{name}"):
        return pkgutil.resolve_name(f"dpengine.{present}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
