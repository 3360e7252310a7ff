"""The settings of a training run, as presets and as a file in the run folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from dpengine.errors import UsageError
from dpengine.kitti.features import CHANNELS
from dpengine.kitti.labels import CLASSES
from dpengine.sparse.minkunet import PLANS, MinkUNet, Plan

FILE_NAME = "recipe.json"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Recipe:
    plan: Plan
    voxel_size: float
    max_yaw: float
    sector: float | None
    features: str
    point_power: float
    class_balance: float
    """The classes' weights are their shares of the points, to the power of minus this."""
    scans_per_batch: int
    batches_per_step: int
    learning_rate: float
    weight_decay: float
    clip_norm: float
    steps: int | None
    epochs: int | None
    validate_every: str
    validation_scans: int | None
    """At most so many, spread over the split, are scored during training."""
    backend: str = "builtin"
    seed: int = 0
    sync_bn: bool = False

    def model(self) -> MinkUNet:
        return MinkUNet(CHANNELS[self.features], len(CLASSES), self.plan, self.backend)

    def save(self, run_dir: Path) -> None:
        contents = {"format_version": _FORMAT_VERSION, **asdict(self)}
        partial = run_dir / f".{FILE_NAME}.partial"
        partial.write_text(json.dumps(contents, indent=2) + "\n")
        partial.replace(run_dir / FILE_NAME)

    @classmethod
    def load(cls, run_dir: Path) -> "Recipe":
        path = run_dir / FILE_NAME
        if not path.is_file():
            raise UsageError(
                f"{run_dir} has no {FILE_NAME}. Give the --run-dir of `dpengine kitti train`."
            )
        try:
            contents = json.loads(path.read_bytes())
            version = contents.pop("format_version")
            if version <= _FORMAT_VERSION:
                plan = contents.pop("plan")
                plan |= {"blocks": tuple(plan["blocks"]), "widths": tuple(plan["widths"])}
                return cls(Plan(**plan), **contents)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"{path} is damaged ({error!r}). Restore or correct it.") from error
        raise UsageError(f"{path} has the newer format {version}. Upgrade dpengine.")


PRESETS = {
    "quick": Recipe(
        Plan((1,) * 8, (16, 32, 48, 64, 48, 32, 32, 24), stem_width=16, stem_size=3),
        voxel_size=0.2,
        max_yaw=10,
        sector=8,
        features="surface",
        point_power=0.75,
        class_balance=0.7,
        scans_per_batch=10,
        batches_per_step=2,
        learning_rate=0.008,
        weight_decay=1.2,  # this much keeps a short run from learning its few scenes by heart
        clip_norm=10,
        steps=2000,
        epochs=None,
        validate_every="200 steps",
        validation_scans=20,
    ),
    "full": Recipe(
        PLANS["34C"],
        voxel_size=0.05,
        max_yaw=180,
        sector=None,
        features="plain",
        point_power=0,
        class_balance=0,
        scans_per_batch=2,
        batches_per_step=8,
        learning_rate=0.008,
        weight_decay=0.01,
        clip_norm=10,
        steps=None,
        epochs=36,
        validate_every="1 epoch",
        validation_scans=None,
    ),
}
