"""Training, evaluating and predicting by a recipe: what the commands do."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR
from torch.utils.data import DataLoader, Dataset, Subset
from tqdm import tqdm

from dpengine import hooks
from dpengine.engine import Engine
from dpengine.errors import InexactWarning, UsageError
from dpengine.kitti.dataset import SemanticKitti, collate
from dpengine.kitti.files import write_labels
from dpengine.kitti.recipe import Recipe
from dpengine.kitti.steps import prediction_step, scoring_step, training_step
from dpengine.parallel.devices import Devices, resolve_devices
from dpengine.training.console import say
from dpengine.training.run_dir import holds_a_run
from dpengine.training.state import State


def train(
    recipe: Recipe, data: Path, run_dir: Path, devices: Devices, resume: bool = False
) -> dict[str, Any]:
    """The validation scores of the final weights."""
    places = resolve_devices(devices)
    if not resume and holds_a_run(run_dir):
        raise UsageError(f"{run_dir} already holds a run. Choose another, or add --resume.")
    train_set = _open(data, "train", recipe, max_yaw=recipe.max_yaw, sector=recipe.sector)
    val_set = _spread(_open(data, "val", recipe), recipe.validation_scans)
    val_loader = _loader(val_set, places)

    weight = train_set.class_weights(recipe.class_balance) if recipe.class_balance else None

    torch.manual_seed(recipe.seed)
    model = recipe.model()
    recorder = _Recorder(recipe)
    engine = Engine(
        model,
        places,
        step=partial(training_step, weight=weight, point_power=recipe.point_power),
        optimizer=torch.optim.AdamW(
            model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay
        ),
        scheduler=_one_cycle,
        batches_per_step=max(recipe.batches_per_step, len(places)),
        precision=_fastest_precision(places, recipe),
        clip_norm=recipe.clip_norm,
        sync_bn=recipe.sync_bn,
        run_dir=run_dir,
        hooks=[
            recorder,
            hooks.Record(recipe),
            hooks.Validation(recipe.validate_every, scoring_step),
            hooks.Checkpoint(recipe.validate_every, highest="miou"),
        ],
    )
    train_loader = _loader(train_set, places, recipe.scans_per_batch, shuffle=True)
    with warnings.catch_warnings():
        # The published recipes normalise each batch by itself, and so do these.
        warnings.filterwarnings("ignore", "BatchNorm", InexactWarning)
        engine.fit(train_loader, val_loader, recipe.epochs, recipe.steps, resume)
    return recorder.scores or engine.evaluate(val_loader, scoring_step)


def evaluate(data: Path, run_dir: Path, devices: Devices, checkpoint: str) -> dict[str, Any]:
    """The scores on the whole validation split."""
    engine, recipe = _trained(run_dir, devices, checkpoint)
    loader = _loader(_open(data, "val", recipe), engine.devices)
    with tqdm(loader, "evaluating", unit="scan", disable=None) as bar:
        return engine.evaluate(bar, scoring_step)


def predict(
    data: Path, run_dir: Path, devices: Devices, checkpoint: str, split: str, out: Path
) -> int:
    """Write a label file for each scan of the split, and return how many."""
    engine, recipe = _trained(run_dir, devices, checkpoint)
    dataset = _open(data, split, recipe, labels=False)
    predictions = engine.predict(_loader(dataset, engine.devices), prediction_step)
    with tqdm(dataset.split.scans, "predicting", unit="scan", disable=None) as scans:
        for scan, classes in zip(scans, predictions, strict=True):
            write_labels(scan.prediction_path(out), classes.numpy())
    return len(dataset)


class _Recorder:
    """Stores the recipe once the run folder is the run's, and keeps the final scores."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.scores: dict[str, Any] = {}

    def on_fit_start(self, state: State) -> None:
        assert state.run_dir
        self._recipe.save(state.run_dir)

    def on_evaluation(self, state: State) -> None:
        self.scores = state.scores


def _trained(run_dir: Path, devices: Devices, checkpoint: str) -> tuple[Engine, Recipe]:
    # Weights are interchangeable, and the built-in back end is on every machine.
    recipe = replace(Recipe.load(run_dir), backend="builtin")
    places = resolve_devices(devices)
    precision = _fastest_precision(places, recipe)
    engine = Engine(recipe.model(), places, precision=precision, run_dir=run_dir)
    engine.load(checkpoint)
    return engine, recipe


def _open(data: Path, split: str, recipe: Recipe, **options: Any) -> SemanticKitti:
    dataset = SemanticKitti(data, split, recipe.voxel_size, features=recipe.features, **options)
    say(str(dataset.split))
    return dataset


def _spread(dataset: SemanticKitti, limit: int | None) -> Dataset[Any]:
    if limit is None or len(dataset) <= limit:
        return dataset
    say(f"Validating on {limit} of them; `dpengine kitti evaluate` scores them all")
    return Subset(dataset, [index * len(dataset) // limit for index in range(limit)])


def _loader(
    dataset: Dataset[Any], devices: Sequence[torch.device], scans: int = 1, shuffle: bool = False
) -> DataLoader[Any]:
    # CPU replicas need the cores themselves.
    gpus = sum(device.type != "cpu" for device in devices)
    workers = min(4 * gpus, (os.cpu_count() or 1) // 2)
    return DataLoader(dataset, scans, shuffle, num_workers=workers, collate_fn=collate)


def _one_cycle(optimizer: torch.optim.Optimizer, total_steps: int) -> LRScheduler:
    peak = optimizer.defaults["lr"]
    # OneCycleLR divides by zero if its warm-up lasts exactly one step.
    return OneCycleLR(optimizer, peak, total_steps, pct_start=0.11 if total_steps == 10 else 0.1)


def _fastest_precision(devices: Sequence[torch.device], recipe: Recipe) -> str:
    """bf16 where the hardware has it: emulated, it is many times slower than fp32."""
    # On a CPU each new shape of bf16 product compiles a kernel, which only wide layers repay.
    is_wide = max(recipe.plan.widths) >= 256

    def has_bf16(device: torch.device) -> bool:
        if device.type == "cuda":
            return torch.cuda.get_device_capability(device) >= (8, 0)
        return device.type == "cpu" and is_wide and torch.cpu._is_avx512_bf16_supported()

    return "bf16" if recipe.backend == "builtin" and all(map(has_bf16, devices)) else "fp32"
