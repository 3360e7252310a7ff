"""Describing how a run is set up: as plain values, and in words when `fit` starts."""

import platform
from typing import Any

import numpy as np
import torch

from dpengine.log import logger, plural, warn
from dpengine.training.run import Run
from dpengine.version import __version__


def configuration_of(run: Run) -> dict[str, Any]:
    runner, model = run.runner, run.learner.model
    optimizations = [update.optimization for update in run.updates]
    updates = {
        x.name: {"every": x.every, "clip_norm": x.optimization.clip_norm} for x in run.updates
    }
    return {
        "model": type(model).__name__,
        "devices": list(map(_described, runner.replicas.devices)),
        "processes": run.world.size,
        "precision": runner.precision.name,
        "batches_per_step": run.batches_per_step,
        "split": runner.sharder.split,
        "sync_bn": runner.sync_bn.all_layers,
        "cuda_graphs": run.cuda_graphs,
        **({"clip_norm": optimizations[0].clip_norm} if None in updates else {"updates": updates}),
        "seed": run.seed,
        "optimizers": [
            {"type": type(each).__name__, **_settings(optimization.defaults_in_force(number))}
            for optimization in optimizations
            for number, each in enumerate(optimization.optimizers)
        ],
        "schedulers": [type(each).__name__ for x in optimizations for each in x.schedulers],
        "hooks": [type(each).__name__ for each in run.hooks.hooks],
        "versions": {
            "dpengine": __version__,
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }


def announce(run: Run, steps_per_epoch: int | None) -> None:
    is_split, batches = run.runner.sharder.split, plural(run.batches_per_step, "batch", "es")
    where = ", ".join(map(str, run.runner.devices))
    if run.world.size > 1:
        where = f"{run.world.width} devices of {run.world.size} processes (here: {where})"
    epoch = plural(steps_per_epoch, "step") if steps_per_epoch else "an unknown number of steps"
    logger.info(
        f"Training on {where} in {run.runner.precision.name}: "
        f"{batches} a step{', split over the devices' * is_split}, {epoch} an epoch"
    )
    if not is_split and run.batches_per_step < run.world.width:
        logger.info(
            f"With {batches} a step some devices are idle: raise batches_per_step, or pass "
            "split=True"
        )
    if frozen := sum(not module.training for module in run.learner.model.modules()):
        logger.info(
            f"Left in eval mode: {plural(frozen, 'module')}. Call model.train() to change that"
        )
    if unclaimed := run.hooks.take_unclaimed():
        warn(f"This Engine lacks the hooks {unclaimed}. New checkpoints won't hold their state.")
    if names := run.directory and run.hooks.without_loading():
        warn(
            f"{', '.join(names)} has state_dict but no load_state_dict, so it starts afresh when "
            "the run is resumed."
        )
    if run.directory:
        logger.info(f"Run folder: {run.directory}")


def _described(device: torch.device) -> str:
    return (
        f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    )


def _settings(defaults: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's settings, without the many switches that are off."""
    return {name: x for name, x in defaults.items() if x is not None and x is not False}
