"""How a run is set up, as plain values."""

import platform
from typing import Any

import numpy as np
import torch

from dpengine.training.run import Run
from dpengine.version import __version__


def configuration_of(run: Run) -> dict[str, Any]:
    runner, optimization, model = run.runner, run.optimization, run.learner.model
    return {
        "model": type(model).__name__,
        "devices": list(map(_described, runner.replicas.devices)),
        "processes": run.world.size,
        "precision": runner.precision.name,
        "batches_per_step": run.batches_per_step,
        "split": runner.split,
        "sync_bn": runner.sync_bn,
        "clip_norm": optimization.clip_norm,
        "seed": run.seed,
        "optimizers": [
            {"type": type(each).__name__, **_settings(each.defaults)}
            for each in optimization.optimizers
        ],
        "schedulers": [type(each).__name__ for each in optimization.schedulers],
        "hooks": [type(each).__name__ for each in run.hooks.hooks],
        "versions": {
            "dpengine": __version__,
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }


def _described(device: torch.device) -> str:
    return (
        f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    )


def _settings(defaults: dict[str, Any]) -> dict[str, Any]:
    """Without the many switches that are off."""
    return {name: x for name, x in defaults.items() if x is not None and x is not False}
