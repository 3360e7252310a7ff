"""The `dpengine kitti` subcommands. Each function's docstring is also its help text."""

import re
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from dpengine.cli.overwriting import require_new, write_beside
from dpengine.cli.recipe_flags import recipe_of_run, recipe_to_train
from dpengine.distributed.joining import own_devices
from dpengine.errors import UsageError
from dpengine.kitti import jobs
from dpengine.kitti.checking import examine
from dpengine.kitti.classes import OFFICIAL
from dpengine.kitti.folders import find_prediction, find_scan
from dpengine.kitti.loading import open_split
from dpengine.kitti.predictions import score_files
from dpengine.kitti.recipe import LAYOUT
from dpengine.kitti.synthetic import write_synthetic
from dpengine.kitti.trained import TrainedModel
from dpengine.lidar import drawing, files, tables
from dpengine.lidar.label_map import LabelMap
from dpengine.lidar.output import open_output
from dpengine.log import is_main_process, logger, plural


def check(args: Namespace) -> None:
    """Say what a data folder holds, and what is missing or broken. Fails if a file is broken."""
    remission_max = getattr(args, "remission_max", 1)
    findings = examine(
        args.data, args.labels, _label_map(args), remission_max, args.all, **_layout(args)
    )
    print(findings)
    if findings.broken:
        raise UsageError(f"Replace or remove the {plural(len(findings.broken), 'broken scan')}.")


def train(args: Namespace) -> None:
    """Train a network, and print its validation scores. The run folder records every setting."""
    scores = jobs.train(recipe_to_train(args), args.run_dir, own_devices(args.devices), args.resume)
    if scores:
        _report(scores, args, args.run_dir / "scores-last.csv")
    elif args.json and is_main_process():
        print("{}")
    logger.info(
        f"To see the curves and pictures: tensorboard --logdir {shlex.quote(str(args.run_dir))}"
    )


def evaluate(args: Namespace) -> None:
    """Score a trained run on a whole split, by default the validation split."""
    recipe = recipe_of_run(args)
    trained = TrainedModel(recipe, args.run_dir, own_devices(args.devices), args.checkpoint)
    scores = trained.evaluate(open_split(recipe, args.split))
    split = "" if args.split in ("val", "valid") else "-" + re.sub(r"[^\w+-]", "_", args.split)
    name = f"scores-{Path(args.checkpoint).stem}{split}{'-tta' * recipe.tta}.csv"
    _report(scores, args, args.run_dir / name)


def score(args: Namespace) -> None:
    """Score label files, from any model, as the official tool does."""
    label_map = _label_map(args)
    if args.label_map:
        logger.info(label_map.describe())
    scores = score_files(
        args.data, args.labels, args.predictions, args.split, label_map, **_layout(args)
    )
    _report(scores, args, args.predictions / "scores.csv")


def picture(args: Namespace) -> None:
    """Draw a scan from above as a PNG: its truth, a prediction, and the errors."""
    if args.out.suffix.lower() != ".png":
        raise UsageError(f"The picture is a PNG, so --out must end in .png, unlike {args.out}.")
    if args.run_dir and args.label_map:
        raise UsageError("A run has its own label map. Leave --label-map out.")
    if not args.overwrite:
        require_new(args.out)
    recipe = recipe_of_run(args) if args.run_dir else None
    if not (data := recipe.data if recipe else args.data):
        raise UsageError("Give --data, the folder that holds sequences/.")
    devices = own_devices(args.devices)
    label_map = recipe.label_map if recipe else _label_map(args)
    labels = (recipe.labels if recipe else args.labels) or data
    layout = recipe.layout if recipe else _layout(args)
    columns = layout.pop("columns")
    scan = find_scan(data, labels, args.scan, label_map=label_map, **layout)
    logger.info(f"Drawing {scan.points}")
    points, prediction = files.read_points(scan.points, columns, labels=scan.labels), None
    truth = files.read_labels(scan.labels, label_map) if scan.labels else None
    if recipe:
        trained = TrainedModel(recipe, args.run_dir, devices, args.checkpoint)
        prediction = trained.predict_scan(points)
    elif args.predictions:
        path = find_prediction(args.predictions, scan)
        files.require_label_count(path, len(points), scan.points)
        prediction = files.read_labels(path, label_map)
    elif truth is None:
        raise UsageError(f"{scan.points} has no labels. Give --labels, --run-dir or --predictions.")
    if is_main_process():
        with open_output(args.out) as file:
            drawing.top_view(points, truth, prediction, label_map, args.radius).save(file, "PNG")
        print(f"Wrote {args.out}")


def synthesize(args: Namespace) -> None:
    """Write synthetic street scans in the data set's format, for trying things out."""
    print(f"Wrote {write_synthetic(args.out, args.scans)} synthetic scans to {args.out}")


def _label_map(args: Namespace) -> LabelMap:
    return LabelMap.load(args.label_map) if args.label_map else OFFICIAL


def _layout(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name, None) for name in LAYOUT}


def _report(scores: tables.Scores, args: Namespace, usual_place: Path) -> None:
    if not is_main_process():
        return
    print(tables.as_json(scores) if args.json else tables.score_table(scores))
    try:
        logger.info(
            f"The table is in {write_beside(args.table or usual_place, tables.as_csv(scores))}"
        )
    except UsageError as error:
        if args.table:
            raise
        # The usual place may be a read-only folder.
        logger.info(f"The table is not saved, unless you give --table FILE: {error}")
