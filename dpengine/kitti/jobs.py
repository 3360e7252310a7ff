"""Trains, evaluates and predicts with the settings of a `Recipe`."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed as dist
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from dpengine import _torch_compat as compat
from dpengine import hooks
from dpengine.distributed.cores import usable_cores
from dpengine.engine import Engine
from dpengine.errors import InexactWarning, UsageError
from dpengine.kitti.dataset import SemanticKitti
from dpengine.kitti.folders import Scan
from dpengine.kitti.recipe import Recipe
from dpengine.lidar.features import CHANNELS
from dpengine.lidar.pictures import Pictures
from dpengine.lidar.schedules import SCHEDULES
from dpengine.lidar.steps import (
    Views,
    capturable_step,
    prediction_step,
    scoring_step,
    training_step,
)
from dpengine.log import is_main_process, logger, plural
from dpengine.sparse.models.minkunet import PLANS
from dpengine.sparse.prebuilt import MapBuilder
from dpengine.sparse.samples import collate
from dpengine.training.run_dir import holds_a_run
from dpengine.training.state import State
from dpengine.training.step_functions import Step

LocalDevices = Sequence[torch.device]
"""This process's devices."""


def train(
    recipe: Recipe, run_dir: Path, places: LocalDevices, resume: bool = False
) -> dict[str, Any]:
    """The validation scores of the final weights."""
    if not resume and holds_a_run(run_dir):
        raise UsageError(f"{run_dir} already holds a run. Choose another, or add --resume.")
    is_one_of_several = dist.is_available() and dist.is_initialized()
    if len(places) > recipe.batches_per_step and not is_one_of_several:
        logger.info(
            f"A step has {plural(recipe.batches_per_step, 'batch', 'es')}, too few for "
            f"{len(places)} devices. To use them all: --batches-per-step {len(places)}, with "
            "fewer --scans-per-batch"
        )
        places = places[: recipe.batches_per_step]
    train_set, val_set = open_split(recipe, "train", augment=True), open_split(recipe, "val")
    train_loader = DataLoader(
        train_set,
        recipe.scans_per_batch,
        shuffle=True,
        num_workers=_workers(recipe, places),
        collate_fn=collate,
    )
    val_loader = _one_by_one(val_set, _spread(len(val_set), recipe), recipe, places)
    weight = train_set.class_weights(recipe.class_balance) if recipe.class_balance else None
    scoring = partial(scoring_step, classes=recipe.label_map.classes)

    torch.manual_seed(recipe.seed)
    model, recorder = recipe.model(), _Recorder(recipe)
    step: Step = partial(
        training_step, weight=weight, point_power=recipe.point_power, lovasz=recipe.lovasz
    )
    if is_graphed := recipe.cuda_graphs and _can_capture(recipe, places):
        build_maps = MapBuilder(model, CHANNELS[recipe.features])
        step = capturable_step(build_maps, weight, recipe.point_power)
    engine = Engine(
        model,
        places,
        step=step,
        cuda_graphs=is_graphed,
        optimizer=torch.optim.AdamW(
            model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
        ),
        scheduler=SCHEDULES[recipe.schedule],
        batches_per_step=recipe.batches_per_step,
        precision=_precision(recipe, places),
        clip_norm=recipe.clip_norm,
        sync_bn=recipe.sync_bn,
        run_dir=run_dir,
        hooks=[
            recorder,
            hooks.Record(recipe.contents()),
            hooks.Validation(recipe.validate_every, scoring),
            Pictures(val_set, tta=recipe.tta),
            hooks.Checkpoint(recipe.validate_every, highest="miou"),
        ],
    )
    with warnings.catch_warnings():
        if not recipe.sync_bn:  # the published recipes normalise each batch by itself too
            warnings.filterwarnings("ignore", "BatchNorm", InexactWarning)
        engine.fit(train_loader, val_loader, recipe.epochs, recipe.steps, resume)
    return recorder.scores or engine.evaluate(val_loader, scoring)


class TrainedModel:
    """A run's model, with the weights of one of its checkpoints."""

    def __init__(
        self, recipe: Recipe, run_dir: Path, places: LocalDevices, checkpoint: str
    ) -> None:
        # Weights are interchangeable, and the built-in back end is on every machine.
        self._recipe = recipe = replace(recipe, backend="builtin")
        precision = _precision(recipe, places)
        self._engine = Engine(recipe.model(), places, precision=precision, run_dir=run_dir)
        self._engine.load(checkpoint)

    def evaluate(self, dataset: SemanticKitti) -> dict[str, Any]:
        step = partial(scoring_step, classes=dataset.label_map.classes)
        with self._batches(dataset, range(len(dataset)), "evaluating") as batches:
            return self._engine.evaluate(batches, step)

    def predict(
        self, dataset: SemanticKitti, indices: Sequence[int] | None = None
    ) -> Iterator[NDArray[np.int64]]:
        """Each scan's classes, lazily."""
        with self._batches(dataset, indices or range(len(dataset)), "predicting") as batches:
            for classes in self._engine.predict(batches, prediction_step):
                yield classes.numpy()

    def predict_scan(self, scan: Scan) -> NDArray[np.int64]:
        """Of any sequence, in a split or not."""
        only = replace(self._recipe.label_map, test=(scan.sequence,))
        dataset = replace(self._recipe, label_map=only).dataset("test", labelled=False)
        (classes,) = self.predict(dataset, [dataset.split.scans.index(scan._replace(labels=None))])
        return classes

    def _batches(self, dataset: SemanticKitti, indices: Sequence[int], title: str) -> "tqdm[Views]":
        loader = _one_by_one(dataset, indices, self._recipe, self._engine.devices)
        return tqdm(loader, title, unit="scan", disable=None if is_main_process() else True)


def _can_capture(recipe: Recipe, places: LocalDevices) -> bool:
    """If not, it says why."""
    obstacles = {
        "no device is a CUDA GPU": all(place.type != "cuda" for place in places),
        "the Lovász loss reads the GPU. Pass --lovasz 0": recipe.lovasz,
        "synced BatchNorm joins the replicas": recipe.sync_bn,
        "the point-voxel network reads the GPU": recipe.network != "minkunet",
        "MinkowskiEngine reads the GPU. Pass --backend builtin": recipe.backend != "builtin",
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        logger.info(f"The step runs eagerly, without CUDA graphs, because {reason}")
    return reason is None


def open_split(recipe: Recipe, split: str, **options: bool) -> SemanticKitti:
    dataset = recipe.dataset(split, **options)
    logger.info(str(dataset.split))
    return dataset


class _Recorder:
    """Stores the recipe once the run folder is the run's, and keeps the final scores."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.scores: dict[str, Any] = {}

    def on_fit_start(self, state: State) -> None:
        if state.run_dir:  # of several processes, only the first has it
            self._recipe.save(state.run_dir)

    def on_evaluation(self, state: State) -> None:
        self.scores = state.scores


class _Batches(Dataset[Views]):
    """Each scan as a batch of its own, or as its mirror images."""

    def __init__(self, dataset: SemanticKitti, tta: bool) -> None:
        self._dataset, self._tta = dataset, tta

    def __getitem__(self, index: int) -> Views:
        return self._dataset.mirrored(index) if self._tta else collate([self._dataset[index]])


def _one_by_one(
    dataset: SemanticKitti, indices: Sequence[int], recipe: Recipe, devices: LocalDevices
) -> DataLoader[Views]:
    batches = _Batches(dataset, recipe.tta)
    return DataLoader(batches, None, sampler=indices, num_workers=_workers(recipe, devices))


def _spread(scans: int, recipe: Recipe) -> list[int]:
    count = min(scans, recipe.validation_scans or scans)
    if count < scans:
        logger.info(f"Validating on {count} of them; `dpengine kitti evaluate` scores them all")
    return [index * scans // count for index in range(count)]


def _workers(recipe: Recipe, devices: LocalDevices) -> int:
    gpus = sum(device.type != "cpu" for device in devices)  # CPU replicas need the cores themselves
    # The processes that torchrun starts on one machine share its cores.
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    suited = min(4 * gpus, cores // 2)
    return suited if recipe.workers is None else recipe.workers


def _precision(recipe: Recipe, devices: LocalDevices) -> str:
    """For "auto", what the hardware has: emulated, half precision is many times slower."""
    if recipe.precision != "auto":
        return recipe.precision
    if recipe.backend != "builtin":
        return "fp32"
    if all(device.type == "cuda" for device in devices):
        oldest = min(map(torch.cuda.get_device_capability, devices))
        return "bf16" if oldest >= (8, 0) else "fp16" if oldest >= (7, 0) else "fp32"
    # On a CPU each new shape of bf16 product compiles a kernel, which only wide layers repay.
    is_wide = max(PLANS[recipe.plan].widths) >= 256
    on_cpu = all(device.type == "cpu" for device in devices)
    return "bf16" if on_cpu and is_wide and compat.cpu_has_bf16() else "fp32"
