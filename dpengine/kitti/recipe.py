"""The recipe, which holds every setting of a training run, and its presets.

A run stores its recipe as recipe.json, so that later commands use the same settings.
"""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import nn

from dpengine.errors import UsageError
from dpengine.kitti.classes import OFFICIAL
from dpengine.kitti.dataset import SemanticKitti
from dpengine.lidar.augmentation import MIXES, Augmentation
from dpengine.lidar.features import CHANNELS, POINT_CHANNELS
from dpengine.lidar.label_map import LabelMap
from dpengine.lidar.output import open_output
from dpengine.lidar.own_model import build_model
from dpengine.lidar.schedules import SCHEDULES
from dpengine.lidar.setting_types import (
    ANGLES,
    INTERVAL,
    NAME,
    NAMES,
    POSITIVE,
    SWITCH,
    SettingType,
    choice,
    number,
    whole,
)
from dpengine.log import plural
from dpengine.sparse import MinkUNet, PointVoxelNet
from dpengine.sparse.models import backends
from dpengine.sparse.models.minkunet import PLANS

FILE_NAME = "recipe.json"
LAYOUT = ("scan_folder", "label_folder", "columns")
_FORMAT_VERSION = 1


def _setting(default: Any, kind: SettingType, meaning: str) -> Any:
    """A field that is checked, and that has a flag."""
    return field(default=default, metadata={"kind": kind, "meaning": meaning})


@dataclass(frozen=True)
class Recipe:
    """The defaults are the full preset's. They also stand in for what a recipe.json lacks."""

    preset: str = "full"
    data: str | None = None
    labels: str | None = None
    label_map: LabelMap = OFFICIAL
    scan_folder: str | None = _setting(
        None, NAME.or_none("auto"), "the folder of each sequence's scans, such as velodyne"
    )
    label_folder: str | None = _setting(
        None, NAME.or_none("auto"), "the folder of each sequence's labels, such as scribbles"
    )
    columns: int | None = _setting(
        None, whole(3, 32).or_none("auto"), "the floats that a scan holds for each point"
    )
    remission_max: float = _setting(1, POSITIVE, "the top of the scans' remission, such as 255")
    constant_remission: float | None = None
    """Set by training, if its scans have this one value, such as 0 from a sensor without any."""
    train_split: str = _setting("train", NAME, "the split to train on, or several, as train+val")
    val_split: str | None = _setting("val", NAME.or_none("none"), "the split to validate on")

    model: str | None = None
    """The factory of the user's own network, as package.module:factory."""
    model_folder: str | None = None
    """Where that module was looked for, so that later commands find it from anywhere."""
    network: str = _setting(
        "minkunet",
        choice(["minkunet", "minkunet-v2", "point-voxel"]),
        "minkunet-v2 has a multi-scale head; point-voxel adds a branch over the points",
    )
    plan: str = _setting("34C", choice(PLANS), "the UNet's depths and widths")
    backend: str = _setting("builtin", choice(backends.NAMES), "whose sparse layers to train with")
    voxel_size: float = _setting(0.05, number(0.01, 10), "in metres")
    features: str = _setting("plain", choice(CHANNELS), "surface suits coarse voxels")

    max_yaw: float = _setting(180, number(0, 180), "turn scans by up to so many degrees")
    mix: str = _setting("both", choice(MIXES), "LaserMix, PolarMix, or either at random")
    paste: tuple[str, ...] | None = _setting(
        None, NAMES.or_none("movable"), "the classes that PolarMix pastes"
    )
    pitch: tuple[float, float] | None = _setting(
        None, ANGLES.or_none("auto"), "the view that LaserMix cuts into bands, as --pitch=-25,3"
    )
    sector: float | None = _setting(
        None, number(0.1, 360).or_none("none"), "train on slices of so many degrees"
    )
    focus: float = _setting(0, number(0, 1), "how much slices are aimed at rare classes")

    class_balance: float = _setting(
        0, number(0, 2), "weigh classes by their share to the power of minus this, such as 0.5"
    )
    point_power: float = _setting(0, number(0, 1), "weigh voxels by their points to this power")
    lovasz: float = _setting(0, number(0), "the weight of an added Lovász loss, such as 1")

    scans_per_batch: int = _setting(2, whole(1), "what a device takes at once")
    batches_per_step: int = _setting(8, whole(1), "in one update, on any number of devices")
    steps: int | None = _setting(None, whole(1).or_none("none"), "the run's length, in updates")
    epochs: int | None = _setting(36, whole(1).or_none("none"), "the run's length, in epochs")
    learning_rate: float = _setting(0.008, POSITIVE, "AdamW's, at its highest")
    schedule: str = _setting(
        "drops", choice(SCHEDULES), "drops: to a tenth at 2/3 and at 8/9 of the run"
    )
    weight_decay: float = _setting(0.01, number(0), "AdamW's")
    clip_norm: float | None = _setting(10, POSITIVE.or_none("none"), "the gradient's largest norm")
    precision: str = _setting(
        "auto", choice(["auto", "fp32", "bf16", "fp16"]), "auto is mixed wherever that is faster"
    )
    sync_bn: bool = _setting(False, SWITCH, "normalise over all devices' scans at once")
    seed: int = _setting(0, whole(0), "for the weights and the data")
    workers: int | None = _setting(None, whole(0).or_none("auto"), "processes that load scans")

    tta: bool = _setting(False, SWITCH, "average the predictions for four mirror images")
    validate_every: str = _setting("1 epoch", INTERVAL, "how often to validate and save")
    validation_scans: int | None = _setting(
        None, whole(1).or_none("all"), "the most to score during training, spread over the split"
    )
    cuda_graphs: bool = _setting(False, SWITCH, "replay each GPU's step as a CUDA graph")

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            if not setting["kind"].accepts(value := getattr(self, name)):
                raise UsageError(f"{name} must be {setting['kind'].expected}, not {value!r}.")
        if self.steps is None and self.epochs is None:
            raise UsageError("The run needs a length. Give --steps or --epochs.")

    def __str__(self) -> str:
        network = self.model or f"{self.network} ({self.plan})"
        length = plural(self.steps, "step") if self.steps else plural(self.epochs or 0, "epoch")
        summary = f"Preset {self.preset}: {network}, {self.voxel_size:g} m voxels, {length}."
        advice = " It is small enough for a CPU; --preset full is the published recipe."
        return summary + advice * (self.preset == "quick")

    def build_model(self) -> nn.Module:
        channels, classes = CHANNELS[self.features], len(self.label_map.classes)
        if self.model:
            folders = [*filter(None, [self.model_folder]), str(Path.cwd())]
            model = build_model(self.model, folders, channels, classes, self.backend)
            if isinstance(model, PointVoxelNet) != self.has_point_features:
                raise UsageError(
                    "With --model, give --network point-voxel exactly if the factory returns a "
                    "dpengine.sparse.PointVoxelNet."
                )
            return model
        if self.has_point_features:
            return PointVoxelNet(channels, POINT_CHANNELS, classes, self.plan, self.backend)
        is_v2 = self.network == "minkunet-v2"
        return MinkUNet(channels, classes, self.plan, self.backend, multi_scale=is_v2)

    @property
    def has_point_features(self) -> bool:
        return self.network == "point-voxel"

    @property
    def layout(self) -> dict[str, Any]:
        """The keywords by which files are found and read."""
        return {name: getattr(self, name) for name in LAYOUT}

    def dataset(self, split: str, *, labelled: bool = True, augment: bool = False) -> SemanticKitti:
        if self.data is None:
            raise UsageError("Give --data, the folder that holds sequences/.")
        changes = Augmentation(
            self.max_yaw, self.mix, self.paste, self.sector, self.focus, self.pitch
        )
        return SemanticKitti(
            self.data,
            split,
            self.voxel_size,
            labels=labelled and (self.labels or True),
            label_map=self.label_map,
            remission_max=self.remission_max,
            augment=augment and changes,
            features=self.features,
            point_features=self.has_point_features,
            **self.layout,
        )

    def contents(self) -> dict[str, Any]:
        return asdict(self) | ({"label_map": None} if self.label_map == OFFICIAL else {})

    def save(self, run_dir: Path) -> None:
        text = json.dumps({"format_version": _FORMAT_VERSION, **self.contents()}, indent=2)
        with open_output(run_dir / FILE_NAME) as file:
            file.write(f"{text}\n".encode())

    @classmethod
    def load(cls, run_dir: Path) -> "Recipe":
        path = run_dir / FILE_NAME
        if not path.is_file():
            raise UsageError(
                f"{run_dir} has no {FILE_NAME}. Give the --run-dir of `dpengine kitti train`."
            )
        try:
            contents = _with_tuples(json.loads(path.read_bytes()))
            version = contents.pop("format_version")
            if version <= _FORMAT_VERSION:
                own_map = contents.pop("label_map", None)
                return cls(**contents, label_map=LabelMap(**own_map) if own_map else OFFICIAL)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UsageError(f"{path} is damaged ({error}). Restore or correct it.") from error
        raise UsageError(f"{path} has the newer format {version}. Upgrade dpengine.")


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


SETTINGS = {each.name: each.metadata for each in fields(Recipe) if each.metadata}

PRESETS = {
    "quick": Recipe(
        preset="quick",
        plan="narrow",
        voxel_size=0.2,
        features="surface",
        max_yaw=10,
        mix="none",
        sector=8,
        focus=0.6,
        class_balance=0.8,
        point_power=0.75,
        lovasz=1,
        scans_per_batch=10,
        batches_per_step=2,
        steps=2000,
        epochs=None,
        schedule="one-cycle",
        weight_decay=1.2,  # this much keeps a short run from learning its few scenes by heart
        validate_every="200 steps",
        validation_scans=20,
    ),
    "full": Recipe(),
}
