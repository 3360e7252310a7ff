"""Makes a flag for each setting of a `Recipe`, and builds a `Recipe` from the given flags."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterable
from dataclasses import replace
from os.path import realpath
from pathlib import Path
from typing import Any

from dpengine.errors import UsageError
from dpengine.kitti.recipe import FILE_NAME, PRESETS, SETTINGS, Recipe
from dpengine.lidar.label_map import LabelMap
from dpengine.lidar.setting_types import SWITCH, SettingType
from dpengine.log import logger
from dpengine.training.run_dir import holds_a_run

# The others would not fit the checkpoint, or would make the record untrue of the steps so far.
_MAY_CHANGE_ON_RESUME = {
    *("data", "labels", "scan_folder", "columns", "remission_max", "steps", "epochs"),
    *("backend", "precision", "workers", "tta", "validate_every", "validation_scans"),
    *("cuda_graphs", "model_folder"),
}


def add_settings(parser: ArgumentParser, names: Iterable[str], default: str | None = None) -> None:
    """A flag that isn't given is absent from the arguments. Its help has the presets' values."""
    for name in names:
        kind, meaning = SETTINGS[name]["kind"], SETTINGS[name]["meaning"]
        options: dict[str, Any] = {"type": parser_of(kind), "metavar": kind.placeholder}
        if kind is SWITCH:
            options = {"action": BooleanOptionalAction}
        note = f"default: {default}" if default else _preset_values(name)
        parser.add_argument(_flag(name), default=SUPPRESS, help=f"{meaning} ({note})", **options)


def parser_of(kind: SettingType) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if kind.accepts(value := kind.parse(text)):
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(f"expected {kind.expected}, not {text!r}")

    return parse


def model_and_folder(text: str) -> tuple[str, str]:
    """From `package.module:factory` or `path/file.py:factory`: the former, and where to seek it."""
    module, _, factory = text.strip().rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        file = Path(module).expanduser().absolute()
        if not file.is_file():
            raise ArgumentTypeError(f"there is no file {module}")
        module, folder = file.stem, file.parent
        while (folder / "__init__.py").is_file() and folder.name.isidentifier():
            module, folder = f"{folder.name}.{module}", folder.parent  # for its relative imports
    if not (all(module.split(".")) and all(map(str.isidentifier, factory.split(".")))):
        raise ArgumentTypeError(
            f"expected package.module:factory or path/to/file.py:factory, not {text!r}"
        )
    return f"{module}:{factory}", str(folder)


def recipe_to_train(args: Namespace) -> Recipe:
    asked = _changes(args)
    if args.model and asked.get("network") == "minkunet-v2":
        raise UsageError("--model and --network minkunet-v2 each name a network. Leave one out.")
    if args.model and "plan" in asked:
        logger.info("--plan is not used, because --model builds the network")
    if args.label_map:
        asked["label_map"] = LabelMap.load(args.label_map)
    if not (args.resume and ((args.run_dir / FILE_NAME).exists() or holds_a_run(args.run_dir))):
        return replace(PRESETS[args.preset or "quick"], **asked)
    saved = _saved(args)
    asked["preset"] = args.preset or saved.preset
    changes = {name: value for name, value in asked.items() if value != getattr(saved, name)}
    for name in changes:
        if name not in _MAY_CHANGE_ON_RESUME:
            raise UsageError(
                f"{args.run_dir} was trained with another {name.replace('_', ' ')}. Leave "
                f"{_flag(name)} out, or start a new run in another --run-dir."
            )
    return replace(saved, **changes)


def recipe_of_run(args: Namespace) -> Recipe:
    # The run may have moved to other hardware, so these two are chosen anew.
    anew: dict[str, Any] = {"precision": "auto", "workers": None}
    saved = _saved(args)
    if args.data and not (saved.data and args.data.resolve().is_relative_to(realpath(saved.data))):
        anew["columns"] = None
    return replace(saved, **anew | _changes(args))


def _saved(args: Namespace) -> Recipe:
    saved = Recipe.load(args.run_dir)
    is_other_data = args.data and str(args.data.absolute()) != saved.data
    return replace(saved, labels=None) if is_other_data else saved


def _changes(args: Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(args).items() if name in SETTINGS}
    if given.get("steps") or given.get("epochs"):
        given = {"steps": None, "epochs": None} | given
    if model := getattr(args, "model", None):
        given["model"], given["model_folder"] = model
    folders = {name: getattr(args, name, None) for name in ("data", "labels")}
    return given | {name: str(path.absolute()) for name, path in folders.items() if path}


def _preset_values(name: str) -> str:
    def typed(value: Any) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        return SETTINGS[name]["kind"].placeholder.split("|")[-1] if value is None else str(value)

    quick, full = (typed(getattr(PRESETS[preset], name)) for preset in ("quick", "full"))
    return f"default: {quick}" if quick == full else f"quick: {quick}, full: {full}"


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
