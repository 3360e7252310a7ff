"""Parses the command line, runs the subcommand, and prints a user's mistake as one line."""

import io
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence

from dpengine.cli import doctor_command
from dpengine.cli.kitti_arguments import add_commands
from dpengine.errors import ProcessError, UsageError
from dpengine.version import __version__


def make_parser() -> ArgumentParser:
    parser = ArgumentParser("dpengine", description="Train on all of a machine's GPUs.")
    parser.add_argument("--version", action="version", version=__version__)
    topics = parser.add_subparsers(required=True, metavar="TOPIC")
    add_commands(topics.add_parser("kitti", help="LiDAR segmentation on SemanticKITTI"))
    doctor_command.add_to(topics.add_parser("doctor", help="test and time this machine's GPUs"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    args = make_parser().parse_args(argv)
    usual_format = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"dpengine: warning: {message}\n"
    try:
        return args.run(args) or 0
    except (UsageError, ProcessError, OSError) as error:
        # A loader's worker puts its whole traceback in front of the message.
        message = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
        print(f"dpengine: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("dpengine: interrupted", file=sys.stderr)
        return 130
    finally:
        warnings.formatwarning = usual_format
