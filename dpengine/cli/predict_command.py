"""The command `dpengine kitti predict`, for a split of a data set or for loose files."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from tqdm import tqdm

from dpengine.cli.overwriting import require_new
from dpengine.cli.recipe_flags import recipe_of_run
from dpengine.cli.repeats import MOST_ALIKE, counting_repeats
from dpengine.distributed.joining import own_devices
from dpengine.errors import UsageError
from dpengine.kitti.as_scans import CloudAsScans
from dpengine.kitti.loading import open_split
from dpengine.kitti.loose_files import loose_files
from dpengine.kitti.recipe import Recipe
from dpengine.kitti.submission import submission_writer
from dpengine.kitti.trained import Classes, TrainedModel
from dpengine.lidar.formats import PointCloud, read_cloud, write_cloud
from dpengine.lidar.label_map import LabelMap
from dpengine.lidar.output import open_output
from dpengine.log import is_main_process, logger, plural
from dpengine.sparse.voxels import IGNORED

FORMATS = ("label", "ply", "pcd", "las", "laz")


def predict(args: Namespace) -> None:
    """Label a split, a folder of point clouds or one file, or write a submission."""
    if not (args.out or args.zip):
        raise UsageError("Give --out DIR for label files, or --zip FILE for a submission.")
    if args.description and not args.zip:
        raise UsageError("--description belongs to a submission. Add --zip.")
    recipe = recipe_of_run(args)
    inputs = loose_files(args.data, recipe.label_map) if _may_be_loose(args) else []
    with counting_repeats():
        if inputs:
            _predict_files(inputs, recipe, args)
        else:
            _predict_split(recipe, args)


def _may_be_loose(args: Namespace) -> bool:
    """A data set whose splits are lists may be a flat folder too."""
    if not args.data or not args.data.is_dir():
        return bool(args.data)
    trained_on = Recipe.load(args.run_dir).data
    is_own = trained_on and Path(trained_on).resolve() == args.data.resolve()
    return args.split == "test" and not is_own


def _predict_split(recipe: Recipe, args: Namespace) -> None:
    out, archive = args.out, args.zip
    if archive is True:  # --zip without a name
        is_named = out and out.suffix == ".zip"
        out, archive = (None, out) if is_named else (out, (out or args.run_dir) / "submission.zip")
    devices = own_devices(args.devices)
    if not is_main_process():  # every process gets the predictions, and the first writes them
        out = archive = None
    dataset = open_split(recipe, args.split, labelled=False)
    scans, suffix = dataset.split.scans, f".{args.format or 'label'}"
    outputs = [out and (out / scan.prediction_name).with_suffix(suffix) for scan in scans]
    if not args.overwrite:
        for path in filter(None, [archive, *outputs]):
            require_new(path)
    trained = TrainedModel(recipe, args.run_dir, devices, args.checkpoint)
    packing = submission_writer(archive, dataset.split, args.description) if archive else None
    with packing or nullcontext() as submit:
        for scan, path, classes in zip(scans, outputs, trained.predict(dataset), strict=True):
            labels = recipe.label_map.to_raw_ids(classes).tobytes()
            if submit:
                submit(scan, labels)
            if path and suffix == ".label":
                with open_output(path) as file:
                    file.write(labels)
            elif path:
                cloud = read_cloud(scan.points, recipe.columns)
                write_cloud(path, cloud, classes, recipe.label_map, colors=not args.keep_colors)
    if out:
        print(f"Wrote {plural(len(scans), f'{suffix[1:]} file')} to {out / 'sequences'}")
    if archive:
        print(f"Wrote {plural(len(scans), 'label file')} to {archive}")


def _predict_files(inputs: list[Path], recipe: Recipe, args: Namespace) -> None:
    if args.zip:
        raise UsageError(f"A submission needs sequences/, which {args.data} lacks. Give --out.")
    devices, outputs = own_devices(args.devices), _output_paths(inputs, args)
    if is_main_process() and not args.overwrite:
        for path in outputs.values():
            require_new(path)
    trained = TrainedModel(recipe, args.run_dir, devices, args.checkpoint)
    is_main, is_scale_stated = is_main_process(), "remission_max" in args
    failures: list[str] = []

    def clouds() -> Iterator[CloudAsScans]:
        """One damaged file doesn't keep the others from being labelled."""
        for path in tqdm(inputs, "predicting", unit="file", disable=None if is_main else True):
            try:
                cloud = read_cloud(path, recipe.columns)
            except UsageError as error:
                failures.append(str(error))
                continue
            yield CloudAsScans(cloud, recipe, is_scale_stated)

    for cloud, classes in trained.predict_clouds(clouds(), args.tile_points):
        _mention_unseen(cloud, classes, recipe.label_map)
        if is_main:
            path = outputs[cloud.path]
            write_cloud(path, cloud, classes, recipe.label_map, colors=not args.keep_colors)
    if is_main and (written := len(inputs) - len(failures)):
        print(f"Wrote {plural(written, 'file')} to {args.out}")
    if len(failures) > MOST_ALIKE:
        failures[MOST_ALIKE:] = [f"{len(failures)} files in all can't be read, and got no output."]
    if failures:
        raise UsageError("\n".join(failures))


def _mention_unseen(cloud: PointCloud, classes: Classes, label_map: LabelMap) -> None:
    if unseen := int(np.count_nonzero(classes == IGNORED)):
        written = "unlabelled"
        if not label_map.ignored_ids:
            written = f"{label_map.classes[0]}, because the label map ignores no raw id"
        logger.info(
            f"{cloud.path} has {plural(unseen, 'point')} without a return or far from the others. "
            f"The network doesn't see those, and they are written as {written}"
            + ". Check that its positions are in metres"
            * (unseen > len(classes) / 2)
        )


def _output_paths(inputs: list[Path], args: Namespace) -> dict[Path, Path]:
    """Each output has its input's name. If two inputs share one, their suffixes stay in it."""
    named_format = args.out.suffix.lower()[1:]
    if args.out.is_file() and named_format not in FORMATS:
        raise UsageError(f"--out {args.out} is a file. Give a folder.")
    if named_format in FORMATS and not args.out.is_dir():
        if args.data.is_dir() or args.format not in (None, named_format):
            raise UsageError(
                f"--out {args.out} names a file, which suits one input and that format alone. "
                "Give a folder, and choose the format with --format."
            )
        outputs = {inputs[0]: args.out}
    else:
        uses, suffix = Counter(path.stem.lower() for path in inputs), args.format or "label"
        names = {path: path.name if uses[path.stem.lower()] > 1 else path.stem for path in inputs}
        if len({name.lower() for name in names.values()}) < len(names):  # a.bin, a.pcd, a.pcd.bin
            names = {path: path.name for path in inputs}
        outputs = {path: args.out / f"{name}.{suffix}" for path, name in names.items()}
    sources = {path.resolve() for path in inputs}
    if taken := [path for path in outputs.values() if path.resolve() in sources]:
        raise UsageError(f"{taken[0]} is an input, and would be replaced. Choose another --out.")
    return outputs
