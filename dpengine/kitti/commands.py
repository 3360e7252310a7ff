"""`dpengine kitti ...`: arguments in, text out."""

import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dpengine.errors import UsageError
from dpengine.kitti import jobs
from dpengine.kitti.recipe import FILE_NAME, PRESETS, Recipe
from dpengine.kitti.scoring import score_table
from dpengine.kitti.synthetic import write_synthetic
from dpengine.sparse import backends


def add_commands(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[Namespace], None]) -> ArgumentParser:
        own = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        own.set_defaults(run=run)
        return own

    training, evaluating, predicting = command(train), command(evaluate), command(predict)
    for own in (training, evaluating, predicting):
        _folder(own, "--data", "the SemanticKITTI folder, which holds sequences/")
        _folder(own, "--run-dir", "the run's folder, with its logs and checkpoints")
        own.add_argument("--devices", help="such as 0,1 or cpu,cpu (default: every GPU, else cpu)")
    training.add_argument(
        "--preset",
        choices=list(PRESETS),
        help="quick (default): a small model for a CPU; full: MinkUNet34 at 5 cm",
    )
    training.add_argument("--backend", choices=backends.NAMES, help="(default: builtin)")
    training.add_argument("--steps", type=_count, help="steps in all (default: the preset's)")
    training.add_argument("--seed", type=int, help="for the weights and the data (default: 0)")
    training.add_argument(
        "--sync-bn", action="store_true", help="normalise over all devices' scans at once"
    )
    training.add_argument("--resume", action="store_true", help="continue the run in --run-dir")
    for own in (evaluating, predicting):
        own.add_argument("--checkpoint", default="last", help="last (default), best, or a file")
    predicting.add_argument("--split", choices=["val", "test"], required=True)
    _folder(predicting, "--out", "where to write sequences/NN/predictions/")

    synthesizing = command(synthesize)
    _folder(synthesizing, "--out", "where to write sequences/")
    synthesizing.add_argument("--scans", type=_count, default=4, help="per sequence (default: 4)")


def train(args: Namespace) -> None:
    """Train a MinkUNet, and print its validation scores."""
    scores = jobs.train(_recipe(args), args.data, args.run_dir, args.devices, args.resume)
    print(score_table(scores))
    print(f"\nTo see the curves: tensorboard --logdir {shlex.quote(str(args.run_dir))}")


def evaluate(args: Namespace) -> None:
    """Score a trained run on the whole validation split."""
    print(score_table(jobs.evaluate(args.data, args.run_dir, args.devices, args.checkpoint)))


def predict(args: Namespace) -> None:
    """Write a trained run's predictions as label files. Needs no labels."""
    count = jobs.predict(
        args.data, args.run_dir, args.devices, args.checkpoint, args.split, args.out
    )
    print(f"Wrote {count} label files under {args.out / 'sequences'}")


def synthesize(args: Namespace) -> None:
    """Write synthetic street scans in the data set's format, for trying things out."""
    print(f"Wrote {write_synthetic(args.out, args.scans)} synthetic scans to {args.out}")


def _recipe(args: Namespace) -> Recipe:
    recipe = PRESETS[args.preset or "quick"]
    if args.resume and (args.run_dir / FILE_NAME).exists():
        asked, recipe = recipe, Recipe.load(args.run_dir)
        if args.preset and asked.plan != recipe.plan:
            raise UsageError(f"{args.run_dir} was trained with another preset. Leave --preset out.")
    if args.steps:
        recipe = replace(recipe, steps=args.steps, epochs=None)
    seed = recipe.seed if args.seed is None else args.seed
    backend, sync_bn = args.backend or recipe.backend, args.sync_bn or recipe.sync_bn
    return replace(recipe, backend=backend, seed=seed, sync_bn=sync_bn)


def _folder(parser: ArgumentParser, flag: str, description: str) -> None:
    parser.add_argument(
        flag, type=lambda s: Path(s).expanduser(), required=True, metavar="DIR", help=description
    )


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a whole number above zero, not {text!r}")
    return int(text)
