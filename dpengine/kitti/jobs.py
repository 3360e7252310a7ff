"""Trains with the settings of a `Recipe`."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed as dist
from torch.utils.data import DataLoader

from dpengine import hooks
from dpengine.engine import Engine
from dpengine.errors import InexactWarning, UsageError
from dpengine.kitti.dataset import SemanticKitti
from dpengine.kitti.folders import shared_scans
from dpengine.kitti.loading import LocalDevices, one_by_one, open_split, precision_for, worker_count
from dpengine.kitti.recipe import Recipe
from dpengine.lidar.features import CHANNELS
from dpengine.lidar.files import usable
from dpengine.lidar.pictures import Pictures
from dpengine.lidar.schedules import SCHEDULES
from dpengine.lidar.steps import capturable_step, scoring_step, training_step
from dpengine.log import logger, plural
from dpengine.sparse.prebuilt import MapBuilder
from dpengine.sparse.samples import collate
from dpengine.training.run_dir import holds_a_run
from dpengine.training.state import State
from dpengine.training.step_functions import Step

_SCANS_TO_COMPARE = 8


def train(
    recipe: Recipe, run_dir: Path, places: LocalDevices, resume: bool = False
) -> dict[str, Any]:
    """Train, and return the validation scores of the final weights, if the run validates."""
    if not resume and holds_a_run(run_dir):
        raise UsageError(f"{run_dir} already holds a run. Choose another, or add --resume.")
    logger.info(f"{recipe}\n{recipe.label_map.describe()}")
    is_one_of_several = dist.is_available() and dist.is_initialized()
    if len(places) > recipe.batches_per_step and not is_one_of_several:
        logger.info(
            f"A step has {plural(recipe.batches_per_step, 'batch', 'es')}, too few for "
            f"{len(places)} devices. To use them all: --batches-per-step {len(places)}, with "
            "fewer --scans-per-batch"
        )
        places = places[: recipe.batches_per_step]
    train_set = open_split(recipe, recipe.train_split, augment=True)
    recipe = replace(recipe, constant_remission=_constant_remission(train_set))
    val_set = _validation_set(recipe, train_set)
    train_loader = DataLoader(
        train_set,
        recipe.scans_per_batch,
        shuffle=True,
        num_workers=worker_count(recipe, places),
        collate_fn=collate,
    )
    val_loader = None
    if val_set:
        val_loader = one_by_one(val_set, _spread(len(val_set), recipe), recipe, places)
    weight = train_set.class_weights(recipe.class_balance) if recipe.class_balance else None
    scoring = partial(scoring_step, classes=recipe.label_map.classes)

    torch.manual_seed(recipe.seed)
    model, recorder = recipe.build_model(), _Recorder(recipe)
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
        precision=precision_for(recipe, places),
        clip_norm=recipe.clip_norm,
        sync_bn=recipe.sync_bn,
        run_dir=run_dir,
        hooks=[
            recorder,
            hooks.Record(recipe.contents()),
            hooks.Validation(recipe.validate_every, scoring),
            *([Pictures(val_set, tta=recipe.tta)] if val_set else []),
            hooks.Checkpoint(recipe.validate_every, highest="miou"),
        ],
    )
    with warnings.catch_warnings():
        if not recipe.sync_bn:  # the published recipes normalise each batch by itself too
            warnings.filterwarnings("ignore", "BatchNorm", InexactWarning)
        engine.fit(train_loader, val_loader, recipe.epochs, recipe.steps, resume)
    return recorder.scores or (engine.evaluate(val_loader, scoring) if val_loader else {})


def _constant_remission(scans: SemanticKitti) -> float | None:
    values: set[float] = set()
    for index in range(0, len(scans), -(-len(scans) // _SCANS_TO_COMPARE)):
        points = scans.read(index).points
        values.update(np.unique(points[usable(points), 3])[:2].tolist())
        if len(values) > 1:
            return None
    return next(iter(values), None)


def _validation_set(recipe: Recipe, train_set: SemanticKitti) -> SemanticKitti | None:
    split = recipe.val_split
    if split is None or (split in ("val", "valid") and not recipe.label_map.val):
        logger.info('This run has no validation, so it has no scores and no "best" checkpoint')
        return None
    val_set = open_split(recipe, split)
    if shared := len(shared_scans(train_set.split.scans, val_set.split.scans)):
        warnings.warn(
            f"The splits overlap: {shared} of the {len(val_set)} validation scans are also trained "
            "on, so the scores will be too high. Separate the splits, or give --val-split none.",
            stacklevel=2,
        )
    return val_set


def _can_capture(recipe: Recipe, places: LocalDevices) -> bool:
    """Whether the step can run as a CUDA graph. If it can't, a message says why."""
    obstacles = {
        "no device is a CUDA GPU": all(place.type != "cuda" for place in places),
        "the Lovász loss reads the GPU. Pass --lovasz 0": recipe.lovasz,
        "synced BatchNorm needs a collective": recipe.sync_bn,
        f"--network {recipe.network} reads the GPU": recipe.network != "minkunet",
        "--model networks build their maps in the step": recipe.model,
        "MinkowskiEngine reads the GPU. Pass --backend builtin": recipe.backend != "builtin",
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        logger.info(f"The step runs eagerly, without CUDA graphs, because {reason}")
    return reason is None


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


def _spread(scans: int, recipe: Recipe) -> list[int]:
    count = min(scans, recipe.validation_scans or scans)
    if count < scans:
        logger.info(f"Validating on {count} of them; `dpengine kitti evaluate` scores them all")
    return [index * scans // count for index in range(count)]
