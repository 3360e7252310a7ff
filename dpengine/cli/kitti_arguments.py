"""Defines the arguments and the help text of each `dpengine kitti` subcommand."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from dpengine.cli import kitti_commands
from dpengine.cli.predict_command import FORMATS, predict
from dpengine.cli.recipe_flags import add_settings, model_and_folder, parser_of
from dpengine.kitti.recipe import LAYOUT, PRESETS, SETTINGS
from dpengine.lidar import drawing, tiles
from dpengine.lidar.setting_types import number, whole

_OF_A_TRAINED_RUN = (*LAYOUT, "remission_max", "tta", "backend")


def add_commands(parser: ArgumentParser) -> None:
    parser.description = "LiDAR segmentation on SemanticKITTI, from the download to a submission."
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[Namespace], None], example: str) -> ArgumentParser:
        name = run.__name__
        epilog = f"For example: dpengine kitti {name} {example}"
        own = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__, epilog=epilog)
        own.set_defaults(run=run)
        return own

    _check(command(kitti_commands.check, "--data kitti"))
    _train(command(kitti_commands.train, "--data kitti --run-dir runs/full --preset full"))
    _evaluate(command(kitti_commands.evaluate, "--run-dir runs/full --checkpoint best --tta"))
    _predict(command(predict, "--run-dir runs/full --zip submission.zip"))
    _score(command(kitti_commands.score, "--data kitti --predictions out --json"))
    _picture(command(kitti_commands.picture, "--run-dir runs/full --scan 08/000009 --out scan.png"))
    _synthesize(command(kitti_commands.synthesize, "--out synthetic"))


def _check(parser: ArgumentParser) -> None:
    _data(parser, required=True)
    _label_map(parser)
    parser.add_argument("--all", action="store_true", help="read every file, not about 200 scans")
    add_settings(parser, [*LAYOUT, "remission_max"])


def _train(parser: ArgumentParser) -> None:
    _data(parser)
    _label_map(parser)
    _path(parser, "--run-dir", "DIR", "for the run's settings, logs and checkpoints", required=True)
    _devices(parser)
    parser.add_argument(
        "--preset",
        choices=list(PRESETS),
        help="quick (default): a small model for a CPU; full: the published MinkUNet34 recipe",
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --run-dir")
    _scores(parser, "in the run folder")
    _model(parser, "your own network: factory(in_channels, out_channels) returns it")
    add_settings(parser, SETTINGS)


def _evaluate(parser: ArgumentParser) -> None:
    _data(parser)
    _path(parser, "--run-dir", "DIR", "the folder of a trained run", required=True)
    _trained(parser)
    _split(parser, "val")
    _scores(parser, "in the run folder")


def _predict(parser: ArgumentParser) -> None:
    _path(
        parser,
        "--data",
        "PATH",
        "a .bin, PLY, PCD, LAS or LAZ file, a folder of such files, or the folder that holds "
        "sequences/ (default: the one that the run folder records)",
    )
    _path(parser, "--run-dir", "DIR", "the folder of a trained run", required=True)
    _trained(parser)
    _split(parser, "test")
    _path(parser, "--out", "PATH", "the folder to write to; for one input, it may be a file's name")
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="label (default) holds the labels alone; the others are labelled, coloured clouds",
    )
    parser.add_argument(
        "--keep-colors", action="store_true", help="don't colour the written clouds by class"
    )
    parser.add_argument(
        "--tile-points",
        type=parser_of(whole(1000)),
        default=tiles.MAX_POINTS,
        metavar="N",
        help="cut a file with more points into tiles, to bound the memory (default: %(default)d)",
    )
    parser.add_argument(
        "--zip",
        nargs="?",
        const=True,
        type=_expanded,
        metavar="FILE",
        help="write a submission (default: submission.zip, in --out or else in the run folder)",
    )
    _path(parser, "--description", "FILE", "the submission's description.txt, with its name")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier predictions")


def _score(parser: ArgumentParser) -> None:
    _data(parser, required=True)
    _label_map(parser)
    _path(parser, "--predictions", "DIR", "holds sequences/NN/predictions/", required=True)
    _split(parser, "val")
    add_settings(parser, LAYOUT)
    _scores(parser, "in --predictions")


def _picture(parser: ArgumentParser) -> None:
    _data(parser)
    _label_map(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--run-dir", type=_expanded, metavar="DIR", help="predict with this run")
    source.add_argument("--predictions", type=_expanded, metavar="DIR", help="or show label files")
    _trained(parser)
    parser.add_argument(
        "--scan",
        metavar="NN/NNNNNN",
        help="a sequence and a frame, or a path from a list (default: the first validation scan)",
    )
    parser.add_argument(
        "--radius",
        type=parser_of(number(1, 1000)),
        default=drawing.RADIUS,
        metavar="X",
        help="metres shown on each side of the sensor (default: %(default)g)",
    )
    _path(parser, "--out", "FILE", "the PNG to write", required=True)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier picture")


def _synthesize(parser: ArgumentParser) -> None:
    _path(parser, "--out", "DIR", "where to write sequences/", required=True)
    parser.add_argument(
        "--scans", type=parser_of(whole(1)), default=4, metavar="N", help="a sequence (default: 4)"
    )


def _data(parser: ArgumentParser, required: bool = False) -> None:
    recorded = "" if required else " (default: the one that the run folder records)"
    _path(parser, "--data", "DIR", f"the folder that holds sequences/{recorded}", required)
    _path(parser, "--labels", "DIR", "the labels' folder, if they were unpacked elsewhere")


def _label_map(parser: ArgumentParser) -> None:
    _path(parser, "--label-map", "FILE", "your own classes and splits, in the official YAML layout")


def _split(parser: ArgumentParser, default: str) -> None:
    text = "a split of the label map, or several, as train+val (default: %(default)s)"
    parser.add_argument("--split", default=default, metavar="train|val|test|NAME", help=text)


def _model(parser: ArgumentParser, text: str) -> None:
    parser.add_argument("--model", type=model_and_folder, metavar="MODULE:FACTORY", help=text)


def _devices(parser: ArgumentParser) -> None:
    parser.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")


def _trained(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", default="last", help="last (default), best, or a file")
    _devices(parser)
    _model(parser, "the run's own network, if its code has moved")
    add_settings(parser, _OF_A_TRAINED_RUN, default="the run's")
    add_settings(parser, ["precision", "workers"])


def _scores(parser: ArgumentParser, where: str) -> None:
    parser.add_argument("--json", action="store_true", help="print the scores as one JSON object")
    _path(parser, "--table", "FILE", f"a CSV file for the scores (default: a new one {where})")


def _path(parser: ArgumentParser, flag: str, kind: str, text: str, required: bool = False) -> None:
    parser.add_argument(flag, type=_expanded, required=required, metavar=kind, help=text)


def _expanded(text: str) -> Path:
    return Path(text).expanduser()
