"""Scores and predicts with the weights of a finished run."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from dpengine.engine import Engine
from dpengine.errors import UsageError
from dpengine.kitti.as_scans import CloudAsScans
from dpengine.kitti.dataset import SemanticKitti
from dpengine.kitti.folders import find_split, shared_scans
from dpengine.kitti.loading import LocalDevices, one_by_one, precision_for
from dpengine.kitti.recipe import Recipe
from dpengine.lidar.dataset import ScanEncoder
from dpengine.lidar.files import Points
from dpengine.lidar.formats import PointCloud
from dpengine.lidar.steps import Views, prediction_step, scoring_step
from dpengine.lidar.tiles import predict_clouds
from dpengine.log import is_main_process
from dpengine.sparse.samples import collate

Classes = NDArray[np.int64]


class TrainedModel:
    """A run's model, with the weights of one of its checkpoints."""

    def __init__(
        self, recipe: Recipe, run_dir: Path, places: LocalDevices, checkpoint: str
    ) -> None:
        # The built-in networks are the same on both back ends, and only one is on every machine.
        self._recipe = recipe = recipe if recipe.model else replace(recipe, backend="builtin")
        self._run_dir = run_dir
        self._encoder = ScanEncoder(recipe.voxel_size, recipe.features, recipe.has_point_features)
        precision = precision_for(recipe, places)
        self._engine = Engine(recipe.build_model(), places, precision=precision, run_dir=run_dir)
        self._engine.load(checkpoint)

    def evaluate(self, dataset: SemanticKitti) -> dict[str, Any]:
        self._warn_of_training_scans(dataset)
        step = partial(scoring_step, classes=dataset.label_map.classes)
        with self._batches(dataset, "evaluating") as batches:
            return self._engine.evaluate(batches, step)

    def predict(self, dataset: SemanticKitti) -> Iterator[Classes]:
        """Each scan's classes, lazily."""
        with self._batches(dataset, "predicting") as batches:
            for classes in self._engine.predict(batches, prediction_step):
                yield classes.numpy()

    def predict_scan(self, points: Points) -> Classes:
        """Predict the classes of one scan, given as the rows of its file."""
        scaled = points.copy()
        scaled[:, 3] /= self._recipe.remission_max
        (classes,) = self._engine.predict([self._views(scaled)], prediction_step)
        return np.asarray(classes.numpy())

    def predict_clouds(
        self, clouds: Iterable[CloudAsScans], tile_points: int
    ) -> Iterator[tuple[PointCloud, Classes]]:
        """Each cloud with its classes, lazily. Large ones are cut into tiles."""
        jobs = ((x.cloud, x.cloud.positions, partial(self._tile, x)) for x in clouds)
        return predict_clouds(self._engine, jobs, max_points=tile_points)

    def _tile(self, cloud: CloudAsScans, rows: NDArray[np.intp]) -> Views:
        return self._views(cloud.points(rows))

    def _views(self, points: Points) -> Views:
        encoder = self._encoder
        return encoder.mirrored(points) if self._recipe.tta else collate([encoder(points)])

    def _batches(self, dataset: SemanticKitti, title: str) -> "tqdm[Views]":
        loader = one_by_one(dataset, range(len(dataset)), self._recipe, self._engine.devices)
        return tqdm(loader, title, unit="scan", disable=None if is_main_process() else True)

    def _warn_of_training_scans(self, dataset: SemanticKitti) -> None:
        saved, shared = Recipe.load(self._run_dir), 0
        if dataset.split.name != "train" and saved.data:
            with suppress(UsageError):  # the training scans need not be on this machine
                trained_on = find_split(
                    saved.data,
                    saved.train_split,
                    None,
                    saved.label_map,
                    scan_folder=saved.scan_folder,
                )
                shared = len(shared_scans(trained_on.scans, dataset.split.scans))
        if shared:
            warnings.warn(
                f"The run was trained on {shared} of these {len(dataset)} scans, so the scores are "
                "higher than they would be on new ones.",
                stacklevel=2,
            )
