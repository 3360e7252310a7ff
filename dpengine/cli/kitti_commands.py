"""The `dpengine kitti` subcommands. Each function's docstring is also its help text."""

import shlex
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from dpengine.cli.overwriting import require_new, write_beside
from dpengine.cli.recipe_flags import recipe_of_run, recipe_to_train
from dpengine.distributed.joining import own_devices
from dpengine.errors import UsageError
from dpengine.kitti import jobs
from dpengine.kitti.checking import examine
from dpengine.kitti.classes import OFFICIAL
from dpengine.kitti.folders import SequenceFiles, find_scan, sequences_of
from dpengine.kitti.predictions import folder_writer, score_files, submission_writer
from dpengine.kitti.synthetic import write_synthetic
from dpengine.lidar import drawing, files, tables
from dpengine.lidar.label_map import LabelMap
from dpengine.lidar.output import open_output
from dpengine.log import is_main_process, logger, plural


def check(args: Namespace) -> None:
    """Say what a data folder holds, and what is missing or broken. Fails if a file is broken."""
    remission_max = getattr(args, "remission_max", 1)
    findings = examine(args.data, args.labels, _label_map(args), remission_max, args.all)
    print(findings)
    if findings.broken:
        raise UsageError(f"Replace or remove the {plural(len(findings.broken), 'broken scan')}.")


def train(args: Namespace) -> None:
    """Train a network, and print its validation scores. The run folder records every setting."""
    scores = jobs.train(recipe_to_train(args), args.run_dir, own_devices(args.devices), args.resume)
    _report(scores, args, args.run_dir / "scores-last.csv")
    logger.info(
        f"To see the curves and pictures: tensorboard --logdir {shlex.quote(str(args.run_dir))}"
    )


def evaluate(args: Namespace) -> None:
    """Score a trained run on the whole validation split."""
    recipe = recipe_of_run(args)
    trained = jobs.TrainedModel(recipe, args.run_dir, own_devices(args.devices), args.checkpoint)
    scores = trained.evaluate(jobs.open_split(recipe, "val"))
    name = f"scores-{Path(args.checkpoint).stem}{'-tta' * recipe.tta}.csv"
    _report(scores, args, args.run_dir / name)


def predict(args: Namespace) -> None:
    """Write a trained run's predictions as label files, or as a submission. Needs no labels."""
    out, archive = args.out, args.zip
    if archive is True:  # --zip without a name
        is_named = out and out.suffix == ".zip"
        out, archive = (None, out) if is_named else (out, (out or args.run_dir) / "submission.zip")
    if not (out or archive):
        raise UsageError("Give --out DIR for label files, or --zip FILE for a submission.")
    recipe, devices = recipe_of_run(args), own_devices(args.devices)
    if not is_main_process():  # every process gets the predictions, and the first writes them
        out = archive = None
    dataset = jobs.open_split(recipe, args.split, labelled=False)
    scans = dataset.split.scans
    if not args.overwrite:
        for path in filter(None, [archive, *(out and out / s.prediction_name for s in scans)]):
            require_new(path)
    trained = jobs.TrainedModel(recipe, args.run_dir, devices, args.checkpoint)
    with ExitStack() as stack:
        writers = [folder_writer(out)] if out else []
        if archive:
            writers.append(stack.enter_context(submission_writer(archive, dataset.split)))
        for scan, classes in zip(scans, trained.predict(dataset), strict=True):
            for write in writers:
                write(scan, recipe.label_map.to_raw_ids(classes).tobytes())
    for place in filter(None, [out and out / "sequences", archive]):
        print(f"Wrote {plural(len(scans), 'label file')} to {place}")


def score(args: Namespace) -> None:
    """Score label files, from any model, as the official tool does."""
    scores = score_files(args.data, args.labels, args.predictions, args.split, _label_map(args))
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
    scan = find_scan(data, labels, *(args.scan or (sequences_of("val", label_map)[0], None)))
    logger.info(f"Drawing {scan.points}")
    count, prediction = files.check_sizes(scan.points, scan.labels), None
    truth = files.read_labels(scan.labels, label_map) if scan.labels else None
    if recipe:
        trained = jobs.TrainedModel(recipe, args.run_dir, devices, args.checkpoint)
        prediction = trained.predict_scan(scan)
    elif args.predictions:
        path = SequenceFiles(args.predictions, "predictions").file(
            scan.sequence, int(scan.points.stem)
        )
        files.require_label_count(path, count, scan.points)
        prediction = files.read_labels(path, label_map)
    elif truth is None:
        raise UsageError(f"{scan.points} has no labels. Give --labels, --run-dir or --predictions.")
    if is_main_process():
        points = files.read_points(scan.points)
        with open_output(args.out) as file:
            drawing.top_view(points, truth, prediction, label_map, args.radius).save(file, "PNG")
        print(f"Wrote {args.out}")


def synthesize(args: Namespace) -> None:
    """Write synthetic street scans in the data set's format, for trying things out."""
    print(f"Wrote {write_synthetic(args.out, args.scans)} synthetic scans to {args.out}")


def _label_map(args: Namespace) -> LabelMap:
    return LabelMap.load(args.label_map) if args.label_map else OFFICIAL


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
